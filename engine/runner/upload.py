"""Packs a step into one int32 array, and uploads it in one copy to a buffer whose addresses the graphs have captured.

The array has three sections:

    token | position | row [| adapter | extra_adapter] an entry for each token, padded to a fixed length
    slot | offset | count | start | first_sample       an entry for each row: decode rows, and then prefill rows
    draft_count                                        the same: `count` for drafters, which is 1 with n-gram drafts
    logits_indices | table changes | copies | saves    of variable length, which is why no graph reads them

The first two sections are the fields of `kernels.batch.Batch`. Each field starts on a multiple of 16 bytes.
"""

from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pagemill.engine.runner.inputs import StepInput
from pagemill.engine.transfer import staged
from pagemill.kernels.batch import FROM_SLOT, Batch
from pagemill.kernels.layout import Capacity

TOKEN_FIELDS = ("token", "position", "row")
ROW_FIELDS = ("slot", "offset", "count", "start", "first_sample", "draft_count")


class Shape(NamedTuple):
    """The size of a batch, padding included."""

    tokens: int
    decode_rows: int
    prefill_rows: int


@dataclass(frozen=True)
class Upload:
    batch: Batch
    # Drafters get this batch: the same memory with all its padding, and `draft_count` as `count`.
    # Its last token is never a real one.
    whole: Batch
    logits_indices: Tensor  # int32 [samples]: the tokens whose logits are sampled.
    places: Tensor  # int64 [changes]: indexes into the slots' tables.
    values: Tensor  # int32 [changes]
    copies: Tensor  # int32 [copies, 2]
    saves: Tensor  # int32 [saves, 2]
    offsets: list[int]  # This has the index of each row's first token.
    first_samples: list[int]  # This has the index of each row's first sample, or -1.


