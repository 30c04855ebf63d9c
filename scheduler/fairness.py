"""When there is no room for everyone: who jumps the queue, and who gives up a seat for that.

- A sequence takes the seat of one of lower priority.
- A call with a large share of the seats gives way to calls of its priority that have less than half as many.
- A call with every seat gives one to any other call.

A call is an API request, whose sequences share a `group`. Calls of one sequence and one priority never preempt each
other.
"""

from collections.abc import Iterable, Iterator
from itertools import islice

from pagemill.scheduler.admission import REFUSALS, RETRY_STEPS, Admission
from pagemill.scheduler.ordering import DUE, STARVED, Ordering
from pagemill.scheduler.seating import Seating
from pagemill.scheduler.sequence import Sequence
from pagemill.scheduler.waiting import Waiting

# Shares of the seats in use. Below the first, a call runs best with its choices together. The second is under a half,
# so that two calls cannot keep out a third.
PASSED_ABOVE, PREEMPTED_ABOVE = 1 / 3, 0.45
NEARLY_DONE = 16  # tokens; a sequence with no more than that to compute is left to end
LOSSES = 3  # of its seat, after which a sequence is sheltered, so that it does not compute the same tokens for ever

Claim = tuple[Sequence, list[Sequence]]  # one that waits, and those that may be preempted for it, cheapest first


class Fairness:
    def __init__(self, waiting: Waiting, seating: Seating, ordering: Ordering, admission: Admission) -> None:
        self._waiting = waiting
        self._seating = seating
        self._ordering = ordering
        self._admission = admission
        self.pause = 0  # steps until claims are looked at again, after none could be met

    def settle(self) -> Sequence | None:
        """Put the first claim that can be met at the front of the queue. Gives a sequence to preempt for it, if any."""
        seating, admission = self._seating, self._admission
        if self.pause:
            self.pause -= 1
            return None
        admission.begin()
        for claimant, victims in islice(self._claims(), REFUSALS):
            if self._ordering.still_follows(claimant):
                continue
            prefix = seating.find(claimant)
            if seating.free_slots and admission.fits(claimant, prefix):
                self._ordering.promote(claimant, DUE)
                return None
            if victims and seating.spare(claimant, prefix) + self._freed(victims) >= 0:
                self._ordering.promote(claimant, STARVED)  # or the preempted would take their own blocks back
                victim = victims[0]
                victim.losses += 1
                if victim.losses % LOSSES == 0:
                    self._waiting.shelter(victim)
                return victim
        self.pause = RETRY_STEPS
        return None

    def _claims(self) -> Iterator[Claim]:
        (first,) = self._waiting.front(1)
        yield from self._by_priority(first)
        yield from self._by_share(first)

    def _by_priority(self, first: Sequence) -> Iterator[Claim]:
        seating, priority = self._seating, first.rank.priority
        if max(seating.by_priority) > priority:
            victims = _cheapest(s for s in seating.running() if s.priority > priority and not s.sheltered)
            if held := seating.by_group[first.group]:
                del victims[max(len(seating) - held - 1, 0) :]  # it would have to give the last seat back
            yield first, victims

    def _by_share(self, first: Sequence) -> Iterator[Claim]:
        seating, slots = self._seating, self._seating.by_group
        if len(slots) == len(seating) and first.group not in slots:
            return
        ((call, held),) = slots.most_common(1)
        coming = bool(seating.free_slots) and slots[first.group] + 1 >= held  # passing it spares a preemption later
        if coming:
            call, held = first.group, slots[first.group]
        half = (held + coming) // 2
        if held + coming <= PASSED_ABOVE * (len(seating) + coming):
            return
        if not any(slots[other] < half for other in self._waiting.groups if other != call):
            return
        own = [sequence for sequence in seating.running() if sequence.group == call]
        for claimant in self._waiting:
            if claimant.group == call or slots[claimant.group] >= half:
                continue
            if claimant.priority <= own[0].priority and claimant.rank.priority == first.rank.priority:
                kept = max(slots[claimant.group] + 1, int(PREEMPTED_ABOVE * len(seating)))
            elif held == len(seating):
                kept = max(1, int((1 - PASSED_ABOVE) * held))
            else:
                return
            yield claimant, _cheapest(own)[: max(held - kept, 0)]

    def _freed(self, victims: list[Sequence]) -> int:
        """The blocks that no other running sequence holds."""
        blocks = {block for victim in victims for block in victim.blocks + victim.state}
        for other in set(self._seating.running()).difference(victims):
            blocks.difference_update(other.blocks)
        return len(blocks)


def _cheapest(sequences: Iterable[Sequence]) -> list[Sequence]:
    going_on = (sequence for sequence in sequences if sequence.last - sequence.computed > NEARLY_DONE)
    return sorted(going_on, key=lambda sequence: (-sequence.priority, sequence.computed))
