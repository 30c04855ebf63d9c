"""The tier in host memory."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator

import numpy as np


class Miss(Exception):
    """An entry is absent, was evicted while it was being read, or is damaged."""


class HostTier:
    """An LRU cache of entries. Any thread may read it, and only one may change it.

    Its memory is pageable, and is taken from the system as it is first written. Pinning gigabytes would delay the
    start or, if done later, hold a lock of the driver that kernel launches need.
    """

    def __init__(self, blocks: int, block_bytes: int) -> None:
        self.capacity, self._block_bytes = blocks, block_bytes
        self._data = np.empty((blocks, block_bytes), np.uint8)
        self._free = list(range(blocks - 1, -1, -1))
        self._entries: OrderedDict[bytes, list[int]] = OrderedDict()

    def __contains__(self, key: bytes) -> bool:
        return key in self._entries

    @property
    def used_bytes(self) -> int:
        return (self.capacity - len(self._free)) * self._block_bytes

    def read(self, key: bytes, count: int) -> Iterator[np.ndarray]:
        """Yields an entry's first `count` blocks. They are valid only if the iteration ends without a `Miss`."""
        rows = self._entries.get(key)
        if rows is None or len(rows) < count:
            raise Miss
        for row in rows[:count]:
            yield self._data[row]
        # An entry is removed before its rows are reused, so they were not overwritten if it is still there.
        if self._entries.get(key) is not rows:
            raise Miss

    def has_room_for(self, blocks: int) -> bool:
        return blocks <= self.capacity

    def write(self, key: bytes, count: int, blocks: Iterable[np.ndarray]) -> None:
        while len(self._free) < count:
            self.discard(next(iter(self._entries)))
        rows = [self._free.pop() for _ in range(count)]
        try:
            for row, block in zip(rows, blocks, strict=True):
                np.copyto(self._data[row], block)
        except BaseException:
            self._free += rows
            raise
        self._entries[key] = rows

    def touch(self, key: bytes) -> bool:
        """Makes an entry the last to be evicted. Returns False if there is none."""
        if key in self._entries:
            self._entries.move_to_end(key)
        return key in self._entries

    def discard(self, key: bytes) -> None:
        self._free += self._entries.pop(key, [])

    def clear(self) -> None:
        for key in list(self._entries):
            self.discard(key)
