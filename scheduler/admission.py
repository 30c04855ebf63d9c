"""Whether a waiting sequence may start now: not if it is likely to run out of blocks, or would starve another."""

import math

from pagemill.scheduler.forecast import HORIZON, Forecast, Lengths
from pagemill.scheduler.forks import Forks
from pagemill.scheduler.plan import Plan, SchedulerConfig
from pagemill.scheduler.prefix_cache import Prefix
from pagemill.scheduler.seating import Seating
from pagemill.scheduler.sequence import Sequence
from pagemill.scheduler.snapshots import Snapshots
from pagemill.scheduler.waiting import Waiting

REFUSALS = 4  # that end a step's admissions
RETRY_STEPS = 8  # after a refusal, unless a sequence comes or goes first


class Admission:
    def __init__(
        self, config: SchedulerConfig, waiting: Waiting, forks: Forks, seating: Seating, snapshots: Snapshots
    ) -> None:
        self._config = config
        self._waiting = waiting
        self._forks = forks
        self._seating = seating
        self._snapshots = snapshots
        self.lengths = Lengths()
        self.queried_tokens = self.hit_tokens = 0
        self.pause = 0  # steps until admission is tried again
        self.refused = False  # somebody, when it was last tried
        self.begin()

    def is_open(self, plan: Plan) -> bool:
        """Counts a step of the pause. With nothing to decode there is no reason to wait."""
        self.pause = max(0, self.pause - 1) if plan else 0
        return bool(self._seating.free_slots) and not self.pause

    def begin(self) -> None:
        self._forecast: Forecast | None = None
        self._refusals, self._refused_priority = 0, math.inf

    def considers(self, sequence: Sequence) -> bool:
        """Nobody starts ahead of a higher priority that this step has refused."""
        in_turn = self._refusals < REFUSALS and sequence.rank.priority <= self._refused_priority
        return in_turn and bool(self._seating.free_slots)

    def fits(self, sequence: Sequence, prefix: Prefix) -> bool:
        """Whether the pool holds it now, and by the forecast for as long as it runs."""
        seating, spare = self._seating, self._seating.spare(sequence, prefix)
        if not seating:
            return spare >= 0
        spare -= self._forks.size(sequence, prefix.length) + self._snapshots.reserved_for_queue(prefix)
        if spare < 0 or spare >= HORIZON * (len(seating) + 1):
            return spare >= 0
        if self._forecast is None:
            self._forecast = Forecast(seating.running(), self.lengths)
        return self._forecast.peak(sequence) <= spare

    def admit(self, sequence: Sequence, prefix: Prefix, plan: Plan) -> None:
        if not sequence.preempted:
            sequence.cached_tokens = prefix.length
            if self._config.prefix_caching and not self._forks.prefix(sequence):
                self.queried_tokens += sequence.prompt_length
                self.hit_tokens += prefix.length
        self._waiting.admit(sequence)
        self._seating.slot(sequence, prefix, plan)
        if self._forecast:
            self._forecast.add(sequence)

    def refuse(self, sequence: Sequence) -> None:
        self._refusals += 1
        self._refused_priority = sequence.rank.priority

    def close(self) -> None:
        """Admit nobody else in this step, so that room gathers for one that has waited too long."""
        self._refusals = REFUSALS

    def end(self, plan: Plan, tried: bool) -> None:
        if tried:
            self.refused = self._refusals > 0
        if self._refusals and not plan.admitted:
            self.pause = RETRY_STEPS
