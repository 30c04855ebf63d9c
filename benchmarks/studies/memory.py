"""Measures a CPU server's peak memory, with `--quantization`, from a GGUF file and with tensor parallelism. Linux only.

A peak is the kernel's high-water mark of resident memory, including mapped files.
"""

import re
import subprocess
import sys
import time
from pathlib import Path

import psutil

from pagemill.benchmarks.launch import serve
from pagemill.benchmarks.studies.common import run_study, speed
from pagemill.benchmarks.workloads import token_calls
from pagemill.engine.checkpoint.gguf.choice import GgufFiles
from pagemill.engine.checkpoint.gguf.folder import translate
from pagemill.engine.checkpoint.gguf.header import read_header
from pagemill.engine.checkpoint.hub import fetch
from pagemill.engine.checkpoint.identity import gguf_parts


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


def gguf(model: str) -> None:
    """Measures the start from a GGUF file, and compares the weights and the engine's peak with the file's size."""
    runtime, parts = runtime_bytes(), gguf_parts(fetch(model))
    size, started = sum(part.stat().st_size for part in parts), time.perf_counter()
    translate(GgufFiles(parts), tokenizer=True, images=False, read=read_header)
    print(
        f"The file has {size / 1e9:.3f} GB. Its first start spends {time.perf_counter() - started:.2f} s on its header."
    )
    for speculation in ("off", "auto"):
        started = time.perf_counter()
        with serve(model, "--device", "cpu", "--language-model-only", "--speculation", speculation) as server:
            seconds = time.perf_counter() - started
            weights, peak = server.live()["info"]["weight_bytes"], peaks(server.pid)[0] - runtime
            print(
                f"--speculation {speculation}: ready after {seconds:.1f} s, "
                f"weights {weights / 1e9:.3f} GB ({weights / size:.2f} times the file), "
                f"engine peak without Python and torch {peak / 1e9:.3f} GB ({peak / size:.2f} times)"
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
    run_study(__doc__, loading, gguf, ranks)
