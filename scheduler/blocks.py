"""The pool's blocks, counted by reference."""

from collections.abc import Iterable

from pagemill.kernels.layout import BLOCK_TOKENS


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


def on_grid(position: int) -> int:
    """The block boundary at or before `position`."""
    return position - position % BLOCK_TOKENS


class Blocks:
    """Block 0 is never handed out. The block freed last goes out first, so a light load touches little memory."""

    def __init__(self, count: int) -> None:
        self.references = [0] * count
        self.free = list(range(count - 1, 0, -1))

    def take(self, count: int) -> list[int]:
        blocks = [self.free.pop() for _ in range(count)]
        for block in blocks:
            self.references[block] = 1
        return blocks

    def drop(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self.references[block] -= 1
            if not self.references[block]:
                self.free.append(block)
