"""Measures a server's startup time and peak memory, with and without `--quantization`. Linux only.

A peak is the kernel's high-water mark of resident memory, including mapped files.
"""

import re
import subprocess
import sys
from pathlib import Path

import psutil

from pagemill.benchmarks.launch import serve
from pagemill.benchmarks.studies.common import speed, study_parser
from pagemill.benchmarks.workloads import token_calls
from pagemill.engine.checkpoint.hub import fetch

FLAGS = {"bfloat16": list[str]()} | {name: ["--quantization", name] for name in ("fp8", "int8", "int4")}
PROMPT_TOKENS = 512


def peaks(pid: int) -> list[int]:
    """Returns the peak resident bytes of a process and of each of its children, largest first."""
    pids = [pid, *(child.pid for child in psutil.Process(pid).children(recursive=True))]
    marks = (re.findall(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{each}/status").read_text()) for each in pids)
    return sorted((int(mark[0]) * 1024 for mark in marks if mark), reverse=True)


def runtime_bytes() -> int:
    """Returns the resident bytes of Python, torch and the engine's code before any model is loaded."""
    script = "import psutil, pagemill.engine.engine; print(psutil.Process().memory_info().rss)"
    return int(subprocess.check_output([sys.executable, "-c", script]))


def measure(folder: Path, flags: list[str], runtime: int) -> str:
    with serve(str(folder), "--device", "cpu", *flags) as server:
        weights, at_start = server.live()["info"]["weight_bytes"], peaks(server.pid)[0]
        speed(server, token_calls(1, PROMPT_TOKENS, 8))
        return (
            f"{server.start_seconds:.1f} s | {weights / 1e9:.2f} GB | {at_start / 1e9:.2f} GB | "
            f"{(at_start - runtime) / weights:.2f} | {sum(peaks(server.pid)) / 1e9:.2f} GB"
        )


def main() -> None:
    parser = study_parser(__doc__)
    parser.add_argument("--weights", nargs="+", choices=FLAGS, default=list(FLAGS))
    arguments = parser.parse_args()
    folder = fetch(arguments.model)
    runtime = runtime_bytes()
    print(f"The runtime takes {runtime / 1e9:.2f} GB.\n")
    print("| weights | ready after | size | engine's peak | less runtime, against size | all processes, after use |")
    print("|---|---|---|---|---|---|")
    for name in arguments.weights:
        print(f"| {name} | {measure(folder, FLAGS[name], runtime)} |", flush=True)


if __name__ == "__main__":
    main()
