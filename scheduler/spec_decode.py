"""Chooses each step's source of draft tokens, and how many of them each decode row verifies.

All the rows of a step share one drafter on the device, or none. A row that repeats its context takes n-grams instead.
"""

import math
from collections import defaultdict, deque
from typing import NamedTuple

from pagemill.scheduler.cost import CostModel, load_of
from pagemill.scheduler.ngrams import MatchRates, NgramLookup
from pagemill.scheduler.plan import NGRAM, DraftSource, Plan, Row, SchedulerConfig
from pagemill.scheduler.sequence import Sequence

MARGIN = 1.05  # Drafts are used only if they are expected to raise throughput by this factor.
# A probe is a step that drafts otherwise than seems best, to measure that choice again. Probes may cost this share of
# the decode time.
PROBE_SHARE = 0.007
RATE_WINDOW = 48  # An acceptance rate is a moving average over about this many verifications.


class Option(NamedTuple):
    """One choice of a drafter and a number of drafts for a step, with the expected result."""

    drafter: DraftSource | None
    drafts: int  # Each row has this many drafts.
    accepted: float  # Each row accepts this many of them.
    tokens: float  # The whole step yields this many tokens.
    seconds: float

    @property
    def speed(self) -> float:
        return self.tokens / self.seconds


class AcceptanceRates:
    """For each position, this is the rate at which a drafter's draft is accepted, given that the earlier ones were."""

    def __init__(self, positions: int) -> None:
        self.rates, self._checks = [0.8] * positions, [1] * positions

    def observe(self, drafts: int, accepted: int) -> None:
        for index in range(min(accepted + 1, drafts)):
            checks = self._checks[index] = min(self._checks[index] + 1, RATE_WINDOW)
            outcome = 1.0 if index < accepted else 0.0
            self.rates[index] += (outcome - self.rates[index]) / checks


class DraftPlanner:
    def __init__(self, config: SchedulerConfig, cost: CostModel) -> None:
        self._config, self._cost = config, cost
        self._ngrams = next((source for source in config.draft_sources if source.name == NGRAM), None)
        self._lookups: dict[Sequence, NgramLookup] = defaultdict(NgramLookup)
        self._match_rates = MatchRates()
        # The first of these drafters gets the next probe.
        self._drafters = deque(source for source in config.draft_sources if source.name != NGRAM)
        self._acceptance = {drafter: AcceptanceRates(drafter.max_drafts) for drafter in self._drafters}
        self._probe_seconds = 0.0

    def propose(self, plan: Plan, room: int) -> list[Row]:
        """Adds at most `room` draft tokens in total to the plan's decode rows, and returns the rows that grew."""
        rows = [row for row in plan.decode if row.samples]
        if not rows or room <= 0:
            return []
        plain = Option(None, 0, 0.0, len(plan.decode), self._cost.seconds(load_of(plan)))
        self._probe_seconds = min(self._probe_seconds + PROBE_SHARE * plain.seconds, 2 * plain.seconds)
        chosen = self._choose(plain, len(rows), room // len(rows)) if self._drafters else plain
        if chosen.drafts:
            for row in rows:
                row.count = min(1 + chosen.drafts, row.sequence.last_position - row.start)
        if self._ngrams:
            self._propose_ngrams(rows, self._ngrams.max_drafts, room - chosen.drafts * len(rows), plain, chosen)
        grown = [row for row in rows if row.count > 1]
        if not all(row.ngram_drafts for row in grown):
            plan.drafter = chosen.drafter
        return grown

    def observe(self, plan: Plan, row: Row, accepted: int) -> None:
        if plan.drafter and not row.ngram_drafts:
            self._acceptance[plan.drafter].observe(row.count - 1, accepted)

    def free(self, sequence: Sequence) -> None:
        self._lookups.pop(sequence, None)

    def _choose(self, plain: Option, rows: int, limit: int) -> Option:
        """Returns the option with the best expected throughput, or occasionally another, to measure it again."""
        options = {drafter: self._options(drafter, plain, rows, limit) for drafter in self._drafters}
        if not self._config.adaptive_drafts:
            return [plain, *options[self._drafters[0]]][-1]
        best = _fastest([option for each in options.values() for option in each]) or plain
        if best.speed < MARGIN * plain.speed:
            best = plain

        # The chosen drafter is probed with one more draft, and any other with its own best number.
        probed = self._drafters[0]
        probe = _fastest(options[probed][best.drafts : best.drafts + 1] if probed == best.drafter else options[probed])
        if probe:
            lost_seconds = max(probe.seconds - probe.tokens / best.speed, (MARGIN - 1) * plain.seconds)
            if not self._try_probe(lost_seconds, plain):
                return best
        self._drafters.rotate()
        return probe or best

    def _options(self, drafter: DraftSource, plain: Option, rows: int, limit: int) -> list[Option]:
        """Returns an option for each number of drafts from one up, as far as the limits allow."""
        config, cost = self._config, self._cost
        most_seconds = config.target_step_seconds if config.adaptive_drafts else None
        options, chance, accepted = [], 1.0, 0.0
        for count, rate in enumerate(self._acceptance[drafter].rates[:limit], 1):
            seconds = plain.seconds + cost.draft_seconds(drafter, rows, count, beside=plain.tokens)
            if seconds > (most_seconds or math.inf):
                break
            chance *= rate
            accepted += chance
            options.append(Option(drafter, count, accepted, plain.tokens + rows * accepted, seconds))
        return options

    def _propose_ngrams(self, rows: list[Row], most: int, room: int, plain: Option, chosen: Option) -> None:
        """Gives n-gram drafts to each row that should accept more of them than of the chosen drafter's."""
        config, draft_seconds = self._config, self._cost.draft_seconds(None, 1, 1, beside=plain.tokens)
        min_chance = 0.0
        if config.adaptive_drafts:
            # An accepted draft saves the time of one token, which must outweigh the cost of verifying it.
            min_chance = max(0.15, MARGIN * draft_seconds * max(plain.speed, chosen.speed))
            if min_chance > 0.8 and not self._drafters and self._try_probe(draft_seconds * len(rows), plain):
                min_chance = 0.8
            if config.target_step_seconds:
                room = min(room, int((config.target_step_seconds - chosen.seconds) / draft_seconds))
        if min_chance >= 1:
            return
        for row in rows:
            sequence = row.sequence
            tokens, lookup = sequence.tokens, self._lookups[sequence]
            if lookup.matched or len(tokens) >= lookup.next_search:
                lookup.update(tokens, self._match_rates, len(rows))
            if lookup.matched:
                count = min(most, room + row.count - 1, sequence.last_position - row.start - 1)
                in_flight = row.start + 1 - len(tokens)
                drafts, accepted = lookup.propose(tokens, in_flight, count, self._match_rates, min_chance)
                if drafts and accepted >= chosen.accepted:
                    room -= 1 + len(drafts) - row.count
                    row.count, row.ngram_drafts = 1 + len(drafts), drafts
            lookup.sent = row.ngram_drafts

    def _try_probe(self, seconds: float, plain: Option) -> bool:
        """Takes a probe's cost from the probes' time budget, and returns False if that is too small.

        The cost is capped at the budget's limit, so that even a choice whose time is overestimated gets probed.
        """
        seconds = min(seconds, 2 * plain.seconds)
        if self._probe_seconds < seconds:
            return False
        self._probe_seconds -= seconds
        return True


def _fastest(options: list[Option]) -> Option | None:
    return max(options, key=lambda option: option.speed, default=None)
