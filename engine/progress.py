"""The progress bar. It uses no library, because the engine must run with only torch, triton, safetensors and numpy."""

import sys
from datetime import timedelta
from time import monotonic
from typing import Self

WIDTH = 20
REDRAW_SECONDS = 0.2
LOG_SECONDS = 10.0


class Progress:
    """Redraws one line of standard error on a terminal, and erases it at the end of the `with` block.

    In a log it adds a line every ten seconds instead, so quick work logs nothing.
    """

    def __init__(self, total: float, unit: str, done: float = 0, shown: bool = True) -> None:
        self._total, self._unit, self._shown = total, unit, shown
        self._done = self._initial = done
        self._terminal = sys.stderr.isatty()
        self._started_at = self._drawn_at = monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._terminal and self._drawn_at > self._started_at:
            print("\x1b[K", end="", file=sys.stderr, flush=True)

    def update(self, count: float = 1) -> None:
        self._done += count
        now = monotonic()
        interval = REDRAW_SECONDS if self._terminal else LOG_SECONDS
        if not self._shown or now - self._drawn_at < interval or self._done == self._initial:
            return
        self._drawn_at = now
        done = min(self._done, self._total)
        rate = (self._done - self._initial) / (now - self._started_at)
        left = timedelta(seconds=round((self._total - done) / rate))
        fraction = done / self._total
        bar = "#" * round(fraction * WIDTH)
        line = f"[{bar:<{WIDTH}}] {fraction:4.0%} of {self._total:,.0f} {self._unit}, {rate:,.1f}/s, {left} left"
        print(line, end="\x1b[K\r" if self._terminal else "\n", file=sys.stderr, flush=True)
