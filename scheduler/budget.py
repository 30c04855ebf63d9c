"""How much prefill fits in one step, beside its decode rows: in rows, in tokens and in time."""

import math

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
        self._tokens = int(load.decode_rows + load.drafts)  # in the step so far
        self._seconds, self._least_seconds = math.inf, 0.0  # with no stream to keep smooth, time is no limit
        if plan.decode and config.chunked_prefill:
            decode = cost.seconds(load)
            deep = waiting >= max(DEEP_QUEUE, len(plan.decode))
            usual = decode * STRETCH + cost.expert_seconds(config.max_step_tokens, self._tokens) * EXPERT_STRETCH
            target = config.target_step_seconds or usual * (2 if deep else 1)
            self._seconds, self._least_seconds = target - decode, decode * LEAST_SHARE

    @property
    def exhausted(self) -> bool:
        return self.rows == self._config.max_prefill_rows or (self.rows > 0 and self._seconds <= 0)

    def chunk(self, start: int, end: int) -> int:
        """How many of the tokens from `start` to `end` the next row can have. Time never denies a step its first."""
        config, cost = self._config, self._cost
        count = min(end - start, config.max_step_tokens - self._tokens)
        if self._seconds < math.inf and count > 0:
            timely = cost.chunk_tokens(start, self._seconds, self._tokens)
            if not self.rows:
                least = cost.chunk_tokens(start, cost.chunk_seconds(start, 0) + self._least_seconds, self._tokens)
                timely = max(timely, least, BLOCK_TOKENS if config.deterministic else 1)
            count = min(count, timely)
        if count == end - start:
            return max(count, 0)
        if not config.chunked_prefill or (self.rows and count < LEAST_CHUNK):
            return 0
        # A long chunk loses little by ending on a block boundary, where a preemption can leave a snapshot.
        if config.deterministic or count >= 8 * BLOCK_TOKENS:
            return max(0, on_grid(start + count) - start)
        return count

    def spend(self, start: int, end: int) -> None:
        self.rows += 1
        self._seconds -= self._cost.chunk_seconds(start, end - start, self._tokens)
        self._tokens += end - start
