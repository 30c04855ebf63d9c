"""Reads an adapter for a LoRA slot. Any tensor or setting that would be ignored is refused by name instead."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import torch

from pagemill.engine.checkpoint.adapter import unusable
from pagemill.engine.checkpoint.config import read_config
from pagemill.engine.checkpoint.files import is_gguf
from pagemill.engine.checkpoint.identity import adapter_digest
from pagemill.engine.lora.peft import CPU, VOCABULARY, AdapterFiles, explained, open_adapter
from pagemill.engine.lora.slots import Factors, LoraSlots, padded
from pagemill.engine.lora.targets import EXTRAS, Target, targets_of
from pagemill.engine.models.shard import Shard
from pagemill.engine.models.spec import ModelConfig
from pagemill.engine.options import Adapter, EngineOptions
from pagemill.engine.sizing import ADAPTER_SLOTS
from pagemill.engine.weights.shards import Shards, Stored

# An adapter with one of these settings is more than a sum of low-rank updates, so it has to be merged.
MERGED_ONLY = ("use_dora", "lora_bias", "modules_to_save", "target_parameters", "trainable_token_indices")
# Two copies of the embedding are compared this many rows at a time.
COMPARED_ROWS = 1024


class Pair(NamedTuple):
    """A module's A and B tensors, with their rank and scale."""

    a: Stored
    b: Stored
    rank: int
    scale: float


def make_slots(
    options: EngineOptions, config: ModelConfig, shard: Shard, dtype: torch.dtype, device: torch.device
) -> LoraSlots:
    """Sizes the slots for the adapters of `options`, after every check that does not need their weights."""
    possible, ranks, modules = targets_of(config, EXTRAS), [1], set[str]()
    for adapter in options.adapters:
        with open_adapter(adapter.folder) as files:
            pairs = _pairs(files, possible)
        ranks += [pair.rank for pair in pairs.values()]
        modules.update(pairs)
    slots, extras = ADAPTER_SLOTS, set(EXTRAS)
    if options.adapters and not options.allow_runtime_lora_updating:
        slots = min(len(options.adapters), ADAPTER_SLOTS)
        extras = {target.extra for target in possible if target.extra and modules & target.modules.keys()}
    rank = options.max_lora_rank or padded(max(ranks))
    return LoraSlots(config, options.max_loras or slots, rank, dtype, device, extras, shard)


def read_adapter(
    adapter: Adapter,
    options: EngineOptions,
    targets: list[Target],
    most_rank: int,
    dtype: torch.dtype,
    on_progress: Callable[[], None],
) -> tuple[Factors, str]:
    """Returns the factors on the host, with the scale folded into B, and the digest of the files."""
    factors = []
    with open_adapter(adapter.folder) as files, explained(adapter.folder):
        pairs = _pairs(files, targets)
        if (rank := max(pair.rank for pair in pairs.values())) > most_rank:
            cause = f"its rank is {rank}, and --max-lora-rank allows {most_rank}"
            raise unusable(adapter.folder, cause, can_merge=True)
        _check_copies(files, options, on_progress)
        for target in targets:
            modules = target.modules
            rank = padded(max(pairs[module].rank if module in pairs else 0 for module in modules))
            a = torch.zeros((len(modules), rank, target.columns), dtype=dtype)
            b = torch.zeros((rank, sum(modules.values())), dtype=dtype)
            for module, part_a, part_b in zip(modules, a, b.split(list(modules.values()), 1)):
                if pair := pairs.get(module):
                    part_a[: pair.rank] = files.read(pair.a)
                    part_b[: pair.rank] = files.read_floats(pair.b).T * pair.scale
                    if not (part_a.isfinite().all() and part_b.isfinite().all()):
                        raise ValueError(f"{module} has values that are not finite in {dtype}")
            factors.append((a.flatten(0, 1), b))
            on_progress()
        # The digest is taken last, so that it also detects a change during the read.
        digest = adapter_digest(adapter.folder)
        if adapter.digest not in (None, digest):
            raise ValueError("its files have changed since it was loaded. Load it again")
    return factors, digest


