"""How much prefill fits in one step, beside its decode rows: in rows, in tokens and in time. Images share it."""

import math
from bisect import bisect_right
from itertools import accumulate

from pagemill.kernels.layout import BLOCK_TOKENS
from pagemill.scheduler.blocks import on_grid
from pagemill.scheduler.cost import CostModel, load_of
from pagemill.scheduler.plan import Plan, SchedulerConfig

STRETCH = 3.4  # the default target, in decode steps. At 3 a prompt takes half as long again as it does unchunked.
EXPERT_STRETCH = 2  # and in readings of the experts that they leave out, since any chunk worth a step reads them all
DEEP_QUEUE = 32  # from here on, waiting costs users more than a longer gap does, and the default target doubles
LEAST_SHARE = 0.1  # of a decode step, which prefill gets even when that step alone misses the target
LEAST_CHUNK = 16  # tokens; a shorter piece of a prompt is not worth a second row


class Budget:
    def __init__(self, config: SchedulerConfig, cost: CostModel, plan: Plan, waiting: int) -> None:
        self._config = config
        self._cost = cost
        load = load_of(plan)
        self.rows = 0  # spent so far
        self._encoding = 0.0  # gigaflops, likewise
        self._tokens = int(load.decode_rows + load.drafts)  # in the step so far
        self._seconds, self._least_seconds = math.inf, 0.0  # with no stream to keep smooth, time is no limit
        if plan.decode and config.chunked_prefill:
            decode = cost.seconds(load)
            deep = waiting >= max(DEEP_QUEUE, len(plan.decode))
            usual = decode * STRETCH + cost.expert_seconds(config.max_step_tokens, self._tokens) * EXPERT_STRETCH
            target = config.target_step_seconds or usual * (2 if deep else 1)
            self._seconds, self._least_seconds = target - decode, decode * LEAST_SHARE

    @property
    def used(self) -> bool:
        return bool(self.rows or self._encoding)

    @property
    def exhausted(self) -> bool:
        return self.rows == self._config.max_prefill_rows or (self.used and self._seconds <= 0)

    def chunk(self, start: int, end: int) -> int:
        """How many of the tokens from `start` to `end` the next row can have. Time never denies a step its first."""
        config, cost = self._config, self._cost
        count = min(end - start, config.max_step_tokens - self._tokens)
        if self._seconds < math.inf and count > 0:
            timely = cost.chunk_tokens(start, self._seconds, self._tokens)
            if not self.used:
                least = cost.chunk_tokens(start, cost.chunk_seconds(start, 0) + self._least_seconds, self._tokens)
                timely = max(timely, least, BLOCK_TOKENS if config.deterministic else 1)
            count = min(count, timely)
        if count == end - start:
            return max(count, 0)
        if not config.chunked_prefill or (self.used and count < LEAST_CHUNK):
            return 0
        # A long chunk loses little by ending on a block boundary, where a preemption can leave a snapshot.
        if config.deterministic or count >= 8 * BLOCK_TOKENS:
            return max(0, on_grid(start + count) - start)
        return count

    def pieces(self, work: tuple[float, ...]) -> int:
        """How many of an image's next pieces fit. Even with no stream, no more than the longest row would take."""
        price, longest = self._cost.prices.encoding, self._cost.chunk_seconds(0, self._config.max_step_tokens)
        seconds = min(max(self._seconds, 0 if self.used else self._least_seconds), longest - self._encoding * price)
        return max(bisect_right(list(accumulate(work)), seconds / price), not self.used)

    def spend_on_images(self, gigaflops: float) -> None:
        self._encoding += gigaflops
        self._seconds -= gigaflops * self._cost.prices.encoding

    def spend(self, start: int, end: int) -> None:
        self.rows += 1
        self._seconds -= self._cost.chunk_seconds(start, end - start, self._tokens)
        self._tokens += end - start
