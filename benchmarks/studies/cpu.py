"""Compares pagemill on a CPU with llama.cpp over HTTP, with the same weights and threads.

Both servers stay up, and their runs are interleaved. Neither uses speculation or a prefix cache. Other flags go to
pagemill.
"""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from functools import partial

from pagemill.benchmarks.errors import BenchError
from pagemill.benchmarks.launch import Server, launch, serve
from pagemill.benchmarks.load import run
from pagemill.benchmarks.studies.common import compare, study_parser
from pagemill.benchmarks.workloads import token_calls
from pagemill.kernels.cpu import CpuKernels, read_bandwidth

STREAMS = 16
Launcher = Callable[[], AbstractContextManager[Server]]


@dataclass(frozen=True)
class Work:
    requests: int
    prompt: int
    output: int
    # If true, timing starts once every request has its first token.
    decode_only: bool = False


WORKS = {
    "stream": Work(1, 8, 32, decode_only=True),
    "prompt": Work(1, 512, 1),
    "streams": Work(STREAMS, 2, 32, decode_only=True),
    "throughput": Work(STREAMS, 256, 128),
    "long-prompt": Work(1, 16_000, 1),
    "long-stream": Work(1, 16_000, 32, decode_only=True),
}


def tokens_per_second(server: Server, work: Work) -> float:
    """Returns prefill throughput for a workload with one output token, and output throughput otherwise."""
    records = run(server.url, token_calls(work.requests, work.prompt, work.output)).records
    for record in records:
        if record.error or (record.prompt_tokens, record.output_tokens) != (work.prompt, work.output):
            cause = record.error or f"{record.prompt_tokens} tokens went in and {record.output_tokens} came out"
            raise BenchError(f"{work} failed at {server.url}: {cause}")
    start, end = min(record.sent for record in records), max(record.chunks[-1][0] for record in records)
    if work.output == 1:
        return work.prompt / (end - start)
    if work.decode_only:
        start = max(record.chunks[0][0] for record in records)
    return sum(at > start for record in records for at in record.token_times) / (end - start)


def seconds_to_start(launcher: Launcher) -> float:
    began = time.perf_counter()
    with launcher():
        return time.perf_counter() - began


def against_bandwidth(server: Server, rounds: int) -> str:
    """Compares the rate at which one stream reads the weights with that of a loop that only reads memory."""
    gigabytes = server.live()["info"]["step_bytes"] / 1e9
    variants = {
        "bare loop": lambda: read_bandwidth() / 1e9,
        "pagemill": lambda: gigabytes * tokens_per_second(server, WORKS["stream"]),
    }
    return compare(rounds, variants, "GB/s")


def main() -> None:
    parser = study_parser(__doc__)
    parser.add_argument("--llama", nargs=2, metavar=("SERVER", "GGUF"), help="llama-server, and the weights for it")
    choices = ["start", "bandwidth", *WORKS]
    parser.add_argument("--work", nargs="+", choices=choices, default=["stream", "prompt", "throughput"])
    parser.add_argument("--rounds", type=int, default=3)
    arguments, flags = parser.parse_known_args()
    kernels, works = CpuKernels(), {name: WORKS[name] for name in arguments.work if name in WORKS}
    print(f"{kernels.threads} threads, {kernels.path} kernels")
    launchers: dict[str, Launcher] = {}
    if arguments.llama:
        program, gguf = arguments.llama
        settings = f"-np {STREAMS} -c 16384 -kvu -t {kernels.threads} --cache-ram 0 --host 127.0.0.1 --port {{port}}"
        launchers["llama.cpp"] = partial(launch, [program, "-m", gguf, *settings.split()])
    flags += ["--device", "cpu", "--speculation", "off", "--no-enable-prefix-caching"]
    launchers["pagemill"] = partial(serve, arguments.model, *flags)
    if "start" in arguments.work:
        starts = {side: partial(seconds_to_start, launcher) for side, launcher in launchers.items()}
        print(f"start: {compare(arguments.rounds, starts, 's')}", flush=True)
    with ExitStack() as stack:
        servers = {side: stack.enter_context(launcher()) for side, launcher in launchers.items()}
        # Each server is warmed up, because the first touch of its memory is slow.
        for server in servers.values():
            tokens_per_second(server, Work(max((work.requests for work in works.values()), default=1), 2, 2))
        for name, work in works.items():
            variants = {side: partial(tokens_per_second, server, work) for side, server in servers.items()}
            print(f"{name}: {compare(arguments.rounds, variants)}", flush=True)
        if "bandwidth" in arguments.work:
            print(f"bandwidth: {against_bandwidth(servers['pagemill'], arguments.rounds)}", flush=True)


if __name__ == "__main__":
    main()
