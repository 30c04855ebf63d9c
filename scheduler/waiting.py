"""The queue of sequences that have no seat."""

from bisect import bisect_left, insort
from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator

from pagemill.scheduler.sequence import Rank, Sequence

PATIENCE_SECONDS = 30.0
OVERDUE_EVERY = 8  # one admission in so many goes to a sequence that has waited longer than that, whatever its priority
PROMOTED, PREEMPTED = -1, 0  # turns before all others
SHELTER_TOKENS = 256  # that a sequence may generate undisturbed, after it has starved or lost its seat again and again


def _place(sequence: Sequence) -> tuple[int, int, int]:
    priority, turn, arrival = sequence.rank
    return -priority, -turn, -arrival


class Waiting:
    """Ordered by priority. Within one, promoted sequences come first, then preempted ones, then groups take turns."""

    def __init__(self) -> None:
        self.clock = 0.0  # seconds of steps
        self._queue: list[Sequence] = []  # the front is at the end, where removal is cheap
        self._since: OrderedDict[Sequence, float] = OrderedDict()
        self._arrivals = self._admissions = self._turn = 0
        self._group_turns: dict[int, int] = {}
        self._group_sizes: Counter[int] = Counter()

    def __len__(self) -> int:
        return len(self._queue)

    def __contains__(self, sequence: Sequence) -> bool:
        return sequence in self._since

    def __iter__(self) -> Iterator[Sequence]:
        return reversed(self._queue)

    @property
    def groups(self) -> Iterable[int]:
        return self._group_sizes

    def arrive(self, choices: list[Sequence]) -> None:
        """Give one prompt's choices their group's next turn, and put the first in the queue."""
        group = choices[0].group
        turn = self._group_turns[group] = max(self._turn, self._group_turns.get(group, 0)) + 1
        for sequence in choices:
            self._arrivals += 1
            sequence.rank = Rank(sequence.priority, turn, self._arrivals)
        self.push(choices[0])

    def push(self, sequence: Sequence) -> None:
        if sequence.preempted:
            priority = sequence.rank.priority if sequence.sheltered else sequence.priority
            sequence.rank = Rank(priority, PREEMPTED, sequence.rank.arrival)
        insort(self._queue, sequence, key=_place)
        for passed in self._queue[-2:-1]:
            if passed.rank.turn == PROMOTED and passed.sheltered:  # or rising priorities would pass it for ever
                self.promote(passed)
        self._since[sequence] = self.clock
        self._group_sizes[sequence.group] += 1

    def front(self, count: int) -> list[Sequence]:
        return self._queue[: -count - 1 : -1]

    def promote(self, sequence: Sequence) -> None:
        """Move it ahead of all that have not been promoted."""
        best = self._queue[-1].rank.priority
        self._unlink(sequence)
        sequence.rank = Rank(best, PROMOTED, sequence.rank.arrival)
        insort(self._queue, sequence, key=_place)

    def shelter(self, sequence: Sequence) -> None:
        """Let it generate some more before a higher priority may take its seat."""
        sequence.sheltered_until = len(sequence.tokens) + SHELTER_TOKENS

    def remove(self, sequence: Sequence) -> None:
        self._unlink(sequence)
        del self._since[sequence]
        self._group_sizes[sequence.group] -= 1
        if not self._group_sizes[sequence.group]:
            del self._group_sizes[sequence.group]
            self._group_turns.pop(sequence.group, None)

    def admit(self, sequence: Sequence) -> None:
        """Remove a sequence that has had its turn."""
        self._turn = max(self._turn, min(sequence.rank.turn, self._queue[-1].rank.turn))
        self.remove(sequence)
        self._admissions += 1
        if self._queue and self._admissions % OVERDUE_EVERY == 0:
            oldest, since = next(iter(self._since.items()))
            best = min(sequence.rank, self._queue[-1].rank).priority  # higher priorities may come one at a time
            if self.clock - since > PATIENCE_SECONDS and oldest.rank.priority > best:
                self.promote(oldest)
                self.shelter(oldest)
                self._since[oldest] = self.clock
                self._since.move_to_end(oldest)

    def _unlink(self, sequence: Sequence) -> None:
        del self._queue[bisect_left(self._queue, _place(sequence), key=_place)]
