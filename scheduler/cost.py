"""A model of step time that is learnt online, and the prefill budget that it sets for each step."""

import math
from bisect import bisect_right
from itertools import accumulate
from operator import mul
from typing import NamedTuple

from pagemill.kernels.layout import BLOCK_TOKENS
from pagemill.kernels.sparsity import Sparsity
from pagemill.scheduler.plan import DraftSource, Plan, SchedulerConfig
from pagemill.scheduler.prefix_cache import round_down_to_block


class Load(NamedTuple):
    """The quantities that determine a step's time. `CostModel.coefficients` holds the seconds per unit of each."""

    step: float = 1  # This is the one pass over the weights that even a single token needs.
    decode_rows: float = 0
    drafts: float = 0
    head_passes: float = 0  # These are the forward passes of the MTP head, one for each draft of a row.
    prefill_rows: float = 0
    prompt_tokens: float = 0
    context: float = 0  # The rows read the KV of this many tokens.
    pairs: float = 0  # Prefill attention computes this many query-key pairs.
    # This is the size of the expert weights that are read beyond one token's, in passes over the model. `CostModel`
    # fills it in.
    experts: float = 0
    encoding: float = 0  # The vision encoder computes this many gigaflops.
    head_tokens: float = 0  # The MTP head's passes make this many drafts.
    block_passes: float = 0  # A block drafter takes one pass, however many drafts it makes.
    block_tokens: float = 0  # That pass computes this many tokens: the drafts, and each row's first.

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
        prefill_rows=len(prompts),
        prompt_tokens=sum(row.count for row in prompts),
        context=sum([row.start for row in decode]) + sum(row.start for row in prompts),
        pairs=sum(row.count * (row.start + row.count / 2) for row in prompts),
        encoding=sum(each.gigaflops for each in plan.encodes),
        **drafter_load(plan.drafter, [row.count - 1 for row in drafting if not row.ngram_drafts]),
    )


def drafter_load(drafter: DraftSource | None, drafts: list[int]) -> dict[str, int]:
    """Returns the fields of a `Load` for a drafter on the device that makes these numbers of drafts for its rows."""
    if drafter is None or not drafts:
        return {}
    if drafter.whole_block:
        return {"block_passes": 1, "block_tokens": sum(drafts) + len(drafts)}
    return {"head_passes": max(drafts), "head_tokens": sum(drafts)}


# Only the ratios matter, because the first step rescales them all. They lie between those of a CPU and a GPU.
INITIAL_COEFFICIENTS = Load(0.1, 3e-3, 3e-3, 0.015, 3e-3, 3e-3, 1e-6, 1e-7, 0.07, 2e-3, 3e-4, 0.025, 6e-4)
# All the variances here are those of logarithms.
INITIAL_VARIANCES = Load(1.0, 1.0, 1.0, 0.5, 0.5, 2.0, 0.5, 0.5, 0.5, 2.0, 1.0, 0.5, 1.0)
NOISE = 0.01  # This is the variance of one measured step time.
DRIFT = 3e-4  # Each step adds this variance to each coefficient that it uses.
COMMON_DRIFT = 4e-4  # All coefficients can also drift together, as when another process shares the machine.
EARLY_STEPS = 8  # This many of the first steps each get a full Kalman update.
CONTEXT_STEPS = 64  # Later, one in this many similar decode steps gets a full update, to track the growing context.


