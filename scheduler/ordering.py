"""The order in which prompts are offered a step: by priority, then short before long, unless the oldest is due.

A prompt steps aside while a running one computes a prefix that the two share, so a burst computes that prefix once.
"""

from pagemill.scheduler.prefix_cache import Prefix
from pagemill.scheduler.seating import Seating
from pagemill.scheduler.sequence import Sequence
from pagemill.scheduler.snapshots import Snapshots
from pagemill.scheduler.waiting import Waiting

WINDOW = 32  # waiting sequences that a step looks at
DUE = 3  # steps in which shorter prompts may pass the oldest, before it goes first
STARVED = 32  # the same, while the oldest finds no room; after that nobody else is admitted


class Ordering:
    def __init__(self, waiting: Waiting, seating: Seating, snapshots: Snapshots) -> None:
        self._waiting = waiting
        self._seating = seating
        self._snapshots = snapshots

    def front(self) -> list[Sequence]:
        """The front of the queue, less those that have stepped aside."""
        front = []
        for sequence in self._waiting.front(WINDOW):
            if self.still_follows(sequence):
                continue
            if not sequence.uncached:
                prefix = self._seating.find(sequence)
                sequence.uncached = len(sequence.tokens) - prefix.length
                if self.follow(sequence, prefix):
                    continue
            front.append(sequence)
        return front

    def order(self, running: list[Sequence], queued: list[Sequence]) -> list[Sequence]:
        due = [s for s in running[:1] + queued[:1] if s.passed >= DUE or (s.preempted and s.slot < 0)]
        return due + sorted((s for s in running + queued if s not in due), key=_urgency)

    def follow(self, sequence: Sequence, prefix: Prefix) -> bool:
        """Step aside (True) if a running prefill will soon offer more than `prefix`."""
        for leader in self._seating.prefilling:
            position = self._snapshots.request(leader, self._seating.branch(sequence, leader, prefix.length))
            if position > prefix.length:
                sequence.follows = leader, position
                return True
        return False

    def lead(self, leader: Sequence, queued: list[Sequence]) -> None:
        """Before a sequence's first row, which must already end where any of those behind it branch off."""
        if leader.state:
            for other in queued:
                if other.slot < 0 and (branch := self._seating.branch(other, leader, leader.computed)):
                    self._snapshots.request(leader, branch)

    def still_follows(self, sequence: Sequence) -> bool:
        """Between plans: whether the prefix that it stepped aside for is still being computed."""
        if sequence.follows:
            leader, position = sequence.follows
            if leader not in self._seating.prefilling or leader.computed >= position:
                sequence.follows, sequence.uncached = None, 0
        return sequence.follows is not None

    def record(self, oldest: Sequence, served: bool) -> None:
        oldest.passed = 0 if served else oldest.passed + 1

    def promote(self, sequence: Sequence, passed: int) -> None:
        """Move it to the front of the queue, as if it had been passed so often."""
        self._waiting.promote(sequence)
        sequence.passed = max(sequence.passed, passed)

    def forget(self, sequence: Sequence) -> None:
        sequence.follows, sequence.uncached, sequence.passed = None, 0, 0


def _urgency(sequence: Sequence) -> tuple[int, int]:
    """Prompts within a factor of two of each other keep their order."""
    left = sequence.prompt_end - sequence.computed if sequence.slot >= 0 else sequence.uncached
    return sequence.rank.priority, (left // 128).bit_length()
