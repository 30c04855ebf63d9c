"""Memory that clients hold by being slow. When it runs out, the holders give way and not the newcomer."""

import time
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

H = TypeVar("H", bound=Hashable)

REFILL = 7 / 8  # evictions go down to this share of the limit, so that one sort serves many


class Budget(Generic[H]):
    def __init__(self, limit: int, evict: Callable[[H], None]) -> None:
        self.limit, self.used = limit, 0
        self._evict = evict
        self._held: dict[H, tuple[int, float]] = {}  # bytes, and since when

    def add(self, holder: H, size: int) -> None:
        """May evict any holder, this one included. Bytes times seconds spares both the small and the quick."""
        now = time.monotonic()
        held, since = self._held.get(holder, (0, now))
        self._held[holder] = held + size, since
        self.used += size
        if self.used > self.limit:
            costs = {each: held * (now - since) for each, (held, since) in self._held.items()}
            for each in sorted(costs, key=costs.__getitem__, reverse=True):
                if self.used <= REFILL * self.limit:
                    break
                self.release(each)
                self._evict(each)

    def release(self, holder: H) -> None:
        self.used -= self._held.pop(holder, (0, 0))[0]
