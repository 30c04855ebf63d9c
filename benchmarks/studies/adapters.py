"""Measures the cost of LoRA: 16 streams over eight rank-16 adapters on every projection, against no adapters.

Other flags go to both servers. The adapters are random, and small enough not to change the range of the activations.
"""

import json
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import psutil
import torch
from safetensors.torch import save_file

from pagemill.benchmarks.launch import Server, serve
from pagemill.benchmarks.studies.common import compare_speeds, speed, study_parser
from pagemill.benchmarks.workloads import token_calls
from pagemill.engine.checkpoint.config import read_config
from pagemill.engine.checkpoint.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from pagemill.engine.checkpoint.hub import fetch
from pagemill.engine.lora.slots import Target, targets_of

ADAPTERS, RANK, STREAMS, PROMPT_TOKENS, TOKENS, ROUNDS = 8, 16, 16, 32, 64, 5


def write_adapter(folder: Path, targets: list[Target]) -> int:
    """Writes a random adapter, and returns its size in bytes."""
    tensors = {
        f"base_model.model.model.{module}.lora_{side}.weight": (0.01 * torch.randn(shape)).bfloat16()
        for target in targets
        for module, rows in target.modules.items()
        for side, shape in (("A", (RANK, target.columns)), ("B", (rows, RANK)))
    }
    folder.mkdir()
    save_file(tensors, folder / ADAPTER_WEIGHTS)
    (folder / ADAPTER_CONFIG).write_text(json.dumps({"r": RANK, "lora_alpha": RANK}))
    return sum(tensor.nbytes for tensor in tensors.values())


def resident_bytes(server: Server) -> int:
    return max(child.memory_info().rss for child in psutil.Process(server.pid).children())


def main() -> None:
    arguments, flags = study_parser(__doc__).parse_known_args()
    targets = targets_of(read_config(fetch(arguments.model)))
    calls = token_calls(STREAMS, PROMPT_TOKENS, TOKENS)
    adapted = [replace(call, extra=call.extra | {"model": str(at % ADAPTERS)}) for at, call in enumerate(calls)]
    flags += ["--no-enable-prefix-caching", "--speculation", "off"]
    with tempfile.TemporaryDirectory() as scratch:
        size = sum(write_adapter(Path(scratch, str(name)), targets) for name in range(ADAPTERS))
        modules = ["--lora-modules", *(f"{name}={scratch}/{name}" for name in range(ADAPTERS))]
        with serve(arguments.model, *flags) as base, serve(arguments.model, *flags, *modules) as tuned:
            growth = resident_bytes(tuned) - resident_bytes(base)
            print(f"The adapters have {size / 1e6:.0f} MB, and the engine's process grows by {growth / 1e6:.0f} MB.")
            variants = {"base": partial(speed, base, calls), "adapters": partial(speed, tuned, adapted)}
            print(compare_speeds(ROUNDS, variants))


if __name__ == "__main__":
    main()
