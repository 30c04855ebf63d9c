"""The batch's real rows as Python values, and views of a sequence's state in the pool."""

from typing import NamedTuple

from torch import Tensor

from pagemill.kernels.batch import Batch, Pool, Seats


class Row(NamedTuple):
    seat: int
    offset: int
    size: int
    start: int
    pick: int
    decoding: bool

    @property
    def tokens(self) -> slice:
        return slice(self.offset, self.offset + self.size)


def real_rows(batch: Batch) -> list[Row]:
    columns = (column.tolist() for column in (batch.seat, batch.offset, batch.count, batch.start, batch.pick))
    return [
        Row(seat, offset, count, start, pick, index < batch.decode_rows)
        for index, (seat, offset, count, start, pick) in enumerate(zip(*columns))
        if count
    ]


def piece(blocks: list[int], at: int, words: int, pool: Pool) -> Tensor:
    """float32 [words], at word `at` of the state that lies in `blocks`."""
    index, first = divmod(at, pool.layout.block_words)
    return pool.words[blocks[index], first : first + words]


def saved_hidden(seat: int, seats: Seats, pool: Pool) -> Tensor:
    return piece(seats.state_blocks[seat].tolist(), pool.layout.hidden_at, pool.layout.hidden, pool)