def _pairs(files: AdapterFiles, targets: list[Target]) -> dict[str, Pair]:
    settings, folder = files.settings, files.folder
    merged_only = [key for key in MERGED_ONLY if settings.get(key)]
    if settings.get("bias", "none") != "none":
        merged_only.append("bias")
    if merged_only:
        raise unusable(folder, f"{', '.join(merged_only)} is not supported beside the base model", can_merge=True)

    shapes = {module: (rows, target.columns) for target in targets for module, rows in target.modules.items()}
    pairs = {}
    for name, change in files.changes.items():
        # PEFT saves the embedding and the head whole if it adapts them. `_check_copies` looks at those copies.
        whole = None if name in VOCABULARY else change.whole
        if other := whole or change.token_rows or change.added or change.magnitude:
            raise unusable(folder, f"{other.name} is not a lora_A or lora_B weight", can_merge=True)
        # `all-linear` also adapts the vision tower, but training on text leaves those B matrices at zero.
        if not (change.a and change.b) or (name.startswith("visual.") and not files.read_floats(change.b).any()):
            continue
        if (module := name.removesuffix(".weight")) not in shapes:
            cause = f"{change.a.name} matches no projection with LoRA slots, which routed experts and the tower lack"
            raise unusable(folder, cause, can_merge=True)
        (rows, columns), found = shapes[module], [list(change.a.shape), list(change.b.shape)]
        rank = found[0][0] if found[0] else 0
        if not rank or found != [[rank, columns], [rows, rank]]:
            cause = f"{change.module} has the shapes {found}, and this model's projection is {rows} by {columns}"
            raise unusable(folder, cause, can_merge=name in VOCABULARY)
        pairs[module] = Pair(change.a, change.b, rank, files.scale(change.module, rank))
    if not pairs:
        raise unusable(folder, "it adapts no projection", can_merge=True)
    return pairs


class _BaseShards(Shards):
    shows_progress = False


def _check_copies(files: AdapterFiles, options: EngineOptions, on_progress: Callable[[], None]) -> None:
    """Refuses an adapter whose copy of the embedding or the head is not the base model's.

    Values are compared only with an unquantised tensor in a safetensors file that is served as it is stored.
    """
    copies = {name: whole for name in VOCABULARY if name in files.changes and (whole := files.changes[name].whole)}
    if not copies:
        return
    config = read_config(options.folder, options.hf_overrides)
    for copy in copies.values():
        if copy.shape != (config.vocab_size, config.hidden_size):
            raise unusable(files.folder, f"{copy.name} is not the base model's: it has been resized", can_merge=True)
    if options.load_format == "dummy" or options.merged_adapter or is_gguf(options.folder):
        return
    with ExitStack() as resources:
        base = _BaseShards(Path(options.folder), CPU, resources)
        for name, copy in copies.items():
            own = base.tensors.get(name)
            if not any(each.startswith(name.removesuffix("weight")) for each in base.tensors):
                # The two are tied, and the checkpoint keeps the other one.
                own = next(filter(None, map(base.tensors.get, VOCABULARY)), None)
            if own and own.dtype.itemsize > 1 and not _same_values(files, copy, base, own, on_progress):
                raise unusable(files.folder, f"{copy.name} is not the base model's: its values differ", can_merge=True)


def _same_values(files: Shards, copy: Stored, base: Shards, own: Stored, on_progress: Callable[[], None]) -> bool:
    """Compares two matrices, of which a trainer may have loaded and saved `copy` in another dtype."""
    if copy.shape != own.shape:
        return False
    for first in range(0, own.shape[0], COMPARED_ROWS):
        rows = slice(first, min(first + COMPARED_ROWS, own.shape[0]))
        if not torch.equal(files.read(copy, rows), base.read(own, rows).to(copy.dtype)):
            return False
        on_progress()
    return True
