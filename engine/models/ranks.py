"""What the ranks of a split model do together. Every rank makes the same calls, in the same order."""

from typing import TypeVar

from torch import Tensor

from pagemill.engine.models.share import WHOLE, Share

T = TypeVar("T")


class Ranks:
    """Talks to no other rank: for a whole model, or to try a share's kernels. `ranks/group.py` has one that does."""

    def __init__(self, share: Share = WHOLE) -> None:
        self.share = share

    def all_reduce(self, x: Tensor) -> Tensor:
        """The sum of every rank's `x`, which may be overwritten."""
        return x

    def all_gather(self, x: Tensor) -> Tensor:
        """[tokens, columns] -> [tokens, ranks * columns]"""
        return x if self.share.size == 1 else x.repeat(1, self.share.size)

    def broadcast(self, x: Tensor) -> Tensor:
        """Overwrites `x` with rank 0's, and returns it."""
        return x

    def each(self, value: T) -> list[T]:
        """Every rank's value, by rank. For the start only: it waits on the host."""
        return [value]


ALONE = Ranks()
