"""Reads and updates the per-slot tables that carry a sequence from one step to the next."""

import torch
from torch import Tensor

from pagemill.kernels.batch import FROM_SLOT, MAX_COUNT, REJECTED, Batch, Pool, Slots
from pagemill.kernels.reference.rows import real_rows, saved_hidden
from pagemill.kernels.reference.sampling import NO_PENALTY


def begin(batch: Batch, slots: Slots) -> None:
    slot, row, real = batch.slot.long(), batch.row.long().clamp(min=0), batch.row >= 0
    batch.start.copy_(torch.where(batch.start == FROM_SLOT, slots.length[slot], batch.start))
    batch.token.copy_(torch.where(batch.token == FROM_SLOT, slots.token[slot[row]], batch.token))
    index = torch.arange(batch.tokens, device=row.device)
    batch.position.copy_(torch.where(real, batch.start[row] + index - batch.offset[row], 0))


def end(sampled: Tensor, hidden: Tensor, batch: Batch, slots: Slots, pool: Pool) -> None:
    tokens, samples = batch.token.tolist(), sampled.tolist()
    for row in real_rows(batch):
        first, kept, num_updates = row.first_sample, row.size, 0
        new = [samples[first]] if first >= 0 else []
        if row.decoding:
            # A decode row that samples nothing has no drafts, so it keeps its one token.
            kept = 1
            while kept < row.size and samples[first + kept - 1] == tokens[row.offset + kept]:
                kept += 1
            if new:
                new = samples[first : first + kept]
                sampled[first + kept : first + row.size] = REJECTED
            buffered = int(slots.num_updates[row.slot])
            num_updates = buffered + kept if buffered + row.size <= pool.layout.max_updates else kept - 1
        slots.length[row.slot] = row.start + kept
        slots.num_updates[row.slot] = num_updates
        if new:
            # The next step may already be queued, and must not look up the embedding of INVALID.
            slots.token[row.slot] = max(new[-1], 0)
        if slots.sampling_params[row.slot, 3:].tolist() != NO_PENALTY:
            for token in new:
                if token >= 0 and slots.token_counts[row.slot, token] >> 1 < MAX_COUNT:
                    slots.token_counts[row.slot, token] += 2
        if pool.layout.hidden:
            saved_hidden(row.slot, slots, pool).copy_(hidden[row.offset + kept - 1])


def hidden_before(like: Tensor, hidden: Tensor | None, batch: Batch, slots: Slots, pool: Pool) -> Tensor:
    before = torch.zeros_like(like) if hidden is None else hidden.roll(1, 0)
    for row in real_rows(batch):
        before[row.offset] = saved_hidden(row.slot, slots, pool) if row.start else 0
    return before
