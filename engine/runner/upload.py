"""A plan as one array of integers, sent in one copy to a buffer whose addresses the graphs know."""

from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pagemill.engine.transfer import staged
from pagemill.kernels.batch import FROM_SEAT, Batch
from pagemill.scheduler.plan import Plan, SchedulerConfig

TOKEN_FIELDS = ("token", "position", "row")
ROW_FIELDS = ("seat", "offset", "count", "start", "pick")


class Shape(NamedTuple):
    """The size of a batch, padding included."""

    tokens: int
    decode_rows: int
    prefill_rows: int


@dataclass(frozen=True)
class Upload:
    batch: Batch
    whole: Batch  # the same memory with all its padding, of which the last token is never a real one
    picks: Tensor  # int32 [samples] the tokens that are sampled after
    places: Tensor  # int64 [changes] to the seats' tables
    values: Tensor  # int32 [changes]
    copies: Tensor  # int32 [copies, 2]
    saves: Tensor  # int32 [saves, 2]
    offsets: list[int]  # of each of the plan's rows: its first token,
    first_picks: list[int]  # and its first sample, or -1


class Uploader:
    """Every batch of up to `fixed_tokens` tokens has its fields at the same addresses."""

    def __init__(self, limits: SchedulerConfig, fixed_tokens: int, most_changes: int, device: torch.device) -> None:
        self._fixed_tokens = fixed_tokens
        self._rows = _aligned(limits.seats + limits.max_prefill_rows)
        tokens = _aligned(max(fixed_tokens, limits.max_step_tokens) + 1)
        copies = 4 * limits.seats * (limits.state_blocks + 1)
        size = 4 * tokens + len(ROW_FIELDS) * self._rows + 3 * most_changes + 2 * copies + 32
        self._buffer = torch.zeros(size, dtype=torch.int32, device=device)

    def send(self, plan: Plan, shape: Shape, places: np.ndarray, values: np.ndarray) -> Upload:
        capacity = _aligned(max(self._fixed_tokens, shape.tokens) + 1)
        tokens = np.zeros((len(TOKEN_FIELDS), capacity), np.int32)
        rows = np.zeros((len(ROW_FIELDS), self._rows), np.int32)
        picks, offsets, first_picks = _describe(plan, shape, tokens, rows)
        pairs = [np.array(blocks, np.int32) for blocks in (plan.copies, plan.saves)]
        parts = [tokens, rows, picks, places.view(np.int32), values, *pairs]
        starts = [0, *accumulate(_aligned(part.size) for part in parts)]
        message = np.zeros(starts[-1], np.int32)
        for at, part in zip(starts, parts):
            message[at : at + part.size] = part.ravel()
        self._buffer[: len(message)].copy_(staged(message, self._buffer.device), non_blocking=True)

        sent = [self._buffer[at : at + part.size] for at, part in zip(starts[2:], parts[2:])]
        batch, whole = self._views(shape, capacity)
        copies, saves = (blocks.view(len(blocks) // 2, 2) for blocks in sent[3:])
        return Upload(batch, whole, sent[0], sent[1].view(torch.int64), sent[2], copies, saves, offsets, first_picks)

    def _views(self, shape: Shape, capacity: int) -> tuple[Batch, Batch]:
        sizes = [capacity] * len(TOKEN_FIELDS) + [self._rows] * len(ROW_FIELDS)
        whole = dict(zip(TOKEN_FIELDS + ROW_FIELDS, self._buffer[: sum(sizes)].split(sizes)))
        rows = shape.decode_rows + shape.prefill_rows
        used = {name: field[: shape.tokens if name in TOKEN_FIELDS else rows] for name, field in whole.items()}
        return Batch(shape.decode_rows, **used), Batch(shape.decode_rows, **whole)


def _describe(
    plan: Plan, shape: Shape, tokens: np.ndarray, rows: np.ndarray
) -> tuple[np.ndarray, list[int], list[int]]:
    """Fill in the fields of a `Batch`. Gives the picks, and each row's first token and first sample."""
    token, _, row_of = tokens
    decode, planned = len(plan.decode), plan.decode + plan.prefill
    index = np.arange(len(planned))
    index[decode:] += shape.decode_rows - decode
    count = np.array([row.count for row in planned], np.int32)
    offset = count.cumsum() - count
    samples = np.array([row.samples for row in planned], np.int32)
    samples[:decode] *= count[:decode]
    before = samples.cumsum() - samples
    pick = np.where(samples > 0, before, -1)
    start = [row.start if row.known else FROM_SEAT for row in planned]
    rows[-1] = -1
    rows[:, index] = ([row.seat for row in planned], offset, count, start, pick)

    row_of[:] = -1
    row_of[: count.sum()] = index.repeat(count)
    offsets = offset.tolist()
    token[offset[:decode]] = [row.sequence.tokens[row.start] if row.known else FROM_SEAT for row in plan.decode]
    for row, at in zip(plan.decode, offsets):
        if row.guesses:
            token[at + 1 : at + row.count] = row.guesses
    for row, at in zip(plan.prefill, offsets[decode:]):
        token[at : at + row.count] = row.sequence.tokens[row.start : row.start + row.count]
    picks = (offset + count - samples - before).repeat(samples) + np.arange(samples.sum())
    return picks.astype(np.int32), offsets, pick.tolist()


def _aligned(size: int) -> int:
    """Triton compiles a kernel again for a pointer that is not 16-byte aligned."""
    return size + -size % 4
