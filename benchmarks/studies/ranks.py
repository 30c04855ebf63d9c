"""Measures each rank's peak memory and rank 0's host time under tensor parallelism. Linux only.

Memory is that of CPU servers, excluding what Python and torch take before a model is loaded. Host time is as in
`host_time`, with every message really sent to worker processes. It excludes NCCL's time for the two collectives that a
step runs outside its CUDA graph. Other flags go to `pagemill serve`.
"""

import gc
import time
from pathlib import Path

import torch

from pagemill.benchmarks.launch import serve
from pagemill.benchmarks.studies import host_time
from pagemill.benchmarks.studies.common import speed, study_parser
from pagemill.benchmarks.studies.loading import peaks, runtime_bytes
from pagemill.benchmarks.workloads import token_calls
from pagemill.engine.checkpoint.hub import fetch
from pagemill.engine.distributed.workers import Workers
from pagemill.kernels.triton.launch import intercepted

CALLS, PROMPT_TOKENS, OUTPUT_TOKENS = 2, 256, 4


def peak_bytes(folder: Path, ranks: int, flags: list[str]) -> int:
    """Returns the peak memory of the largest rank after a few requests."""
    with serve(str(folder), "--device", "cpu", "-tp", str(ranks), "--stall-timeout", "600", *flags) as server:
        speed(server, token_calls(CALLS, PROMPT_TOKENS, OUTPUT_TOKENS))
        return peaks(server.pid)[0]


def host_seconds(folder: Path, ranks: int) -> float:
    """Returns rank 0's thread time for a decode step.

    Wall time would include the workers on a machine with few cores.
    """
    with intercepted(lambda launch: None):
        engine = host_time.make_engine(str(folder), Workers(ranks, "cpu") if ranks > 1 else None)
        gc.freeze()
        seconds = host_time.measure(engine, [1000] * host_time.STREAMS, 200, time.thread_time)
        gc.unfreeze()
        engine.close()
        return seconds


def main() -> None:
    parser = study_parser(__doc__)
    parser.add_argument("--ranks", nargs="+", type=int, default=[2], help="to compare with one")
    arguments, flags = parser.parse_known_args()
    folder, runtime = fetch(arguments.model), runtime_bytes()
    torch.set_num_threads(1)
    print(f"The runtime takes {runtime / 1e9:.2f} GB.\n")
    print("| ranks | a rank's peak, less runtime | against one | host time for 256 streams | against one |")
    print("|---|---|---|---|---|")
    one = None
    for ranks in (1, *arguments.ranks):
        peak, seconds = peak_bytes(folder, ranks, flags) - runtime, host_seconds(folder, ranks)
        one = one or (peak, seconds)
        memory, host = f"{peak / 1e9:.2f} GB | {peak / one[0]:.2f}", f"{1000 * seconds:.2f} ms | {seconds / one[1]:.2f}"
        print(f"| {ranks} | {memory} | {host} |", flush=True)


if __name__ == "__main__":
    main()
