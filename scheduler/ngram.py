"""Guess a text's next tokens from the place where its last few occurred before."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field

SUFFIXES = (2, 3, 5, 8, 16)  # lengths that a search tries, in turn
LOOKBACK = 32768  # tokens
WIDTH = array("i").itemsize


class Odds:
    """How often a match goes on for one more token, by the log of its length so far.

    Every guess is scored against the text that follows, drafted or not, so learning this costs no step anything.
    """

    RATE = 0.03

    def __init__(self) -> None:
        self._odds = [0.0, 0.0, 0.3, 0.55, 0.75, 0.9]

    def get(self, matched: int) -> float:
        return self._odds[min(matched.bit_length(), 5)]

    def observe(self, matched: int, right: bool) -> None:
        self._odds[min(matched.bit_length(), 5)] += self.RATE * (right - self.get(matched))


@dataclass(slots=True)
class Lookup:
    """The last `matched` of the first `seen` tokens equal those `period` places before them."""

    seen: int = 0
    matched: int = 0
    period: int = 0
    next_search: int = 0  # the text's length
    packed: bytearray = field(default_factory=bytearray)  # so that searches run at the speed of C

    def follow(self, tokens: Sequence[int], odds: Odds, rows: int) -> None:
        """Catch up with `tokens`. The more `rows` share the step's host time, the rarer the searches."""
        length = len(tokens)
        while self.matched and self.seen < length:
            right = tokens[self.seen] == tokens[self.seen - self.period]
            odds.observe(self.matched, right)
            self.matched = self.matched + 1 if right else 0
            self.seen += 1
        if not self.matched and length >= self.next_search:
            self.next_search = length + 1 + rows * (512 + min(length, LOOKBACK)) // LOOKBACK
            self._search(tokens)

    def guess(self, tokens: Sequence[int], skip: int, depth: int, odds: Odds, least: float) -> tuple[int, ...]:
        """Up to `depth` tokens that follow the next `skip`, while the chance of all being right is at least `least`."""
        chance, ngram_drafts = 1.0, []
        for ahead in range(skip + depth):
            chance *= odds.get(self.matched + ahead)
            if chance < least:
                break
            ngram_drafts.append(tokens[self.seen - self.period + ahead % self.period])
        return tuple(ngram_drafts[skip:])

    def _search(self, tokens: Sequence[int]) -> None:
        """Find the latest occurrence of the longest suffix."""
        packed = self.packed
        packed += array("i", tokens[len(packed) // WIDTH :])
        self.seen = len(tokens)
        low, high = max(0, len(packed) - LOOKBACK * WIDTH), len(packed) - WIDTH
        for length in SUFFIXES:
            suffix = packed[-length * WIDTH :]
            at = packed.rfind(suffix, low, high)
            while at > 0 and at % WIDTH:
                at = packed.rfind(suffix, low, at + len(suffix) - 1)
            if at < 0:
                return
            high = at + len(suffix)
            self.matched, self.period = length, self.seen - high // WIDTH
