"""Measures a CPU server's peak memory, with `--quantization` and with tensor parallelism. Linux only.

A peak is the kernel's high-water mark of resident memory, including mapped files.
"""

import re
import subprocess
import sys
from pathlib import Path

import psutil

from pagemill.benchmarks.launch import serve
from pagemill.benchmarks.studies.common import run_study, speed
from pagemill.benchmarks.workloads import token_calls


def peaks(pid: int) -> list[int]:
    """Returns the peak resident bytes of a process and of each of its children, largest first."""
    pids = [pid, *(child.pid for child in psutil.Process(pid).children(recursive=True))]
    marks = (re.findall(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{each}/status").read_text()) for each in pids)
    return sorted((int(mark[0]) * 1024 for mark in marks if mark), reverse=True)


def runtime_bytes() -> int:
    """Returns the resident bytes of Python, torch and the engine's code before any model is loaded."""
    script = "import psutil, pagemill.engine.engine; print(psutil.Process().memory_info().rss)"
    return int(subprocess.check_output([sys.executable, "-c", script]))


def loading(model: str) -> None:
    runtime = runtime_bytes()
    print(f"Python and torch take {runtime / 1e9:.2f} GB.")
    for flags in ((), *(("--quantization", name) for name in ("fp8", "int8", "int4"))):
        with serve(model, "--device", "cpu", *flags) as server:
            weights, peak = server.live()["info"]["weight_bytes"], peaks(server.pid)[0]
            speed(server, token_calls(1, prompt_tokens=512, output_tokens=8))
            print(
                f"{' '.join(flags) or 'default'}: weights {weights / 1e9:.2f} GB, engine peak {peak / 1e9:.2f} GB "
                f"({(peak - runtime) / weights:.2f} times the weights, without Python and torch), "
                f"all processes after a request {sum(peaks(server.pid)) / 1e9:.2f} GB"
            )


def ranks(model: str) -> None:
    """Measures the largest rank's peak after two requests, without what Python and torch take."""
    runtime, sizes = runtime_bytes(), []
    for count in ("1", "2"):
        with serve(model, "--device", "cpu", "-tp", count, "--stall-timeout", "600") as server:
            speed(server, token_calls(2, prompt_tokens=256, output_tokens=4))
            sizes.append(peaks(server.pid)[0] - runtime)
    one, two = sizes
    print(f"One rank takes {one / 1e9:.2f} GB, and the larger of two {two / 1e9:.2f} GB: {two / one:.2f} as much.")


if __name__ == "__main__":
    run_study(__doc__, loading, ranks)
