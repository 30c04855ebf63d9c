"""Limits the memory that slow clients hold. When it runs out, existing holders are evicted to admit new ones."""

import time
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

H = TypeVar("H", bound=Hashable)

# Eviction continues down to this fraction of the limit, so that the sort is amortised over many calls.
REFILL = 7 / 8


class Budget(Generic[H]):
    def __init__(self, limit: int, evict: Callable[[H], None]) -> None:
        self.limit, self.used = limit, 0
        self._evict = evict
        # Each holder maps to its bytes and to the time when it first held any.
        self._held: dict[H, tuple[int, float]] = {}

    def add(self, holder: H, size: int) -> None:
        """Charges `size` bytes to a holder.

        Going over the limit evicts holders, possibly including this one. Those with the largest bytes held times
        seconds held go first, which spares both small and quick clients.
        """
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