class CostModel:
    """Predicts a step's time as a linear function of its `Load`.

    A Kalman filter tracks the logarithms of the coefficients. That keeps them positive, works at any time scale,
    and remembers the cost of prefill through hours of pure decoding.
    """

    def __init__(self, coefficients: Load = INITIAL_COEFFICIENTS, sparsity: Sparsity | None = None) -> None:
        self.coefficients, self._sparsity = coefficients, sparsity or Sparsity()
        self._steps = self._repeats = 0
        self._previous = Load()
        self._covariance = [[0.0] * len(coefficients) for _ in coefficients]
        for i, variance in enumerate(INITIAL_VARIANCES):
            self._covariance[i][i] = variance

    def seconds(self, load: Load) -> float:
        return sum(map(mul, self.coefficients, self._with_experts(load)))

    def expert_seconds(self, tokens: float, beside: float) -> float:
        """Returns the time to read the extra experts when `tokens` join a step that has `beside` other tokens."""
        return self.coefficients.experts * (self._experts(beside + tokens) - self._experts(beside))

    def draft_seconds(self, drafter: DraftSource | None, rows: int, count: int, beside: float) -> float:
        """Returns the time to make and verify `count` drafts for each of `rows` rows, `beside` the step's other tokens.

        A `drafter` of None means n-grams, which take no time to make.
        """
        per_unit = self.coefficients
        seconds = rows * count * per_unit.drafts + self.expert_seconds(rows * count, beside)
        if drafter is None:
            return seconds
        if drafter.whole_block:
            return seconds + per_unit.block_passes + rows * (1 + count) * per_unit.block_tokens
        return seconds + count * (per_unit.head_passes + rows * per_unit.head_tokens)

    def chunk_seconds(self, start: int, count: int, beside: int = 0) -> float:
        """Returns the time that a prefill chunk adds to a step that has `beside` other tokens."""
        row = Load(step=0, prefill_rows=1, prompt_tokens=count, context=start, pairs=count * (start + count / 2))
        return sum(map(mul, self.coefficients, row)) + self.expert_seconds(count, beside)

    def chunk_tokens(self, start: int, seconds: float, beside: int = 0) -> int:
        """Returns the length of the longest prefill chunk that adds at most `seconds` to a step."""
        left = seconds - self.chunk_seconds(start, 0)
        if left <= 0:
            return 0
        first = self.coefficients.prompt_tokens + self.coefficients.pairs * start
        most = int(2 * left / (first + math.sqrt(first**2 + 2 * self.coefficients.pairs * left)))
        if not self._sparsity.unchosen:
            return most
        return bisect_right(range(1, most + 1), seconds, key=lambda count: self.chunk_seconds(start, count, beside))

    def observe(self, load: Load, seconds: float) -> None:
        if not 0 < seconds < math.inf or not any(load):
            return
        load = self._with_experts(load)
        error = math.log(seconds / self.seconds(load))
        repeated = load == self._previous._replace(context=load.context) and not (load.prefill_rows or load.encoding)
        self._previous = load
        self._repeats = self._repeats + 1 if repeated else 0
        if not self._steps:
            self._scale(error)
            self._update(load, 0.0)
        elif self._repeats % CONTEXT_STEPS == 0 or self._steps < EARLY_STEPS:
            self._update(load, error)
        else:
            # A step with the same `Load` as before does not show which coefficient is wrong, so its error rescales all
            # of them.
            self._scale(max(-0.4, min(error, 0.4)) / 8)

    def _experts(self, tokens: float) -> float:
        return self._sparsity.unchosen * self._sparsity.reached(tokens)

    def _with_experts(self, load: Load) -> Load:
        return load._replace(experts=self._experts(load.tokens)) if self._sparsity.unchosen else load

    def _scale(self, logarithm: float) -> None:
        factor = math.exp(logarithm)
        self.coefficients = Load(*[coefficient * factor for coefficient in self.coefficients])

    def _update(self, load: Load, error: float) -> None:
        self._steps += 1
        predicted = self.seconds(load)
        shares = [coefficient * amount / predicted for coefficient, amount in zip(self.coefficients, load)]
        common = COMMON_DRIFT + 4 / self._steps**4  # The first few steps are often slow for one-off reasons.
        for i, row in enumerate(self._covariance):
            if shares[i] and row[i] < INITIAL_VARIANCES[i] and not self._repeats:
                row[i] += DRIFT
        gains = [sum(map(mul, row, shares)) + common for row in self._covariance]
        variance = sum(map(mul, gains, shares)) + NOISE
        # An outlier counts as two deviations, and no step changes a coefficient by more than a factor of e.
        variance = max(variance, abs(error) * math.sqrt(variance) / 2, abs(error) * max(map(abs, gains)))
        factors = [math.exp(gain * error / variance) for gain in gains]
        self.coefficients = Load(*map(mul, self.coefficients, factors))
        self._covariance = [
            [entry + common - gain * other / variance for entry, other in zip(row, gains)]
            for row, gain in zip(self._covariance, gains)
        ]


