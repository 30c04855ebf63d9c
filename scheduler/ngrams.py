"""Drafts tokens by finding a sequence's latest tokens earlier in the same sequence."""

from array import array
from collections import abc
from dataclasses import dataclass, field

NGRAM_LENGTHS = (2, 3, 5, 8, 16)  # An n-gram search tries suffixes of these lengths in turn.
LOOKBACK = 32768  # An n-gram search covers at most this many recent tokens.
TOKEN_BYTES = array("i").itemsize


class MatchRates:
    """The probability that an n-gram match continues for one more token, by the logarithm of its length so far.

    Every match is scored against the tokens that follow, whether or not it was drafted, so learning needs no probes.
    """

    LEARNING_RATE = 0.03

    def __init__(self) -> None:
        self._match_rates = [0.0, 0.0, 0.3, 0.55, 0.75, 0.9]

    def get(self, matched: int) -> float:
        return self._match_rates[min(matched.bit_length(), 5)]

    def observe(self, matched: int, continued: bool) -> None:
        self._match_rates[min(matched.bit_length(), 5)] += self.LEARNING_RATE * (float(continued) - self.get(matched))


@dataclass(slots=True)
class NgramLookup:
    """The last `matched` of a sequence's first `length` tokens also occur `period` tokens earlier."""

    length: int = 0
    matched: int = 0
    period: int = 0
    next_search: int = 0  # The next search happens when the sequence has this many tokens.
    sent: tuple[int, ...] = ()  # These are the n-gram drafts of the sequence's latest row.
    packed: bytearray = field(default_factory=bytearray)  # The tokens are kept as bytes, so that `rfind` can search.

    def update(self, tokens: abc.Sequence[int], rates: MatchRates, rows: int) -> None:
        """Extends the match over new tokens, or searches for another. Larger batches search less, to save host time."""
        length = len(tokens)
        while self.matched and self.length < length:
            continued = tokens[self.length] == tokens[self.length - self.period]
            rates.observe(self.matched, continued)
            self.matched = self.matched + 1 if continued else 0
            self.length += 1
        if not self.matched and length >= self.next_search:
            self.next_search = length + 1 + rows * (512 + min(length, LOOKBACK)) // LOOKBACK
            self._search(tokens)

    def propose(
        self, tokens: abc.Sequence[int], in_flight: int, count: int, rates: MatchRates, min_chance: float
    ) -> tuple[tuple[int, ...], float]:
        """Returns up to `count` drafts, while their joint probability is high enough, and how many should be accepted.

        They follow the tokens that the step in flight will add, of which there are at most `in_flight`.
        """
        skip = in_flight
        # If the match continues, then the step in flight ends at its first n-gram draft that differs from the match.
        for ahead, draft in enumerate(self.sent[: max(in_flight - 1, 0)]):
            if draft != self._predicted(tokens, ahead):
                skip = ahead + 1
                break
        chance, expected, drafts = 1.0, 0.0, []
        for ahead in range(skip + count):
            chance *= rates.get(self.matched + ahead)
            if chance < min_chance:
                break
            if ahead >= skip:
                drafts.append(self._predicted(tokens, ahead))
                expected += chance
        return tuple(drafts), expected

    def _predicted(self, tokens: abc.Sequence[int], ahead: int) -> int:
        return tokens[self.length - self.period + ahead % self.period]

    def _search(self, tokens: abc.Sequence[int]) -> None:
        """Finds the latest earlier occurrence of the longest suffix that has one."""
        packed = self.packed
        packed += array("i", tokens[len(packed) // TOKEN_BYTES :])
        self.length = len(tokens)
        low, high = max(0, len(packed) - LOOKBACK * TOKEN_BYTES), len(packed) - TOKEN_BYTES
        for length in NGRAM_LENGTHS:
            suffix = packed[-length * TOKEN_BYTES :]
            at = packed.rfind(suffix, low, high)
            while at > 0 and at % TOKEN_BYTES:
                at = packed.rfind(suffix, low, at + len(suffix) - 1)
            if at < 0:
                return
            high = at + len(suffix)
            self.matched, self.period = length, self.length - high // TOKEN_BYTES
