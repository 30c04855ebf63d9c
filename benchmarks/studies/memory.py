"""Measures a CPU server's peak memory: quantising, merging, from a GGUF file, and over two ranks. Linux only.

A peak is the kernel's high-water mark of resident memory, including mapped files.
"""

import re
import subprocess
import sys
import tempfile
import time
from itertools import product
from pathlib import Path

import psutil
import torch
from safetensors.torch import load_file, save_file

from pagemill.benchmarks.launch import serve
from pagemill.benchmarks.studies.common import run_study, speed
from pagemill.benchmarks.studies.features import RANK, write_adapter
from pagemill.benchmarks.workloads import token_calls
from pagemill.engine.checkpoint.config import read_config
from pagemill.engine.checkpoint.files import ADAPTER_WEIGHTS
from pagemill.engine.checkpoint.gguf.choice import GgufFiles
from pagemill.engine.checkpoint.gguf.folder import translate
from pagemill.engine.checkpoint.gguf.header import read_header
from pagemill.engine.checkpoint.hub import fetch
from pagemill.engine.checkpoint.identity import gguf_parts
from pagemill.engine.lora.targets import targets_of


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


def merging(model: str) -> None:
    """Serves a DoRA adapter of every projection, with LoRA of any routed experts and a whole float32 embedding."""
    runtime, config = runtime_bytes(), read_config(fetch(model))
    with tempfile.TemporaryDirectory() as scratch:
        folder, targets = Path(scratch, "adapter"), targets_of(config, ("shared_expert",))
        write_adapter(folder, targets)
        tensors = load_file(folder / ADAPTER_WEIGHTS)
        for module, rows in (each for target in targets for each in target.modules.items()):
            tensors[f"{module}.lora_magnitude_vector"] = torch.ones(rows)
        tensors["embed_tokens.base_layer.weight"] = torch.randn(config.vocab_size, config.hidden_size).div_(50)
        if experts := config.experts:
            lines, width = RANK * experts.count, config.hidden_size
            sides = {"experts.base_layer": (2 * experts.routed_size, width), "experts": (width, experts.routed_size)}
            for layer, (name, (rows, columns)) in product(range(len(config.blocks) // 2), sides.items()):
                tensors[f"layers.{layer}.mlp.{name}.lora_A.weight"] = torch.randn(lines, columns).div_(100)
                tensors[f"layers.{layer}.mlp.{name}.lora_B.weight"] = torch.randn(rows, lines).div_(100)
        save_file(tensors, folder / ADAPTER_WEIGHTS)
        del tensors
        for flags in ((), ("--quantization", "int4")):
            for name, served in (("base", (model,)), ("merged", (str(folder), "--base-model", model))):
                with serve(*served, "--device", "cpu", *flags) as server:
                    info, peak = server.live()["info"], peaks(server.pid)[0] - runtime
                print(
                    f"{name}, {' '.join(flags) or 'default'}: weights {info['weight_bytes'] / 1e9:.2f} GB, loaded in "
                    f"{info['phases']['weights']:.1f} s, with a peak of {peak / info['weight_bytes']:.2f} times that"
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
    run_study(__doc__, loading, merging, gguf, ranks)
