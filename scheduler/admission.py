"""Admission control. Instead of reserving `max_tokens`, it forecasts memory use from the lengths of recent outputs."""

import math
from bisect import bisect_right, insort
from collections import deque
from collections.abc import Iterable
from itertools import accumulate

from pagemill.kernels.layout import BLOCK_TOKENS
from pagemill.scheduler.kv_cache_manager import KVCacheManager
from pagemill.scheduler.prefix_cache import Prefix, blocks_for
from pagemill.scheduler.request_queue import RunningSet
from pagemill.scheduler.sequence import Sequence, Status

MAX_REJECTIONS = 4  # An admission pass ends after this many sequences have been rejected.
RETRY_STEPS = 8  # A failed pass is repeated after this many steps, or as soon as a sequence arrives or ends.
HISTORY = 128  # Output lengths are predicted from this many recent outputs.
INITIAL_OUTPUT_LENGTH = 256  # This prediction is used until an output has been observed.
PLAUSIBLE_MAX_TOKENS = 1024  # A larger `max_tokens` says little about how long the output will be.
HORIZON = 64  # The forecast covers this many periods. A period is 64 steps, in which a sequence fills one block.


class OutputLengths:
    """Predicts where an output ends from the outputs before it."""

    def __init__(self) -> None:
        self._recent: deque[int] = deque()
        self._sorted: list[int] = []
        self._capped = 1.0  # This is the recent share of outputs that reached `max_tokens`.

    def observe(self, sequence: Sequence) -> None:
        """Records the length of a sequence's output. An unfinished output is assumed to be half done."""
        length = len(sequence.tokens) - sequence.prompt_length
        if sequence.finished:
            self._capped += 0.25 * (float(sequence.status is Status.FINISHED_LENGTH) - self._capped)
        else:
            length *= 2
        self._recent.append(length)
        insort(self._sorted, length)
        if len(self._recent) > HISTORY:
            self._sorted.remove(self._recent.popleft())

    def expected_last_position(self, sequence: Sequence) -> int:
        if self._capped > 0.5 and sequence.max_tokens <= PLAUSIBLE_MAX_TOKENS:
            return sequence.last_position
        done = len(sequence.tokens) - sequence.prompt_length
        shorter = bisect_right(self._sorted, done)
        if shorter < len(self._sorted):
            # Take the upper quartile of the recent outputs that were longer than this one is so far.
            length = self._sorted[(shorter + 3 * len(self._sorted)) // 4]
        else:
            length = max(BLOCK_TOKENS if self._sorted else INITIAL_OUTPUT_LENGTH, 2 * done)
        return min(sequence.last_position, sequence.prompt_length + length - 1)


class Forecast:
    """Predicts, for each coming period, how many more blocks the running sequences will hold than they do now."""

    def __init__(self, running: Iterable[Sequence], lengths: OutputLengths) -> None:
        self._lengths = lengths
        # Both lists hold differences from one period to the next, so that a sequence is added in constant time.
        self._growing = [0] * (HORIZON + 1)
        self._freed = [0] * (HORIZON + 1)
        for sequence in running:
            self.add(sequence)

    def add(self, sequence: Sequence) -> None:
        """Includes a sequence whose blocks have been allocated."""
        held = len(sequence.block_table)
        growth, periods = self._future(sequence, held)
        self._growing[0] += 1
        self._growing[growth] -= 1
        self._freed[periods] += growth + held - sequence.cache.num_shared_blocks + len(sequence.state_blocks)

    def peak(self, sequence: Sequence) -> int:
        """Returns the peak of extra blocks in use while this waiting sequence runs, including its own growth."""
        growth, periods = self._future(sequence, blocks_for(len(sequence.tokens)))
        changes = (growing - freed for growing, freed in zip(accumulate(self._growing[:periods]), self._freed))
        return max(more + min(period + 1, growth) for period, more in enumerate(accumulate(changes)))

    def _future(self, sequence: Sequence, held: int) -> tuple[int, int]:
        """Returns the blocks that a sequence will still allocate and the periods that it will last, up to HORIZON."""
        last = self._lengths.expected_last_position(sequence)
        growth = blocks_for(last) - held
        periods = (last - len(sequence.tokens)) // BLOCK_TOKENS + 1
        return (0 if growth < 0 else min(growth, HORIZON)), (1 if periods < 1 else min(periods, HORIZON))


class Admission:
    """Tracks one admission pass over the front of the queue. A step makes at most one."""

    def __init__(self, running: RunningSet, kv_cache: KVCacheManager) -> None:
        self._running, self._kv_cache = running, kv_cache
        self.lengths = OutputLengths()
        self.retry_in = 0  # The next pass is made after this many steps.
        self.last_pass_rejected = False
        self.begin_pass()

    def begin_pass(self) -> None:
        self.forecast: Forecast | None = None
        self.rejections, self._rejected_priority = 0, math.inf

    def considers(self, sequence: Sequence) -> bool:
        """Returns whether a sequence may be tried.

        None is admitted ahead of one of higher priority that this pass has rejected.
        """
        in_turn = self.rejections < MAX_REJECTIONS and sequence.queue.priority <= self._rejected_priority
        return in_turn and bool(self._running.free_slots)

    def fits(self, sequence: Sequence, prefix: Prefix) -> bool:
        """Returns whether the pool has room for the sequence now and, by the forecast, for as long as it runs."""
        spare = self._kv_cache.spare_blocks(sequence, prefix)
        if not self._running:
            return spare >= 0
        spare -= self._kv_cache.forks.blocks_to_reserve(sequence, prefix.length)
        spare -= self._kv_cache.snapshots.reserved_for_queue(prefix)
        if spare < 0 or spare >= HORIZON * (len(self._running) + 1):
            return spare >= 0
        if self.forecast is None:
            self.forecast = Forecast(self._running, self.lengths)
        return self.forecast.peak(sequence) <= spare

    def reject(self, sequence: Sequence) -> None:
        self.rejections += 1
        self._rejected_priority = sequence.queue.priority

    def block_others(self) -> None:
        """Ends this pass, so that free blocks accumulate for a sequence that has waited too long."""
        self.rejections = MAX_REJECTIONS
