"""What adapters cost: 16 streams over eight of rank 16 on every projection, against a server that has none.

Other flags go to both servers. The adapters are made up, and small enough to leave the activations' range as it is.
"""

import argparse
import json
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import psutil
import torch
from safetensors.torch import save_file

from pagemill.benchmarks.launch import Server, serve
from pagemill.benchmarks.studies.turns import in_turns, speed
from pagemill.benchmarks.workloads import token_calls
from pagemill.engine.checkpoint.config import read_config
from pagemill.engine.checkpoint.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from pagemill.engine.checkpoint.hub import fetch
from pagemill.engine.lora.slots import Target, targets_of

ADAPTERS, RANK, STREAMS, PROMPT_TOKENS, TOKENS, ROUNDS = 8, 16, 16, 32, 64, 5


def write_adapter(folder: Path, targets: list[Target]) -> int:
    """Gives its size in 16 bits."""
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
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    arguments, flags = parser.parse_known_args()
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
            sides = {"base": partial(speed, base, calls), "adapters": partial(speed, tuned, adapted)}
            print(in_turns(ROUNDS, sides))


if __name__ == "__main__":
    main()
