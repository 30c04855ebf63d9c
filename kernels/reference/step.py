"""What carries a sequence from one step to the next."""

import torch
from torch import Tensor

from pagemill.kernels.batch import FROM_SEAT, MAX_COUNT, REJECTED, Batch, Pool, Seats
from pagemill.kernels.reference.rows import real_rows, saved_hidden
from pagemill.kernels.reference.sampling import NO_PENALTY


def begin(batch: Batch, seats: Seats) -> None:
    seat, row, real = batch.seat.long(), batch.row.long().clamp(min=0), batch.row >= 0
    batch.start.copy_(torch.where(batch.start == FROM_SEAT, seats.length[seat], batch.start))
    batch.token.copy_(torch.where(batch.token == FROM_SEAT, seats.token[seat[row]], batch.token))
    index = torch.arange(batch.tokens, device=row.device)
    batch.position.copy_(torch.where(real, batch.start[row] + index - batch.offset[row], 0))


def end(sampled: Tensor, hidden: Tensor, batch: Batch, seats: Seats, pool: Pool) -> None:
    tokens, samples = batch.token.tolist(), sampled.tolist()
    for row in real_rows(batch):
        kept, new, logged = row.size, samples[row.pick : row.pick + 1] if row.pick >= 0 else [], 0
        if row.decoding:  # one that takes no sample has no drafts
            kept = 1
            while kept < row.size and samples[row.pick + kept - 1] == tokens[row.offset + kept]:
                kept += 1
            if new:
                new = samples[row.pick : row.pick + kept]
                sampled[row.pick + kept : row.pick + row.size] = REJECTED
            logged = int(seats.logged[row.seat])
            logged = logged + kept if logged + row.size <= pool.layout.log else kept - 1
        seats.length[row.seat] = row.start + kept
        seats.logged[row.seat] = logged
        if new:
            seats.token[row.seat] = max(new[-1], 0)  # the next step is on its way, and must not look up INVALID
        if seats.knobs[row.seat, 3:].tolist() != NO_PENALTY:
            for token in new:
                if token >= 0 and seats.seen[row.seat, token] >> 1 < MAX_COUNT:
                    seats.seen[row.seat, token] += 2
        if pool.layout.hidden:
            saved_hidden(row.seat, seats, pool).copy_(hidden[row.offset + kept - 1])


def hidden_before(like: Tensor, hidden: Tensor | None, batch: Batch, seats: Seats, pool: Pool) -> Tensor:
    before = torch.zeros_like(like) if hidden is None else hidden.roll(1, 0)
    for row in real_rows(batch):
        before[row.offset] = saved_hidden(row.seat, seats, pool) if row.start else 0
    return before