# The default target step time is this multiple of the decode step. At 3, a prompt takes 1.5 times as long as unchunked.
TARGET_FACTOR = 3.4
# A prefill chunk reads every expert, while a decode step skips most. The target step time is raised by this multiple of
# the time to read the skipped ones.
EXPERT_FACTOR = 2
DEEP_QUEUE = 32  # With this many sequences waiting, TTFT matters more than ITL, so the default target doubles.
MIN_PREFILL_SHARE = 0.1  # Prefill gets this share of the decode time even when decode alone misses the target.
# A prefill chunk of fewer tokens than this is scheduled only as a step's first chunk, unless it ends its prompt.
MIN_CHUNK_TOKENS = 16


class PrefillBudget:
    """The rows, tokens and time that a step has left after its decode rows. Prefill and image encoding share it."""

    def __init__(self, config: SchedulerConfig, cost: CostModel, plan: Plan, waiting: int) -> None:
        self._config, self._cost = config, cost
        load = load_of(plan)
        self.rows = 0
        self._encoding = 0.0  # The step encodes this many gigaflops of images so far.
        self._tokens = int(load.decode_rows + load.drafts)  # The step has this many tokens so far.
        self._seconds, self._min_seconds = math.inf, 0.0  # With no decode rows, there is no ITL to protect.
        if plan.decode and config.chunked_prefill:
            decode = cost.seconds(load)
            deep = waiting >= max(DEEP_QUEUE, len(plan.decode))
            usual = decode * TARGET_FACTOR + cost.expert_seconds(config.max_step_tokens, self._tokens) * EXPERT_FACTOR
            target = config.target_step_seconds or usual * (2 if deep else 1)
            self._seconds, self._min_seconds = target - decode, decode * MIN_PREFILL_SHARE

    @property
    def used(self) -> bool:
        return bool(self.rows or self._encoding)

    @property
    def exhausted(self) -> bool:
        return self.rows == self._config.max_prefill_rows or (self.used and self._seconds <= 0)

    def chunk_tokens(self, start: int, end: int) -> int:
        """Returns how many tokens from `start` to `end` fit. The time limit never blocks a step's first chunk."""
        config, cost = self._config, self._cost
        count = min(end - start, config.max_step_tokens - self._tokens)
        if self._seconds < math.inf and count > 0:
            timely = cost.chunk_tokens(start, self._seconds, self._tokens)
            if not self.used:
                least = cost.chunk_tokens(start, cost.chunk_seconds(start, 0) + self._min_seconds, self._tokens)
                timely = max(timely, least, BLOCK_TOKENS if config.deterministic else 1)
            count = min(count, timely)
        if count == end - start:
            return max(count, 0)
        if not config.chunked_prefill or (self.used and count < MIN_CHUNK_TOKENS):
            return 0
        # A long chunk loses little by ending on a block boundary, where a preemption can leave a snapshot.
        if config.deterministic or count >= 8 * BLOCK_TOKENS:
            return max(0, round_down_to_block(start + count) - start)
        return count

    def image_pieces(self, work: tuple[float, ...]) -> int:
        """Returns how many more pieces of an image's encoding fit in this step.

        Together they never take longer than the longest prefill chunk would.
        """
        per_gigaflop = self._cost.coefficients.encoding
        limit = self._cost.chunk_seconds(0, self._config.max_step_tokens) - self._encoding * per_gigaflop
        seconds = min(max(self._seconds, 0 if self.used else self._min_seconds), limit)
        count = bisect_right(list(accumulate(work)), seconds / per_gigaflop)
        return count if self.used else max(count, 1)

    def spend_on_images(self, gigaflops: float) -> None:
        self._encoding += gigaflops
        self._seconds -= gigaflops * self._cost.coefficients.encoding

    def spend(self, start: int, end: int) -> None:
        self.rows += 1
        self._seconds -= self._cost.chunk_seconds(start, end - start, self._tokens)
        self._tokens += end - start
