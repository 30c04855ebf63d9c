"""Compares throughput with and without a feature: speculative decoding, a JSON schema, or LoRA adapters."""

import json
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import psutil
import torch
from safetensors.torch import save_file

from pagemill.benchmarks.client import Call
from pagemill.benchmarks.launch import Server, serve
from pagemill.benchmarks.studies.common import compare, run_study, speed
from pagemill.benchmarks.workloads import token_calls
from pagemill.engine.checkpoint.config import read_config
from pagemill.engine.checkpoint.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from pagemill.engine.checkpoint.hub import fetch
from pagemill.engine.lora.targets import Target, targets_of

PASSAGE = (
    "The mill at the bend of the river was built in 1824 by a family of weavers. Its wheel turned forty looms, and "
    "for a hundred years it gave work to most of the valley. When the railway came, cheaper cloth came with it, and "
    "the looms stopped one after another. The building stood empty until a printer bought it, mended the roof and "
    "set up two presses on the ground floor. Today the wheel drives a small generator, and visitors can watch paper "
    "being made by hand on the first Sunday of each month."
)
ROUNDS = 5
# Prefix caching is off, because each round repeats the same requests.
FRESH = ("--no-enable-prefix-caching", "--speculation")
ADAPTERS, RANK = 8, 16
# Short fields change the mask at nearly every token. The array is too long to end within a round.
FIELDS = {
    "name": {"type": "string", "maxLength": 12},
    "count": {"type": "integer", "minimum": 1, "maximum": 999},
    "cabin": {"enum": ["economy", "business", "first"]},
    "paid": {"type": "boolean"},
}
ITEM = {"type": "object", "properties": FIELDS, "required": list(FIELDS), "additionalProperties": False}
SCHEMA = {"json": {"type": "array", "items": ITEM, "minItems": 100}}
STRUCTURED = {"structured_outputs": SCHEMA, "ignore_eos": False}


def compare_speculation(model: str, work: dict[str, list[Call]]) -> None:
    with serve(model, *FRESH, "off") as plain, serve(model, *FRESH, "auto") as drafting:
        for name, calls in work.items():
            before = drafting.live()["stats"]
            speeds = compare(ROUNDS, {"off": partial(speed, plain, calls), "auto": partial(speed, drafting, calls)})
            after = drafting.live()["stats"]
            drafted, accepted = (after[key] - before[key] for key in ("draft_tokens", "accepted_tokens"))
            print(f"{name}: {speeds}; {accepted} of {drafted} drafts accepted")


def copying(model: str) -> None:
    """Asks a trained model to copy and to edit a passage. The time includes the prefill."""
    tasks = {"copy": "Repeat this text exactly.", "edit": "Repeat this text, but change 1824 to 1842."}
    work = {
        name: [Call([{"role": "user", "content": f"{PASSAGE}\n\n{task}"}], 100, {"ignore_eos": False})]
        for name, task in tasks.items()
    }
    compare_speculation(model, work)


def unguessable(model: str) -> None:
    """Samples stories at a high temperature with fixed seeds, so that drafts are rarely accepted."""

    def calls(count: int, tokens: int) -> list[Call]:
        hot = {"temperature": 1.5, "top_k": 40}
        return [Call("Once upon a time", tokens, hot | {"seed": seed}) for seed in range(count)]

    compare_speculation(model, {"one stream": calls(1, 96), "32 streams": calls(32, 32)})


def grammars(model: str) -> None:
    """Runs 32 streams under a JSON schema, and 32 without one."""
    work = {
        name: [Call("Bookings:", 48, {"temperature": 1, "seed": seed, **extra}) for seed in range(32)]
        for name, extra in (("plain", {}), ("under a JSON schema", STRUCTURED))
    }
    with serve(model, "--no-enable-prefix-caching") as server:
        # This request waits until the vocabulary has been indexed.
        speed(server, [Call("Bookings:", 2, STRUCTURED)])
        print(compare(ROUNDS, {name: partial(speed, server, calls) for name, calls in work.items()}))
        print(f"{server.live()['stats']['late_masks']} masks came late")


def write_adapter(folder: Path, targets: list[Target]) -> int:
    """Writes a random adapter, too small to change the range of the activations, and returns its size in bytes."""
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


def adapters(model: str) -> None:
    """Runs 16 streams over eight rank-16 adapters, and 16 on the base model.

    The adapters have every linear layer but the head, as PEFT's `all-linear` does.
    """
    targets = targets_of(read_config(fetch(model)), ("shared_expert", "shared_expert_gate"))
    calls = token_calls(16, prompt_tokens=32, output_tokens=64)
    adapted = [replace(call, extra=call.extra | {"model": str(at % ADAPTERS)}) for at, call in enumerate(calls)]
    with tempfile.TemporaryDirectory() as scratch:
        size = sum(write_adapter(Path(scratch, str(name)), targets) for name in range(ADAPTERS))
        modules = ["--lora-modules", *(f"{name}={scratch}/{name}" for name in range(ADAPTERS))]
        with serve(model, *FRESH, "off") as base, serve(model, *FRESH, "off", *modules) as tuned:
            growth = resident_bytes(tuned) - resident_bytes(base)
            print(f"The adapters have {size / 1e6:.0f} MB, and the engine's process grows by {growth / 1e6:.0f} MB.")
            variants = {"base": partial(speed, base, calls), "adapters": partial(speed, tuned, adapted)}
            print(compare(ROUNDS, variants))


if __name__ == "__main__":
    run_study(__doc__, copying, unguessable, grammars, adapters)
