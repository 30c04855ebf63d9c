"""Chooses how many draft tokens each decode row verifies, and proposes n-gram drafts."""

import math
from array import array
from collections import abc, defaultdict
from dataclasses import dataclass, field

from pagemill.scheduler.cost import CostModel, load_of
from pagemill.scheduler.plan import NGRAM, Plan, Row, SchedulerConfig
from pagemill.scheduler.sequence import Sequence

MARGIN = 1.05  # Drafts are used only if they are expected to raise throughput by this factor.
# This share of decode time goes to probes: drafts that are not expected to pay off, but show when the acceptance rate
# improves.
PROBE_SHARE = 0.007
RATE_WINDOW = 48  # An acceptance rate is a moving average over about this many verifications.
NGRAM_LENGTHS = (2, 3, 5, 8, 16)  # An n-gram search tries suffixes of these lengths in turn.
LOOKBACK = 32768  # An n-gram search covers at most this many recent tokens.
TOKEN_BYTES = array("i").itemsize


class DraftPlanner:
    def __init__(self, config: SchedulerConfig, cost: CostModel) -> None:
        self._config, self._cost = config, cost
        self._lookups: dict[Sequence, NgramLookup] = defaultdict(NgramLookup)
        self._match_rates = MatchRates()
        # For each draft position, this is the acceptance rate given that all earlier drafts were accepted.
        self._rates = [0.8] * config.max_drafts
        self._checks = [1] * config.max_drafts
        self._probe_seconds = 0.0

    def propose(self, plan: Plan, room: int) -> list[Row]:
        """Adds at most `room` draft tokens in total to the plan's decode rows, and returns the rows that grew."""
        config = self._config
        rows = [row for row in plan.decode if row.samples]
        if not rows or room <= 0:
            return []
        base_seconds = self._cost.seconds(load_of(plan))
        self._probe_seconds = min(self._probe_seconds + PROBE_SHARE * base_seconds, 2 * base_seconds)
        if config.draft_sources[0].name == NGRAM:
            return self._propose_ngrams(rows, room, base_seconds, len(plan.decode))
        count = min(config.max_drafts, room // len(rows))
        if config.adaptive_drafts:
            count = self._best_count(count, len(rows), base_seconds, len(plan.decode))
        if not count:
            return []
        plan.drafter = config.draft_sources[0]
        for row in rows:
            row.count = min(1 + count, row.sequence.last_position - row.start)
        return rows

    def observe(self, row: Row, accepted: int) -> None:
        if row.ngram_drafts:
            return
        for index in range(min(accepted + 1, row.count - 1)):
            checks = self._checks[index] = min(self._checks[index] + 1, RATE_WINDOW)
            outcome = 1.0 if index < accepted else 0.0
            self._rates[index] += (outcome - self._rates[index]) / checks

    def free(self, sequence: Sequence) -> None:
        self._lookups.pop(sequence, None)

    def _best_count(self, limit: int, rows: int, base_seconds: float, batch_size: int) -> int:
        """Returns the number of drafts per row with the best expected throughput, or occasionally one more."""
        pass_seconds = self._cost.coefficients.head_passes + rows * self._cost.coefficients.drafts
        best, best_speed, chance, tokens = 0, MARGIN * batch_size / base_seconds, 1.0, float(batch_size)
        for count in range(1, limit + 1):
            seconds = base_seconds + count * pass_seconds + self._cost.expert_seconds(count * rows, batch_size)
            if seconds > (self._config.target_step_seconds or math.inf):
                return best
            chance *= self._rates[count - 1]
            tokens += rows * chance
            if tokens / seconds > best_speed:
                best, best_speed = count, tokens / seconds
        if best < limit and self._try_probe(pass_seconds + self._cost.expert_seconds(rows, batch_size), base_seconds):
            return best + 1
        return best

    def _propose_ngrams(self, rows: list[Row], room: int, base_seconds: float, batch_size: int) -> list[Row]:
        config, draft_seconds = self._config, self._cost.coefficients.drafts + self._cost.expert_seconds(1, batch_size)
        min_chance = 0.0
        if config.adaptive_drafts:
            # An accepted draft saves one row's share of a step, which must outweigh the cost of verifying it.
            min_chance = max(0.15, MARGIN * draft_seconds * batch_size / base_seconds)
            if min_chance > 0.8 and self._try_probe(draft_seconds * len(rows), base_seconds):
                min_chance = 0.8
            if config.target_step_seconds:
                room = min(room, int((config.target_step_seconds - base_seconds) / draft_seconds))
        grown = []
        for row in rows:
            if room <= 0 or min_chance >= 1:
                break
            sequence = row.sequence
            tokens, lookup = sequence.tokens, self._lookups[sequence]
            if lookup.matched or len(tokens) >= lookup.next_search:
                lookup.update(tokens, self._match_rates, batch_size)
            if lookup.matched:
                count = min(config.max_drafts, room, sequence.last_position - row.start - 1)
                in_flight = row.start + 1 - len(tokens)
                row.ngram_drafts = lookup.propose(tokens, in_flight, count, self._match_rates, min_chance)
                if row.ngram_drafts:
                    row.count += len(row.ngram_drafts)
                    room -= len(row.ngram_drafts)
                    grown.append(row)
        return grown

    def _try_probe(self, seconds: float, base_seconds: float) -> bool:
        """Spends the time saved up for trying unpromising drafts, if it suffices.

        The cap lets even a draft whose cost is overestimated be tried.
        """
        seconds = min(seconds, 2 * base_seconds)
        if self._probe_seconds < seconds:
            return False
        self._probe_seconds -= seconds
        return True


class MatchRates:
    """The probability that an n-gram match continues for one more token, by the logarithm of its length so far.

    Every match is scored against the tokens that follow, whether or not it was drafted, so learning needs no probes.
    """

    LEARNING_RATE = 0.03

    def __init__(self) -> None:
        self._match_rates = [0.0, 0.0, 0.3, 0.55, 0.75, 0.9]

    def get(self, matched: int) -> float:
        return self._match_rates[min(matched.bit_length(), 5)]

    def observe(self, matched: int, continued: bool) -> None:
        self._match_rates[min(matched.bit_length(), 5)] += self.LEARNING_RATE * (float(continued) - self.get(matched))


@dataclass(slots=True)
class NgramLookup:
    """The last `matched` of a sequence's first `length` tokens also occur `period` tokens earlier."""

    length: int = 0
    matched: int = 0
    period: int = 0
    next_search: int = 0  # The next search happens when the sequence has this many tokens.
    packed: bytearray = field(default_factory=bytearray)  # The tokens are kept as bytes, so that `rfind` can search.

    def update(self, tokens: abc.Sequence[int], rates: MatchRates, rows: int) -> None:
        """Extends the match over new tokens, or searches for another. Larger batches search less, to save host time."""
        length = len(tokens)
        while self.matched and self.length < length:
            continued = tokens[self.length] == tokens[self.length - self.period]
            rates.observe(self.matched, continued)
            self.matched = self.matched + 1 if continued else 0
            self.length += 1
        if not self.matched and length >= self.next_search:
            self.next_search = length + 1 + rows * (512 + min(length, LOOKBACK)) // LOOKBACK
            self._search(tokens)

    def propose(
        self, tokens: abc.Sequence[int], skip: int, count: int, rates: MatchRates, min_chance: float
    ) -> tuple[int, ...]:
        """Predicts up to `count` tokens after the next `skip`, while their joint probability is high enough."""
        chance, ngram_drafts = 1.0, []
        for ahead in range(skip + count):
            chance *= rates.get(self.matched + ahead)
            if chance < min_chance:
                break
            ngram_drafts.append(tokens[self.length - self.period + ahead % self.period])
        return tuple(ngram_drafts[skip:])

    def _search(self, tokens: abc.Sequence[int]) -> None:
        """Finds the latest earlier occurrence of the longest suffix that has one."""
        packed = self.packed
        packed += array("i", tokens[len(packed) // TOKEN_BYTES :])
        self.length = len(tokens)
        low, high = max(0, len(packed) - LOOKBACK * TOKEN_BYTES), len(packed) - TOKEN_BYTES
        for length in NGRAM_LENGTHS:
            suffix = packed[-length * TOKEN_BYTES :]
            at = packed.rfind(suffix, low, high)
            while at > 0 and at % TOKEN_BYTES:
                at = packed.rfind(suffix, low, at + len(suffix) - 1)
            if at < 0:
                return
            high = at + len(suffix)
            self.matched, self.period = length, self.length - high // TOKEN_BYTES
