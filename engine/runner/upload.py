"""A step as one array of int32, sent in one copy to a buffer whose addresses the graphs know.

    token | position | row [| adapter]      a slot for each token; the same number in every step that a graph replays
    seat | offset | count | start | pick    a slot for each row: the graph's decode rows, and then its prefill rows
    picks | table changes | copies | saves  as many as the step has. No graph reads these

The first two lines are the fields of `kernels.batch.Batch`. Each part starts on a multiple of 16 bytes.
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
ROW_FIELDS = ("slot", "offset", "count", "start", "first_sample")


class Shape(NamedTuple):
    """The size of a batch, padding included."""

    tokens: int
    decode_rows: int
    prefill_rows: int


@dataclass(frozen=True)
class Upload:
    batch: Batch
    whole: Batch  # the same memory with all its padding, of which the last token is never a real one
    logits_indices: Tensor  # int32 [samples] the tokens that are sampled after
    places: Tensor  # int64 [changes] to the seats' tables
    values: Tensor  # int32 [changes]
    copies: Tensor  # int32 [copies, 2]
    saves: Tensor  # int32 [saves, 2]
    offsets: list[int]  # of each of the step's rows: its first token,
    first_samples: list[int]  # and its first sample, or -1


class Uploader:
    """Every batch of up to `fixed_tokens` tokens has its fields at the same addresses."""

    def __init__(
        self, limits: Capacity, fixed_tokens: int, most_changes: int, device: torch.device, adapters: bool = False
    ) -> None:
        self._token_fields = TOKEN_FIELDS + ("adapter",) * adapters
        self._adapters = np.full(limits.slots, -1, np.int32) if adapters else None  # each seat's slot
        self._fixed_tokens = fixed_tokens
        self._rows = _aligned(limits.slots + limits.max_prefill_rows)
        tokens = _aligned(max(fixed_tokens, limits.max_step_tokens) + 1)
        copies = 4 * limits.slots * (limits.state_blocks + 1)
        size = (
            (len(self._token_fields) + 1) * tokens + len(ROW_FIELDS) * self._rows + 3 * most_changes + 2 * copies + 32
        )
        self._buffer = torch.zeros(size, dtype=torch.int32, device=device)

    def send(self, step: StepInput, shape: Shape, places: np.ndarray, values: np.ndarray) -> Upload:
        capacity = _aligned(max(self._fixed_tokens, shape.tokens) + 1)
        tokens = np.zeros((len(self._token_fields), capacity), np.int32)
        rows = np.zeros((len(ROW_FIELDS), self._rows), np.int32)
        logits_indices, offsets, first_samples = _fill_batch(step, shape, tokens, rows)
        if self._adapters is not None:
            _fill_adapters(step, self._adapters, tokens[-1])
        pairs = [np.array(blocks, np.int32) for blocks in (step.copies, step.saves)]
        parts = [tokens, rows, logits_indices, places.view(np.int32), values, *pairs]
        starts = [0, *accumulate(_aligned(part.size) for part in parts)]
        message = np.zeros(starts[-1], np.int32)
        for at, part in zip(starts, parts):
            message[at : at + part.size] = part.ravel()
        self._buffer[: len(message)].copy_(staged(message, self._buffer.device), non_blocking=True)

        sent = [self._buffer[at : at + part.size] for at, part in zip(starts[2:], parts[2:])]
        batch, whole = self._views(shape, capacity)
        copies, saves = (blocks.view(len(blocks) // 2, 2) for blocks in sent[3:])
        return Upload(batch, whole, sent[0], sent[1].view(torch.int64), sent[2], copies, saves, offsets, first_samples)

    def _views(self, shape: Shape, capacity: int) -> tuple[Batch, Batch]:
        sizes = [capacity] * len(self._token_fields) + [self._rows] * len(ROW_FIELDS)
        whole = dict(zip(self._token_fields + ROW_FIELDS, self._buffer[: sum(sizes)].split(sizes)))
        rows = shape.decode_rows + shape.prefill_rows
        used = {name: field[: rows if name in ROW_FIELDS else shape.tokens] for name, field in whole.items()}
        return Batch(shape.decode_rows, **used), Batch(shape.decode_rows, **whole)


def _fill_batch(
    step: StepInput, shape: Shape, tokens: np.ndarray, rows: np.ndarray
) -> tuple[np.ndarray, list[int], list[int]]:
    """`tokens` and `rows` have a line for each field. Gives the picks, and each row's first token and first sample."""
    token, _, row_of = tokens[:3]
    decode = step.decode_rows
    slot = np.arange(len(step.counts))
    slot[decode:] += shape.decode_rows - decode  # past the decode rows' padding
    count, start, samples = (np.array(column, np.int32) for column in (step.counts, step.starts, step.samples))
    offset = count.cumsum() - count
    samples[:decode] *= count[:decode]
    samples_before = samples.cumsum() - samples
    pick = np.where(samples > 0, samples_before, -1)
    token[offset[:decode]] = step.decode_tokens
    start[:decode][token[offset[:decode]] == FROM_SLOT] = FROM_SLOT
    rows[-1] = -1
    rows[:, slot] = (step.slots, offset, count, start, pick)

    row_of[:] = -1
    row_of[: count.sum()] = slot.repeat(count)
    offsets = offset.tolist()
    for row, drafts in step.ngram_drafts.items():
        token[offsets[row] + 1 : offsets[row] + 1 + len(drafts)] = drafts
    for at, chunk in zip(offsets[decode:], step.prefill_tokens):
        token[at : at + len(chunk)] = chunk
    # A row samples after its last tokens.
    logits_indices = (offset + count - samples - samples_before).repeat(samples) + np.arange(samples.sum())
    return logits_indices.astype(np.int32), offsets, pick.tolist()


def _fill_adapters(step: StepInput, by_slot: np.ndarray, by_token: np.ndarray) -> None:
    for seating in step.admitted:
        by_slot[seating.slot] = seating.adapter
    by_token[:] = -1
    by_token[: sum(step.counts)] = by_slot[step.slots].repeat(step.counts)


def _aligned(size: int) -> int:
    """Triton compiles a kernel again for a pointer that is not 16-byte aligned."""
    return size + -size % 4
