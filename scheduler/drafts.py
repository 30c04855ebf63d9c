"""How many drafts each decode row checks."""

import math

from pagemill.scheduler.cost import CostModel, load_of
from pagemill.scheduler.ngram import Lookup, Odds
from pagemill.scheduler.plan import Plan, Row, SchedulerConfig

MARGIN = 1.05  # drafts must promise this much more than they cost
PROBE_SHARE = 0.007  # of decoding time, spent on drafts that are not expected to pay, to see whether that has changed
MEMORY = 48  # checks that an acceptance rate is taken over


class Drafts:
    def __init__(self, config: SchedulerConfig, cost: CostModel) -> None:
        self._config = config
        self._cost = cost
        self._odds = Odds()
        # For each of the MTP head's drafts: how often it was right when all before it were, and of how many checks.
        self._rates = [0.8] * config.max_drafts
        self._checks = [1] * config.max_drafts
        self._probe_seconds = 0.0

    def propose(self, plan: Plan, room: int) -> list[Row]:
        """Lengthen the plan's decode rows by up to `room` drafts in all, and return the rows that grew."""
        config = self._config
        if config.drafts == "off" or room <= 0:
            return []
        rows = [row for row in plan.decode if row.samples]
        if not rows:
            return []
        plain = self._cost.seconds(load_of(plan))
        self._probe_seconds = min(self._probe_seconds + PROBE_SHARE * plain, 2 * plain)
        if config.drafts == "ngram":
            return self._look_up(rows, room, plain, len(plan.decode))
        depth = min(config.max_drafts, room // len(rows))
        if config.adaptive_drafts:
            depth = self._best_depth(depth, len(rows), plain, len(plan.decode))
        if not depth:
            return []
        for row in rows:
            row.count = min(1 + depth, row.sequence.last - row.start)
        return rows

    def observe(self, row: Row, accepted: int) -> None:
        if row.ngram_drafts:
            return
        for depth in range(min(accepted + 1, row.count - 1)):
            checks = self._checks[depth] = min(self._checks[depth] + 1, MEMORY)
            self._rates[depth] += ((depth < accepted) - self._rates[depth]) / checks

    def _best_depth(self, deepest: int, rows: int, plain: float, streams: int) -> int:
        """The MTP head's depth that gives the most tokens a second, or now and then one more."""
        layer = self._cost.prices.head_passes + rows * self._cost.prices.drafts
        best, best_speed, chance, tokens = 0, MARGIN * streams / plain, 1.0, float(streams)
        for depth in range(1, deepest + 1):
            seconds = plain + depth * layer + self._cost.expert_seconds(depth * rows, streams)
            if seconds > (self._config.target_step_seconds or math.inf):
                return best
            chance *= self._rates[depth - 1]
            tokens += rows * chance
            if tokens / seconds > best_speed:
                best, best_speed = depth, tokens / seconds
        return best + (best < deepest and self._probes(layer + self._cost.expert_seconds(rows, streams), plain))

    def _look_up(self, rows: list[Row], room: int, plain: float, streams: int) -> list[Row]:
        config, price = self._config, self._cost.prices.drafts + self._cost.expert_seconds(1, streams)
        least = 0.0
        if config.adaptive_drafts:
            least = max(0.15, MARGIN * price * streams / plain)  # a right draft saves one stream's share of a step
            if least > 0.8 and self._probes(price * len(rows), plain):
                least = 0.8
            if config.target_step_seconds:
                room = min(room, int((config.target_step_seconds - plain) / price))
        grown = []
        for row in rows:
            if room <= 0 or least >= 1:
                break
            sequence = row.sequence
            tokens, lookup = sequence.tokens, sequence.lookup
            if lookup is None:
                lookup = sequence.lookup = Lookup()
            if lookup.matched or len(tokens) >= lookup.next_search:
                lookup.follow(tokens, self._odds, streams)
            if lookup.matched:
                depth = min(config.max_drafts, room, sequence.last - row.start - 1)
                row.ngram_drafts = lookup.guess(tokens, row.start + 1 - len(tokens), depth, self._odds, least)
                if row.ngram_drafts:
                    row.count += len(row.ngram_drafts)
                    room -= len(row.ngram_drafts)
                    grown.append(row)
        return grown

    def _probes(self, seconds: float, plain: float) -> bool:
        """Spend the time saved up for probing, if there is enough. A price that looks absurd still gets its turn."""
        seconds = min(seconds, 2 * plain)
        if self._probe_seconds < seconds:
            return False
        self._probe_seconds -= seconds
        return True
