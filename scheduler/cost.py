"""What a step costs, learnt from the steps that ran."""

import math
from bisect import bisect_right
from operator import mul
from typing import NamedTuple

from pagemill.kernels.sparsity import Sparsity
from pagemill.scheduler.plan import Plan


class Load(NamedTuple):
    """What a step is made of. As `CostModel.prices`, the seconds that one of each takes."""

    step: float = 1  # the pass over the weights that one token needs
    decode_rows: float = 0
    drafts: float = 0
    head_passes: float = 0  # of the MTP head
    prefill_rows: float = 0
    prompt_tokens: float = 0
    context: float = 0  # tokens of KV that the rows read
    pairs: float = 0  # of a prompt token and a token that it attends to
    experts: float = 0  # further passes' worth, for the other tokens' experts. `CostModel` works it out
    encoding: float = 0  # gigaflops in the vision tower

    @property
    def tokens(self) -> float:
        return self.decode_rows + self.drafts + self.prompt_tokens


def load_of(plan: Plan) -> Load:
    decode, prompts = plan.decode, plan.prefill
    drafting = [row for row in decode if row.count > 1]
    return Load(
        step=bool(decode or prompts),
        decode_rows=len(decode),
        drafts=sum([row.count for row in drafting]) - len(drafting),
        head_passes=max([row.count - 1 for row in drafting if not row.ngram_drafts], default=0),
        prefill_rows=len(prompts),
        prompt_tokens=sum(row.count for row in prompts),
        context=sum([row.start for row in decode]) + sum(row.start for row in prompts),
        pairs=sum(row.count * (row.start + row.count / 2) for row in prompts),
        encoding=sum(each.gigaflops for each in plan.encodes),
    )


# In proportion, between a CPU and a GPU.
FIRST_PRICES = Load(0.1, 3e-3, 3e-3, 0.015, 3e-3, 3e-3, 1e-6, 1e-7, 0.07, 2e-3)
# Variances of logarithms.
FIRST_DOUBT = Load(1.0, 1.0, 1.0, 0.5, 0.5, 2.0, 0.5, 0.5, 0.5, 2.0)
NOISE = 0.01  # of one step's time
DRIFT = 3e-4  # of one price, in a step
COMMON_DRIFT = 4e-4  # of all prices together, as when another process takes a share of the machine
EARLY_STEPS = 8  # that are all learnt from in full
ROWS = slice(Load._fields.index("context"))  # the parts that stay the same while sequences grow
CONTEXT_STEPS = 64  # later, of a run of like decode steps only one in so many is, for their growing context


class CostModel:
    """A step's time is the sum of its parts' prices.

    A Kalman filter follows the prices' logarithms. That keeps them positive, treats a millisecond as it does a second,
    and remembers the price of a prompt through hours of pure decoding.
    """

    def __init__(self, prices: Load = FIRST_PRICES, sparsity: Sparsity | None = None) -> None:
        self.prices, self._sparsity = prices, sparsity or Sparsity()
        self._steps = self._alike = 0
        self._previous = Load()
        self._doubt = [[doubt * (i == j) for j in range(len(prices))] for i, doubt in enumerate(FIRST_DOUBT)]

    def seconds(self, load: Load) -> float:
        return sum(map(mul, self.prices, self._with_experts(load)))

    def expert_seconds(self, tokens: float, beside: float) -> float:
        """To read the experts that `tokens` add to a step which has `beside` others."""
        return self.prices.experts * (self._experts(beside + tokens) - self._experts(beside))

    def chunk_seconds(self, start: int, count: int, beside: int = 0) -> float:
        """What a prefill row adds to a step of `beside` tokens."""
        row = Load(step=0, prefill_rows=1, prompt_tokens=count, context=start, pairs=count * (start + count / 2))
        return sum(map(mul, self.prices, row)) + self.expert_seconds(count, beside)

    def chunk_tokens(self, start: int, seconds: float, beside: int = 0) -> int:
        """The longest prefill row that adds at most `seconds`."""
        left = seconds - self.chunk_seconds(start, 0)
        if left <= 0:
            return 0
        first = self.prices.prompt_tokens + self.prices.pairs * start
        most = int(2 * left / (first + math.sqrt(first**2 + 2 * self.prices.pairs * left)))
        if not self._sparsity.unchosen:
            return most
        return bisect_right(range(1, most + 1), seconds, key=lambda count: self.chunk_seconds(start, count, beside))

    def observe(self, load: Load, seconds: float) -> None:
        if not 0 < seconds < math.inf or not any(load):
            return
        load = self._with_experts(load)
        error = math.log(seconds / self.seconds(load))
        alike = load[ROWS] == self._previous[ROWS] and not load.prefill_rows and not load.encoding
        self._previous, self._alike = load, self._alike + 1 if alike else 0
        if not self._steps:
            self._scale(error)
            self._update(load, 0.0)
        elif self._alike % CONTEXT_STEPS == 0 or self._steps < EARLY_STEPS:
            self._update(load, error)
        else:  # more of the same says nothing of one price against another: a surprise is the whole machine's
            self._scale(max(-0.4, min(error, 0.4)) / 8)

    def _experts(self, tokens: float) -> float:
        return self._sparsity.unchosen * self._sparsity.reached(tokens)

    def _with_experts(self, load: Load) -> Load:
        return load._replace(experts=self._experts(load.tokens)) if self._sparsity.unchosen else load

    def _scale(self, logarithm: float) -> None:
        factor = math.exp(logarithm)
        self.prices = Load(*[price * factor for price in self.prices])

    def _update(self, load: Load, error: float) -> None:
        self._steps += 1
        predicted = self.seconds(load)
        shares = [price * amount / predicted for price, amount in zip(self.prices, load)]
        common = COMMON_DRIFT + 4 / self._steps**4  # the very first steps are often slow for reasons of their own
        for i, row in enumerate(self._doubt):
            if shares[i] and row[i] < FIRST_DOUBT[i] and not self._alike:
                row[i] += DRIFT
        gains = [sum(map(mul, row, shares)) + common for row in self._doubt]
        variance = sum(map(mul, gains, shares)) + NOISE
        # An outlier counts as two deviations, and no step changes a price by more than a factor of e.
        variance = max(variance, abs(error) * math.sqrt(variance) / 2, abs(error) * max(map(abs, gains)))
        self.prices = Load(*(price * math.exp(gain * error / variance) for price, gain in zip(self.prices, gains)))
        self._doubt = [
            [doubt + common - gain * other / variance for doubt, other in zip(row, gains)]
            for row, gain in zip(self._doubt, gains)
        ]
