"""The scheduling policy: the order in which prompts are prefilled, and who is preempted to make room for whom.

Prompts go by priority, and then short before long. A prompt waits while a running one computes a prefix that the two
share, so a burst of requests computes that prefix once.

When there is no room for everyone (a group is the sequences of one API request):

- A sequence preempts one of lower priority.
- A group with a large share of the slots yields to groups of its priority that have fewer than half as many.
- A group with every slot yields one to any other group.

Two mechanisms prevent starvation. A prompt that others keep overtaking counts its `skipped_steps`. A sequence that
higher priorities keep out, by waiting too long or by being displaced too often, becomes `protected` for a while.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

from pagemill.scheduler.admission import MAX_REJECTIONS, RETRY_STEPS, Admission
from pagemill.scheduler.kv_cache_manager import KVCacheManager
from pagemill.scheduler.offloading import OffloadingManager
from pagemill.scheduler.prefix_cache import Prefix
from pagemill.scheduler.request_queue import PROTECTED_TOKENS, RunningSet, WaitingQueue
from pagemill.scheduler.sequence import Sequence, Status

LOOKAHEAD = 32  # A step considers only this many sequences at the front of the queue.
SKIPS_BEFORE_FIRST = 3  # After being skipped in this many steps, the oldest prompt goes ahead of shorter ones.
# If that prompt still finds no room after this many steps, no other prompt is admitted until it does.
SKIPS_BEFORE_BLOCKING = 32
# A group is the sequences of one API request. Other groups may overtake it once it has more than the first fraction of
# the running sequences, and may preempt it above the second. A smaller group runs best with its choices together. The
# second fraction is under a half, so that two groups cannot keep out a third.
OVERTAKEN_ABOVE, PREEMPTED_ABOVE = 1 / 3, 0.45
# A sequence with at most this many tokens left is never preempted to make room for another request.
NEARLY_DONE_TOKENS = 16
# After this many preemptions for other requests, a sequence is protected, so that it does not recompute its tokens for
# ever.
MAX_DISPLACEMENTS = 3

# This pairs a waiting sequence with the running ones that may be preempted for it, cheapest first.
Candidate = tuple[Sequence, list[Sequence]]


@dataclass
class Policy:
    waiting: WaitingQueue
    running: RunningSet
    kv_cache: KVCacheManager
    admission: Admission
    offloading: OffloadingManager | None
    retry_in: int = 0  # When `make_room` finds no sequence to help, it does not try again for this many steps.

    def front_of_queue(self) -> list[Sequence]:
        """Returns the first waiting sequences, without those whose prefix is being computed or copied."""
        front, offloading = [], self.offloading
        for sequence in islice(self.waiting, LOOKAHEAD):
            if self._still_has_leader(sequence) or (offloading and offloading.is_copying(sequence)):
                continue
            if self._is_loaded(sequence):
                front.append(sequence)
                continue
            if not sequence.queue.num_uncached_tokens:
                prefix = self.kv_cache.find_prefix(sequence)
                if offloading and (hit := offloading.find(sequence, prefix)):
                    prefix = hit.prefix
                sequence.queue.num_uncached_tokens = len(sequence.tokens) - prefix.length
                if self.wait_for_leader(sequence, prefix):
                    continue
            front.append(sequence)
        return front

    def prefill_order(self, prefilling: list[Sequence], queued: list[Sequence]) -> list[Sequence]:
        oldest = prefilling[:1] + queued[:1]
        first = [s for s in oldest if s.queue.skipped_steps >= SKIPS_BEFORE_FIRST or s.status is Status.PREEMPTED]
        if self.offloading:
            # A loaded sequence already has its blocks, which are of no use to anybody until it runs.
            loaded = list(filter(self._is_loaded, queued))
            first = loaded + [s for s in first if s not in loaded]
        return first + sorted((s for s in prefilling + queued if s not in first), key=self._priority_and_length)

    def wait_for_leader(self, sequence: Sequence, prefix: Prefix) -> bool:
        """Returns True if a running prefill will soon cache a longer prefix than `prefix`.

        That running sequence is recorded as this one's leader, which it waits for.
        """
        for leader in self.running.prefilling:
            common = self.kv_cache.common_prefix_length(sequence, leader, prefix.length)
            position = self.kv_cache.snapshots.request(leader, common)
            if position > prefix.length:
                sequence.queue.leader = leader, position
                return True
        return False

    def make_room(self) -> Sequence | None:
        """Promotes the first waiting sequence that is due a slot. Returns a sequence to preempt for it, if any."""
        if self.retry_in:
            self.retry_in -= 1
            return None
        if self.offloading and self.offloading.frees_blocks_of_preempted:
            return None
        self.admission.begin_pass()
        for sequence, victims in islice(self._candidates(), MAX_REJECTIONS):
            if self._still_has_leader(sequence) or (self.offloading and self.offloading.is_copying(sequence)):
                continue
            prefix = self.kv_cache.find_prefix(sequence)
            loaded = self._is_loaded(sequence)
            if self.running.free_slots and (loaded or self.admission.fits(sequence, prefix)):
                self._promote(sequence, SKIPS_BEFORE_FIRST)
                return None
            spare = 0 if loaded else self.kv_cache.spare_blocks(sequence, prefix)
            if victims and spare + self._blocks_freed_by(victims) >= 0:
                # Other admissions are blocked, or the preempted sequences would be readmitted and take their blocks
                # back.
                self._promote(sequence, SKIPS_BEFORE_BLOCKING)
                victim = victims[0]
                victim.queue.times_displaced += 1
                if victim.queue.times_displaced % MAX_DISPLACEMENTS == 0:
                    victim.queue.protected_until = len(victim.tokens) + PROTECTED_TOKENS
                return victim
        self.retry_in = RETRY_STEPS
        return None

    def _is_loaded(self, sequence: Sequence) -> bool:
        return self.offloading is not None and self.offloading.is_loaded(sequence)

    def _priority_and_length(self, sequence: Sequence) -> tuple[int, int]:
        """Returns a prompt's sort key.

        Lengths are compared by powers of two, so prompts of similar length keep their order.
        """
        left = sequence.queue.num_uncached_tokens
        if sequence.slot >= 0:
            left = self.kv_cache.prefill_end(sequence) - sequence.num_computed_tokens
        return sequence.queue.priority, (left // 128).bit_length()

    def _still_has_leader(self, sequence: Sequence) -> bool:
        """Returns whether another sequence (its leader) is still computing this one's prefix.

        This is valid only between plans, because a leader's blocks are cached when its plan is finished.
        """
        if sequence.queue.leader:
            leader, position = sequence.queue.leader
            if leader not in self.running.prefilling or leader.num_computed_tokens >= position:
                sequence.queue.leader, sequence.queue.num_uncached_tokens = None, 0
        return sequence.queue.leader is not None

    def _promote(self, sequence: Sequence, skipped_steps: int) -> None:
        self.waiting.promote(sequence)
        sequence.queue.skipped_steps = max(sequence.queue.skipped_steps, skipped_steps)

    def _candidates(self) -> Iterator[Candidate]:
        running, first = self.running, next(iter(self.waiting))
        if max(running.by_priority) > first.queue.priority:
            victims = _cheapest_first(s for s in running if s.priority > first.queue.priority and not s.protected)
            if held := running.by_group[first.group]:
                # If one API request's sequences took every slot, they would have to give the last one up again.
                del victims[max(len(running) - held - 1, 0) :]
            yield first, victims
        yield from self._candidates_by_share(first)

    def _candidates_by_share(self, first: Sequence) -> Iterator[Candidate]:
        """Yields the waiting sequences that may overtake or preempt the API request that has the most slots."""
        running, slots = self.running, self.running.by_group
        if len(slots) == len(running) and first.group not in slots:
            return
        ((largest, held),) = slots.most_common(1)
        incoming = 0
        if running.free_slots and slots[first.group] + 1 >= held:
            # The first waiting sequence is about to give its API request the most slots. Overtaking it now saves a
            # preemption.
            largest, held, incoming = first.group, slots[first.group], 1
        if held + incoming <= OVERTAKEN_ABOVE * (len(running) + incoming):
            return
        half = (held + incoming) // 2
        if not any(slots[group] < half for group in self.waiting.by_group if group != largest):
            return
        members = [sequence for sequence in running if sequence.group == largest]
        for sequence in self.waiting:
            if sequence.group == largest or slots[sequence.group] >= half:
                continue
            if sequence.priority <= members[0].priority and sequence.queue.priority == first.queue.priority:
                kept = max(slots[sequence.group] + 1, int(PREEMPTED_ABOVE * len(running)))
            elif held == len(running):
                kept = max(1, int((1 - OVERTAKEN_ABOVE) * held))
            else:
                return
            yield sequence, _cheapest_first(members)[: max(held - kept, 0)]

    def _blocks_freed_by(self, victims: list[Sequence]) -> int:
        """Counts the victims' blocks that no other running sequence shares."""
        blocks = {block for victim in victims for block in victim.block_table + victim.state_blocks}
        for other in set(self.running).difference(victims):
            blocks.difference_update(other.block_table)
        return len(blocks)


def _cheapest_first(sequences: Iterable[Sequence]) -> list[Sequence]:
    eligible = (s for s in sequences if s.last_position - s.num_computed_tokens > NEARLY_DONE_TOKENS)
    return sorted(eligible, key=lambda s: (-s.priority, s.num_computed_tokens))
