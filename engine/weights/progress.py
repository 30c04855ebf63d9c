"""A progress bar that needs no library."""

import math
import sys
from time import monotonic

WIDTH = 30


class Progress:
    """Redraws one line on a terminal. Elsewhere it adds a line every ten seconds, so a quick load logs nothing."""

    def __init__(self, total: int, shown: bool = True) -> None:
        self._total, self._done = max(total, 1), 0
        self._terminal = sys.stderr.isatty()
        self._interval = math.inf if not shown else 0.1 if self._terminal else 10.0
        self._last = monotonic()
        self._drawn = False

    def advance(self, count: int) -> None:
        self._done += count
        if monotonic() - self._last >= self._interval:
            shard = min(self._done / self._total, 1.0)
            bar = "#" * round(shard * WIDTH)
            line = f"Loading weights [{bar:<{WIDTH}}] {shard:4.0%} of {self._total / 1e9:.2f} GB"
            print(line, end="\r" if self._terminal else "\n", file=sys.stderr, flush=True)
            self._last, self._drawn = monotonic(), True

    def close(self) -> None:
        if self._terminal and self._drawn:
            print("\x1b[K", end="", file=sys.stderr, flush=True)
