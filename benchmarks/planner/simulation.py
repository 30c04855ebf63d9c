"""Runs the real scheduler on a simulated clock, which each step advances by its predicted time."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from statistics import median

from pagemill.benchmarks.load import arrivals
from pagemill.scheduler.cost import Load, load_of
from pagemill.scheduler.plan import SchedulerConfig
from pagemill.scheduler.scheduler import Scheduler
from pagemill.scheduler.sequence import Sequence

# The knee is the rate at which the median request takes this many times as long as on an idle server.
KNEE_SLOWDOWN = 3


@dataclass(frozen=True)
class Outcome:
    """The times are medians, in seconds."""

    requests_per_second: float
    ttft: float
    e2e: float
    largest_batch: int


@dataclass(frozen=True)
class Simulation:
    limits: SchedulerConfig
    step_seconds: Callable[[Load], float]
    prompt_tokens: int
    output_tokens: int

    def run(self, requests: int, rate: float | None = None) -> Outcome:
        """Simulates distinct prompts without speculation. They arrive at a Poisson `rate`, or else all at once."""
        scheduler = Scheduler(replace(self.limits, prefix_caching=False, draft_sources=()))
        due = arrivals(requests, rate, seed=0)
        unsent, clock, batch = deque(range(requests)), 0.0, 0
        ttfts, totals = [], []
        while unsent or scheduler.busy:
            if not scheduler.busy:
                clock = max(clock, due[unsent[0]])
            while unsent and due[unsent[0]] <= clock:
                scheduler.add([Sequence(unsent.popleft(), [0] * self.prompt_tokens, self.output_tokens)])
            plan = scheduler.schedule()
            rows, seconds = plan.decode + plan.prefill, self.step_seconds(load_of(plan))
            clock, batch = clock + seconds, max(batch, len(rows))
            for sequence, _ in scheduler.commit(plan, [[0] * row.samples for row in rows], seconds):
                if len(sequence.tokens) == self.prompt_tokens + 1:
                    ttfts.append(clock - due[sequence.id])
                if sequence.finished:
                    totals.append(clock - due[sequence.id])
        return Outcome(requests / clock, median(ttfts), median(totals), batch)

    def knee(self, requests: int, alone: Outcome, offline: Outcome) -> tuple[float, Outcome]:
        """Bisects for the highest arrival rate that stays within `KNEE_SLOWDOWN`, and returns it with its outcome."""
        low, high, outcome = 0.0, offline.requests_per_second, alone
        for _ in range(6):
            rate = (low + high) / 2
            tried = self.run(requests, rate)
            if tried.e2e <= KNEE_SLOWDOWN * alone.e2e:
                low, outcome = rate, tried
            else:
                high = rate
        return low, outcome