class Uploader:
    """Every batch of up to `fixed_tokens` tokens has its fields at the same addresses."""

    def __init__(
        self,
        limits: Capacity,
        fixed_tokens: int,
        most_changes: int,
        device: torch.device,
        adapters: bool = False,
        extra_lora: bool = False,
    ) -> None:
        self._token_fields: tuple[str, ...] = (*TOKEN_FIELDS, "adapter") if adapters else TOKEN_FIELDS
        if extra_lora:
            self._token_fields += ("extra_adapter",)
        # This says for each request's slot whether its adapter has extra targets.
        self._extra_targets = np.zeros(limits.slots, bool) if extra_lora else None
        # This maps each request's slot to its LoRA slot.
        self._adapters = np.full(limits.slots, -1, np.int32) if adapters else None
        self._fixed_tokens = fixed_tokens
        self._rows = _aligned(limits.slots + limits.max_prefill_rows)
        tokens = _aligned(max(fixed_tokens, limits.max_step_tokens) + 1)
        copies = 4 * limits.slots * (limits.state_blocks + 1)
        batch = len(self._token_fields) * tokens + len(ROW_FIELDS) * self._rows
        size = batch + tokens + 3 * most_changes + 2 * copies + 32
        self._buffer = torch.zeros(size, dtype=torch.int32, device=device)
        # Consecutive steps mostly have one shape, so the views of the last one are kept.
        self._last_views: dict[tuple[Shape, bool], tuple[Batch, Batch]] = {}

    def send(
        self, step: StepInput, shape: Shape, places: np.ndarray, values: np.ndarray, extra: bool = False
    ) -> Upload:
        """Uploads a step. Its batch has `extra_adapter` if one of its sequences needs that, or if `extra` asks."""
        capacity = _aligned(max(self._fixed_tokens, shape.tokens) + 1)
        tokens = np.zeros((len(self._token_fields), capacity), np.int32)
        rows = np.zeros((len(ROW_FIELDS), self._rows), np.int32)
        logits_indices, offsets, first_samples = _fill_batch(step, shape, tokens, rows)
        if self._adapters is not None:
            _fill_adapters(step, self._adapters, tokens[len(TOKEN_FIELDS)])
        if self._extra_targets is not None:
            extra |= _fill_extra_adapters(step, self._extra_targets, *tokens[len(TOKEN_FIELDS) :])
        pairs = [np.array(blocks, np.int32) for blocks in (step.copies, step.saves)]
        parts = [tokens, rows, logits_indices, places.view(np.int32), values, *pairs]
        starts = [0, *accumulate(_aligned(part.size) for part in parts)]
        message = np.zeros(starts[-1], np.int32)
        for at, part in zip(starts, parts):
            message[at : at + part.size] = part.ravel()
        self._buffer[: len(message)].copy_(staged(message, self._buffer.device), non_blocking=True)

        sent = [self._buffer[at : at + part.size] for at, part in zip(starts[2:], parts[2:])]
        if (shape, extra) not in self._last_views:
            self._last_views = {(shape, extra): self._views(shape, capacity, extra)}
        batch, whole = self._last_views[shape, extra]
        copies, saves = (blocks.view(len(blocks) // 2, 2) for blocks in sent[3:])
        return Upload(batch, whole, sent[0], sent[1].view(torch.int64), sent[2], copies, saves, offsets, first_samples)

    def _views(self, shape: Shape, capacity: int, extra: bool) -> tuple[Batch, Batch]:
        sizes = [capacity] * len(self._token_fields) + [self._rows] * len(ROW_FIELDS)
        whole = dict(zip(self._token_fields + ROW_FIELDS, self._buffer[: sum(sizes)].split(sizes)))
        rows = shape.decode_rows + shape.prefill_rows
        draft_count = whole.pop("draft_count")
        used = {name: field[: rows if name in ROW_FIELDS else shape.tokens] for name, field in whole.items()}
        # Drafters are not adapted.
        if whole.pop("extra_adapter", None) is not None and not extra:
            del used["extra_adapter"]
        return Batch(shape.decode_rows, **used), Batch(shape.decode_rows, **whole | {"count": draft_count})


def _fill_batch(
    step: StepInput, shape: Shape, tokens: np.ndarray, rows: np.ndarray
) -> tuple[np.ndarray, list[int], list[int]]:
    """Fills `tokens` and `rows`, each [fields, entries]. Returns `logits_indices`, `offsets` and `first_samples`."""
    token, _, row_of = tokens[:3]
    decode = step.decode_rows
    row_index = np.arange(len(step.counts))
    row_index[decode:] += shape.decode_rows - decode  # Prefill rows start after the decode rows' padding.
    count, start, samples = (np.array(column, np.int32) for column in (step.counts, step.starts, step.samples))
    offset = count.cumsum() - count
    samples[:decode] *= count[:decode]
    samples_before = samples.cumsum() - samples
    first_sample = np.where(samples > 0, samples_before, -1)
    token[offset[:decode]] = step.decode_tokens
    start[:decode][token[offset[:decode]] == FROM_SLOT] = FROM_SLOT
    rows[ROW_FIELDS.index("first_sample")] = -1
    rows[:, row_index] = (step.slots, offset, count, start, first_sample, count)

    row_of[:] = -1
    row_of[: count.sum()] = row_index.repeat(count)
    offsets = offset.tolist()
    for row, drafts in step.ngram_drafts.items():
        token[offsets[row] + 1 : offsets[row] + 1 + len(drafts)] = drafts
        rows[ROW_FIELDS.index("draft_count"), row] = 1
    for at, chunk in zip(offsets[decode:], step.prefill_tokens):
        token[at : at + len(chunk)] = chunk
    # A row with n samples takes them from its last n tokens.
    logits_indices = (offset + count - samples - samples_before).repeat(samples) + np.arange(samples.sum())
    return logits_indices.astype(np.int32), offsets, first_sample.tolist()


def _fill_adapters(step: StepInput, by_slot: np.ndarray, by_token: np.ndarray) -> None:
    for sequence in step.admitted:
        by_slot[sequence.slot] = sequence.adapter
    by_token[:] = -1
    by_token[: sum(step.counts)] = by_slot[step.slots].repeat(step.counts)


def _fill_extra_adapters(step: StepInput, by_slot: np.ndarray, adapters: np.ndarray, by_token: np.ndarray) -> bool:
    """Copies the `adapters` that have extra targets into `by_token`, and returns whether there are any."""
    for sequence in step.admitted:
        by_slot[sequence.slot] = sequence.extra_targets
    extra = np.flatnonzero(by_slot[step.slots].repeat(step.counts))
    by_token[:] = -1
    by_token[extra] = adapters[extra]
    return len(extra) > 0


def _aligned(size: int) -> int:
    """Rounds up to 16 bytes, because Triton compiles a kernel again for a pointer that is not aligned."""
    return size + -size % 4
