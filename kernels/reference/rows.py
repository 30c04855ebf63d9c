"""The batch's real rows as Python values, and views of a sequence's state in the pool."""

from typing import NamedTuple

from torch import Tensor

from pagemill.kernels.batch import Batch, Pool, Slots


class Row(NamedTuple):
    slot: int
    offset: int
    size: int
    start: int
    first_sample: int
    decoding: bool

    @property
    def tokens(self) -> slice:
        return slice(self.offset, self.offset + self.size)


def real_rows(batch: Batch) -> list[Row]:
    columns = (column.tolist() for column in (batch.slot, batch.offset, batch.count, batch.start, batch.first_sample))
    return [
        Row(slot, offset, count, start, first_sample, index < batch.decode_rows)
        for index, (slot, offset, count, start, first_sample) in enumerate(zip(*columns))
        if count
    ]


def piece(blocks: list[int], at: int, words: int, pool: Pool) -> Tensor:
    """Returns a float32 view into the state that is stored in `blocks`, from an offset of `at` 4-byte words."""
    index, first = divmod(at, pool.layout.block_words)
    return pool.words[blocks[index], first : first + words]


def saved_hidden(slot: int, slots: Slots, pool: Pool) -> Tensor:
    return piece(slots.state_blocks[slot].tolist(), pool.layout.hidden_at, pool.layout.hidden, pool)
