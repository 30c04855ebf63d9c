"""Merges an adapter into the weights while they load: in float32, a slab at a time, and before quantisation."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor

from pagemill.engine.checkpoint.adapter import unusable
from pagemill.engine.checkpoint.config import read_config
from pagemill.engine.checkpoint.identity import adapter_digest
from pagemill.engine.lora.peft import VOCABULARY, AdapterFiles, Change, explained, open_adapter
from pagemill.engine.lora.updates import Update, read_update, slabs
from pagemill.engine.options import EngineOptions
from pagemill.engine.weights import Weights
from pagemill.engine.weights.formats import Source
from pagemill.engine.weights.layout import Scheme, Slice, each_slab, row_view
from pagemill.engine.weights.rounding import quantize_into
from pagemill.kernels.weights import Matrix

# PEFT adapts a layer's experts as these two stacks.
STACKS = (".experts.gate_up_proj", ".experts.down_proj")
# This matches the module of one expert, in a checkpoint that keeps them separate.
ONE_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj")


class Merger:
    """Computes the merged values of the tensors that an adapter changes. It is the `Overlay` of the merged weights."""

    def __init__(self, files: AdapterFiles, base: Weights, base_vocab_size: int, device: torch.device) -> None:
        self._files, self._base, self._base_vocab_size, self._device = files, base, base_vocab_size, device
        self._changes = {self._stack_name(name, change): change for name, change in files.changes.items()}
        self._unused = set(self._changes)
        self.tied_head = base.config.tied_head and self._stays_tied()
        if base.config.vocab_size != base_vocab_size or self.tied_head != base.config.tied_head:
            self._changes = {name: Change(name) for name in VOCABULARY} | self._changes
        if self.tied_head:
            self._unused.discard("lm_head.weight")
        # Separate experts are loaded one after another, so a stack's factors are kept until the next stack's are read.
        self._last_update: dict[str, Update] = {}

    def source(self, module: str, rows: int, columns: int, target: Scheme, tp_slice: Slice) -> Source | None:
        # The module's rows start at row `first` of the matrix that the adapter changes.
        name, shape, first = f"{module}.weight", (rows, columns), 0
        if name not in self._changes and (expert := ONE_EXPERT.fullmatch(module)) and self._base.config.experts:
            stack, matrices = ("down_proj", 1) if expert[3] == "down" else ("gate_up_proj", 2)
            name, shape = f"{expert[1]}.{stack}.weight", (self._base.config.experts.count * matrices * rows, columns)
            first = (int(expert[2]) * matrices + (expert[3] == "up")) * rows
        if name not in self._changes:
            return None
        self._unused.discard(name)
        stored = "embed_tokens" if module == "lm_head" and self._base.config.tied_head else module
        if self._changes[name].whole:
            self._base.skip(stored)

        def base_rows(run: range) -> Tensor:
            if name not in VOCABULARY:
                return self._base.floats(stored, rows, columns, range(run.start - first, run.stop - first))
            if run.stop > self._base_vocab_size:
                raise unusable(self._files.folder, f"its vocabulary has grown, but it lacks the whole of {name}")
            return self._base.floats(stored, self._base_vocab_size, columns, run)

        def fill(run: range, out: Matrix) -> None:
            update, start = self._update(name, shape), 0
            for slab in slabs(range(first + run.start, first + run.stop), columns):
                # Whole rows are merged, because DoRA needs their norms.
                values = update.rows(slab, base_rows)[:, tp_slice.columns.start : tp_slice.columns.stop]
                _store(row_view(out, slice(start, start + len(slab))), values)
                start += len(slab)

        return Source.by_runs(target, tp_slice, fill)

    def tensor(self, name: str, stored: Tensor) -> Tensor:
        """Returns the merged value of a tensor that is small enough to merge at once."""
        if name not in self._changes:
            return stored
        self._unused.discard(name)
        matrix = stored.to(self._device, torch.float32).reshape(len(stored), -1)
        update = self._update(name, (len(matrix), matrix.shape[1]))
        return update.rows(range(len(matrix)), lambda run: matrix[run.start : run.stop].clone()).view(stored.shape)

    def check_all_used(self, with_tower: bool) -> None:
        if unused := [name for name in self._unused if with_tower or not name.startswith("visual.")]:
            raise unusable(self._files.folder, f"it changes {min(unused)}, which this base model does not have")

    def _update(self, name: str, shape: tuple[int, int]) -> Update:
        if name in self._last_update:
            return self._last_update[name]
        change, experts = self._changes[name], self._base.config.experts
        matrices = experts.count if experts and name.removesuffix(".weight").endswith(STACKS) else 1
        # B's bias has the scale of the module's weight.
        sibling = self._changes.get(name.removesuffix("bias") + "weight", change)
        with explained(self._files.folder):
            self._last_update = {name: read_update(self._files, change, sibling.a, shape, matrices, self._device)}
        return self._last_update[name]

    def _stack_name(self, name: str, change: Change) -> str:
        """Returns `name`, or for experts the name of their stack, which has to be told from the factors' shapes."""
        experts, module = self._base.config.experts, name.removesuffix(".weight").removesuffix(".base_layer")
        if name.endswith(STACKS):
            return f"{name}.weight"
        if not (experts and module.endswith(".experts") and change.a and change.b):
            return name
        sides = sorted([*change.a.shape[1:], *change.b.shape[:1]])
        stack = "down_proj" if sides == sorted([experts.routed_size, self._base.config.hidden_size]) else "gate_up_proj"
        change.module = f"{change.module.removesuffix('.base_layer')}.{stack}"
        return f"{module}.{stack}.weight"

    def _stays_tied(self) -> bool:
        """Gives the embedding and the head what they share in PEFT's model. Returns whether they are still equal."""
        changes = self._changes
        if not changes.keys() & set(VOCABULARY):
            return True
        embedding, head = (changes.setdefault(name, Change(name.removesuffix(".weight"))) for name in VOCABULARY)
        # Both wrap the same tensor, and the embedding's trained tokens are the head's too, unless it has its own.
        embedding.wrapped, head.wrapped = embedding.wrapped or head.wrapped, head.wrapped or embedding.wrapped
        head.token_rows = head.token_rows or embedding.token_rows
        pairs = (embedding.whole, head.whole), (embedding.token_rows, head.token_rows)
        same = all(one is other or (one and other and self._files.equal(one, other)) for one, other in pairs)
        return same and not (embedding.a or head.a)


def _store(out: Matrix, values: Tensor) -> None:
    if out.quantised:
        each_slab(out, lambda rows: quantize_into(row_view(out, rows), values[rows].contiguous()))
    else:
        out.data.copy_(values)


@contextmanager
def merging(base: Weights, options: EngineOptions, device: torch.device) -> Iterator[Weights]:
    """Yields the weights with `options.merged_adapter` merged in, if there is one."""
    if not (adapter := options.merged_adapter):
        yield base
        return
    # The server overrides `vocab_size` with the adapter's, so the base model's own is read without that.
    overrides = {key: value for key, value in options.hf_overrides.items() if key != "vocab_size"}
    with open_adapter(adapter.folder) as files:
        merger = Merger(files, base, read_config(options.folder, overrides).vocab_size, device)
        yield replace(base, config=replace(base.config, tied_head=merger.tied_head), overlay=merger)
        merger.check_all_used(with_tower=base.config.vision is not None)
    # The digest is taken last, so that it also detects a change during the load.
    with explained(adapter.folder):
        if adapter.digest not in (None, adapter_digest(adapter.folder)):
            raise ValueError("its files have changed since the start. Start pagemill again")
