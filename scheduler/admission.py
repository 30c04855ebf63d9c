"""Whether a waiting sequence should start now: not if it is likely to run out of blocks or to repeat work."""

from pagemill.kernels.layout import BLOCK_TOKENS
from pagemill.scheduler.forecast import HORIZON, Forecast, Lengths
from pagemill.scheduler.forks import Forks
from pagemill.scheduler.plan import Plan, SchedulerConfig
from pagemill.scheduler.prefix_cache import Prefix, PrefixCache
from pagemill.scheduler.seating import Seating
from pagemill.scheduler.sequence import Sequence
from pagemill.scheduler.waiting import Waiting


class Admission:
    def __init__(
        self, config: SchedulerConfig, cache: PrefixCache, waiting: Waiting, forks: Forks, seating: Seating
    ) -> None:
        self._config = config
        self._cache = cache
        self._waiting = waiting
        self._forks = forks
        self._seating = seating
        self.lengths = Lengths()
        self.queried_tokens = self.hit_tokens = 0
        self._forecast: Forecast | None = None  # for the plan that is being made

    def begin_plan(self) -> None:
        self._forecast = None

    def still_awaits(self, sequence: Sequence) -> bool:
        """Between plans: whether the prefix that it stood back for is still being computed."""
        if sequence.awaits:
            leader, position = sequence.awaits
            if leader not in self._seating.prompting or leader.computed >= position:
                sequence.awaits, sequence.work = None, 0
        return sequence.awaits is not None

    def stands_back(self, sequence: Sequence, prefix: Prefix) -> bool:
        """Whether a running prompt will soon give it a longer prefix. That prompt is asked to save a state there."""
        for leader in self._seating.prompting:
            position = self._common_length(sequence, leader, prefix.length)
            if self._config.state_blocks:
                if position > leader.computed:
                    leader.saves[position] = 1
                position = max((save for save in leader.saves if save <= position), default=0)
            if position > prefix.length:
                sequence.awaits = leader, position
                return True
        return False

    def spare(self, sequence: Sequence, prefix: Prefix) -> int:
        """The blocks that would be left with this sequence seated."""
        return self._cache.available - self._seating.demand(sequence, prefix)

    def fits(self, sequence: Sequence, prefix: Prefix) -> bool:
        seating, spare = self._seating, self.spare(sequence, prefix)
        if not seating:
            return spare >= 0
        spare -= self._forks.size(sequence, prefix.length)
        if prefix.tip.state and prefix.tip.state.uses and len(self._waiting) > 1:
            spare -= seating.source_cost(prefix)  # a queue gains more from a state that it shares than from a seat
        if spare < 0 or spare >= HORIZON * (len(seating) + 1):
            return spare >= 0
        if self._forecast is None:
            self._forecast = Forecast(seating.running(), self.lengths)
        return self._forecast.peak(sequence) <= spare

    def admit(self, sequence: Sequence, prefix: Prefix, plan: Plan, behind: list[Sequence]) -> None:
        """Seat it. Its first chunk must already end where it parts from any of those that wait `behind` it."""
        if not sequence.preempted:
            sequence.cached_tokens = prefix.length
            if self._config.prefix_caching and not self._forks.prefix(sequence):
                self.queried_tokens += sequence.prompt_length
                self.hit_tokens += prefix.length
        self._waiting.admit(sequence)
        self._seating.seat(sequence, prefix, plan)
        if self._forecast:
            self._forecast.add(sequence)
        if self._config.state_blocks:
            for other in behind:
                if other.seat < 0 and (position := self._common_length(other, sequence, prefix.length)):
                    sequence.saves[position] = 1

    def _common_length(self, follower: Sequence, leader: Sequence, beyond: int) -> int:
        """The whole blocks that `follower` could take from `leader`, in tokens; 0 unless that is more than `beyond`."""
        first, theirs = beyond // BLOCK_TOKENS, leader.keys
        if follower.keys[first : first + 1] != theirs[first : first + 1] or self._forks.prefix(follower):
            return 0
        ours = self._seating.reusable_keys(follower)
        count = min(len(ours), len(theirs), leader.prompt_end // BLOCK_TOKENS)
        count = next((index for index in range(count) if ours[index] != theirs[index]), count)
        return count * BLOCK_TOKENS if count > first else 0
