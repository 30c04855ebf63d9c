"""The queue of waiting sequences, and the set of running ones."""

from bisect import bisect_left, insort
from collections import Counter, OrderedDict
from collections.abc import Iterator
from itertools import chain

from pagemill.scheduler.sequence import Sequence, Status

# One admission in every OVERDUE_EVERY goes to a sequence that has waited over MAX_WAIT_SECONDS, whatever its priority.
MAX_WAIT_SECONDS = 30.0
OVERDUE_EVERY = 8
PROTECTED_TOKENS = 256  # A starved sequence may generate this many tokens before a higher priority can preempt it.
# A group's round-robin turns are numbered from 1, so these two values sort ahead of them all.
PROMOTED_TURN, PREEMPTED_TURN = -1, 0


def _sort_key(sequence: Sequence) -> tuple[int, int, int]:
    return -sequence.queue.priority, -sequence.queue.turn, -sequence.queue.arrival


def _decrement(counts: Counter[int], key: int) -> None:
    counts[key] -= 1
    if not counts[key]:
        del counts[key]


class WaitingQueue:
    """Sorts by priority.

    Within one, promoted sequences come first, then preempted ones, then API requests in round robin.
    """

    def __init__(self) -> None:
        self.clock = 0.0  # This is the total duration of all committed steps, in seconds.
        self.by_group: Counter[int] = Counter()
        self._queue: list[Sequence] = []  # The front of the queue is the end of this list, where removal is cheap.
        self._since: OrderedDict[Sequence, float] = OrderedDict()
        self._arrivals = self._admissions = self._turn = 0
        self._group_turns: dict[int, int] = {}

    def __len__(self) -> int:
        return len(self._queue)

    def __contains__(self, sequence: Sequence) -> bool:
        return sequence in self._since

    def __iter__(self) -> Iterator[Sequence]:
        return reversed(self._queue)

    def add(self, choices: list[Sequence]) -> None:
        """Queues a prompt's choices at their API request's next round-robin turn.

        Only the first is queued, and the others fork from it.
        """
        group = choices[0].group
        turn = self._group_turns[group] = max(self._turn, self._group_turns.get(group, 0)) + 1
        for sequence in choices:
            self._arrivals += 1
            sequence.queue.priority, sequence.queue.turn = sequence.priority, turn
            sequence.queue.arrival = self._arrivals
        self.push(choices[0])

    def push(self, sequence: Sequence) -> None:
        if sequence.was_preempted:
            sequence.queue.turn = PREEMPTED_TURN
            if not sequence.protected:
                sequence.queue.priority = sequence.priority
        insort(self._queue, sequence, key=_sort_key)
        if len(self._queue) > 1:
            # A starved sequence stays at the front, or arrivals of ever higher priority would overtake it for ever.
            second = self._queue[-2]
            if second.queue.turn == PROMOTED_TURN and second.protected:
                self.promote(second)
        self._since[sequence] = self.clock
        self.by_group[sequence.group] += 1

    def promote(self, sequence: Sequence) -> None:
        """Moves a sequence ahead of all those that have not been promoted."""
        best = self._queue[-1].queue.priority
        self._unlink(sequence)
        sequence.queue.priority, sequence.queue.turn = best, PROMOTED_TURN
        insort(self._queue, sequence, key=_sort_key)

    def remove(self, sequence: Sequence) -> None:
        self._unlink(sequence)
        del self._since[sequence]
        _decrement(self.by_group, sequence.group)
        if sequence.group not in self.by_group:
            self._group_turns.pop(sequence.group, None)

    def admit(self, sequence: Sequence) -> None:
        """Removes a sequence that starts to run, and periodically promotes the one that has waited longest."""
        self._turn = max(self._turn, min(sequence.queue.turn, self._queue[-1].queue.turn))
        self.remove(sequence)
        self._admissions += 1
        if self._queue and self._admissions % OVERDUE_EVERY == 0:
            oldest, since = next(iter(self._since.items()))
            # The priority of the sequence that is being admitted counts too, or a stream of higher-priority requests
            # that arrive one at a time would starve the oldest one.
            best = min(sequence.queue.priority, self._queue[-1].queue.priority)
            if self.clock - since > MAX_WAIT_SECONDS and oldest.queue.priority > best:
                self.promote(oldest)
                oldest.queue.protected_until = len(oldest.tokens) + PROTECTED_TOKENS
                self._since[oldest] = self.clock
                self._since.move_to_end(oldest)

    def _unlink(self, sequence: Sequence) -> None:
        del self._queue[bisect_left(self._queue, _sort_key(sequence), key=_sort_key)]


class RunningSet:
    """The sequences that have a slot. The two dicts serve as ordered sets, oldest first."""

    def __init__(self, slots: int) -> None:
        self.free_slots = list(range(slots - 1, -1, -1))
        self.prefilling: dict[Sequence, None] = {}
        self.decoding: dict[Sequence, None] = {}
        self.by_group: Counter[int] = Counter()
        self.by_priority: Counter[int] = Counter()

    def __len__(self) -> int:
        return len(self.prefilling) + len(self.decoding)

    def __iter__(self) -> Iterator[Sequence]:
        return chain(self.decoding, self.prefilling)

    def add(self, sequence: Sequence) -> None:
        sequence.slot, sequence.status = self.free_slots.pop(), Status.PREFILLING
        self.prefilling[sequence] = None
        self.by_group[sequence.group] += 1
        self.by_priority[sequence.priority] += 1

    def start_decoding(self, sequence: Sequence) -> None:
        sequence.status = Status.DECODING
        self.decoding[sequence] = self.prefilling.pop(sequence)

    def remove(self, sequence: Sequence) -> None:
        self.prefilling.pop(sequence, None)
        self.decoding.pop(sequence, None)
        _decrement(self.by_group, sequence.group)
        _decrement(self.by_priority, sequence.priority)
        self.free_slots.append(sequence.slot)
        sequence.slot = -1
