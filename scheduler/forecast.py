"""How long the running sequences will go on, and how many blocks they will want meanwhile."""

from bisect import bisect_right, insort
from collections import deque
from collections.abc import Iterable
from itertools import accumulate

from pagemill.kernels.layout import BLOCK_TOKENS
from pagemill.scheduler.blocks import blocks_for
from pagemill.scheduler.sequence import Sequence

HISTORY = 128  # replies
FIRST_GUESS = 256  # tokens in a reply, until there is something to go by
PLAUSIBLE_CAP = 1024  # a larger `max_tokens` says little about the reply's length
HORIZON = 64  # periods of 64 steps, in each of which a sequence takes one more block


class Lengths:
    """Predicts where a reply ends from the replies before it."""

    def __init__(self) -> None:
        self._recent: deque[int] = deque()
        self._sorted: list[int] = []
        self._capped = 1.0  # the recent share of replies that ran into `max_tokens`

    def observe(self, sequence: Sequence) -> None:
        """A reply that has not ended is taken to be half done."""
        length = (len(sequence.tokens) - sequence.prompt_length) * (1 if sequence.finish else 2)
        self._recent.append(length)
        insort(self._sorted, length)
        if len(self._recent) > HISTORY:
            self._sorted.remove(self._recent.popleft())
        if sequence.finish:
            self._capped += 0.25 * ((sequence.finish == "length") - self._capped)

    def expected_last(self, sequence: Sequence) -> int:
        if self._capped > 0.5 and sequence.max_tokens <= PLAUSIBLE_CAP:
            return sequence.last
        done = len(sequence.tokens) - sequence.prompt_length
        shorter = bisect_right(self._sorted, done)
        if shorter < len(self._sorted):
            length = self._sorted[(shorter + 3 * len(self._sorted)) // 4]  # the upper quartile of the longer ones
        else:
            length = max(BLOCK_TOKENS if self._sorted else FIRST_GUESS, 2 * done)
        return min(sequence.last, sequence.prompt_length + length - 1)


class Forecast:
    """For each coming period, how many more blocks the running sequences will hold than they do now."""

    def __init__(self, running: Iterable[Sequence], lengths: Lengths) -> None:
        self._lengths = lengths
        # Kept as differences from one period to the next, so that a sequence is added in constant time.
        self._growing = [0] * (HORIZON + 1)
        self._freed = [0] * (HORIZON + 1)
        for sequence in running:
            self.add(sequence)

    def add(self, sequence: Sequence) -> None:
        """Count a sequence that has taken its blocks."""
        held = len(sequence.blocks)
        growth, periods = self._future(sequence, held)
        self._growing[0] += 1
        self._growing[growth] -= 1
        self._freed[periods] += growth + held - sequence.inherited + len(sequence.state)

    def peak(self, sequence: Sequence) -> int:
        """The most blocks that growth will take at once while this waiting sequence runs, its own growth included."""
        growth, periods = self._future(sequence, blocks_for(len(sequence.tokens)))
        changes = (growing - freed for growing, freed in zip(accumulate(self._growing[:periods]), self._freed))
        return max(more + min(period + 1, growth) for period, more in enumerate(accumulate(changes)))

    def _future(self, sequence: Sequence, held: int) -> tuple[int, int]:
        """The blocks that a sequence has yet to take, and the periods that it will last, both within the horizon."""
        last = self._lengths.expected_last(sequence)
        growth = blocks_for(last) - held
        periods = (last - len(sequence.tokens)) // BLOCK_TOKENS + 1
        return (0 if growth < 0 else min(growth, HORIZON)), (1 if periods < 1 else min(periods, HORIZON))
