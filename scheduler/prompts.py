"""Which prompts share a step with the decode rows, and how much of each."""

import math
from dataclasses import dataclass

from pagemill.kernels.layout import BLOCK_TOKENS
from pagemill.scheduler.admission import Admission
from pagemill.scheduler.blocks import on_grid
from pagemill.scheduler.cost import CostModel, load_of
from pagemill.scheduler.forks import Forks
from pagemill.scheduler.plan import Plan, Row, SchedulerConfig
from pagemill.scheduler.seating import Seating
from pagemill.scheduler.sequence import Sequence
from pagemill.scheduler.waiting import Waiting

STRETCH = 3.4  # the default target, in decode steps. At 3 a prompt takes half as long again as it does unchunked.
DEEP_QUEUE = 32  # from here on, waiting costs users more than a longer gap does, and the default target doubles
LEAST_SHARE = 0.1  # of a decode step, which prompts get even when that step alone misses the target
SCRAP = 16  # tokens; a shorter piece of a prompt is not worth a second row
WINDOW = 32  # waiting sequences that a step looks at
TURNS = 3  # steps in which shorter prompts may pass the oldest, before it gets one
PATIENCE = 32  # the same, while the oldest waits for blocks; after that nobody else is admitted
REFUSALS = 4  # that end a step's admissions
RETRY_STEPS = 8  # after a refusal, unless a sequence comes or goes first


@dataclass(slots=True)
class Budget:
    tokens: int
    seconds: float
    least_seconds: float


class Prompts:
    def __init__(
        self,
        config: SchedulerConfig,
        cost: CostModel,
        waiting: Waiting,
        forks: Forks,
        seating: Seating,
        admission: Admission,
    ) -> None:
        self._config = config
        self._cost = cost
        self._waiting = waiting
        self._forks = forks
        self._seating = seating
        self._admission = admission
        self.pause = 0  # steps until admission is tried again
        self.refused = False  # somebody, when it was last tried

    def fill(self, plan: Plan, committed_steps: int, admits: bool) -> None:
        """Add prefill rows: by priority, then short before long, except when the oldest is due its turn."""
        seating, admission = self._seating, self._admission
        self.pause = max(0, self.pause - 1) if plan else 0
        seated = list(seating.prompting)
        queued = self._front() if admits and seating.free_seats and not self.pause else []
        if not seated and not queued:
            return
        due = [s for s in seated[:1] + queued[:1] if s.passed >= TURNS or (s.preempted and s.seat < 0)]
        others = sorted((s for s in seated + queued if s not in due), key=_urgency)
        budget = self._budget(plan)
        admission.begin_plan()
        refusals, worst_priority = 0, math.inf
        for sequence in due + others:
            if len(plan.prefill) == self._config.max_prefill_rows or (plan.prefill and budget.seconds <= 0):
                break
            if sequence.seat >= 0:
                if count := self._affordable(sequence, sequence.computed, budget, plan):
                    self._add_row(sequence, count, budget, plan)
                elif sequence.passed >= PATIENCE:
                    refusals = REFUSALS
                continue
            if refusals >= REFUSALS or not seating.free_seats or sequence.rank[0] > worst_priority:
                continue
            if plan.prefill and not self._affordable(sequence, len(sequence.tokens) - sequence.work, budget, plan):
                budget.seconds = 0  # those after it are no shorter
                continue
            prefix = seating.find(sequence)
            if admission.stands_back(sequence, prefix):
                continue
            count = self._affordable(sequence, prefix.length, budget, plan)
            if count and committed_steps >= sequence.resumes_after and admission.fits(sequence, prefix):
                admission.admit(sequence, prefix, plan, queued)
                self._add_row(sequence, count, budget, plan)
            else:
                refusals += REFUSALS if sequence.passed >= PATIENCE or sequence.preempted else 1
                worst_priority = sequence.rank[0]
        if queued:
            self.refused = refusals > 0
        if refusals and not plan.seated:
            self.pause = RETRY_STEPS
        if seated and plan.prefill:
            seated[0].passed = 0 if plan.prefill[0].sequence is seated[0] else seated[0].passed + 1
        if plan.seated:
            queued[0].passed = 0 if queued[0].seat >= 0 else queued[0].passed + 1

    def _front(self) -> list[Sequence]:
        front = []
        for sequence in self._waiting.front(WINDOW):
            if self._admission.still_awaits(sequence):
                continue
            if not sequence.work:
                prefix = self._seating.find(sequence)
                sequence.work = len(sequence.tokens) - prefix.length
                if self._admission.stands_back(sequence, prefix):
                    continue
            front.append(sequence)
        return front

    def _budget(self, plan: Plan) -> Budget:
        config, load = self._config, load_of(plan)
        tokens = config.max_step_tokens - int(load.decode_rows + load.drafts)
        if not plan.decode or not config.chunked_prefill:
            return Budget(tokens, math.inf, 0.0)
        decode = self._cost.seconds(load)
        deep = len(self._waiting) >= max(DEEP_QUEUE, len(plan.decode))
        target = config.target_step_seconds or decode * STRETCH * (2 if deep else 1)
        return Budget(tokens, target - decode, decode * LEAST_SHARE)

    def _affordable(self, sequence: Sequence, start: int, budget: Budget, plan: Plan) -> int:
        """The tokens that a row from `start` can have, or 0. Time never denies a step its first prefill row."""
        config, cost = self._config, self._cost
        left = self._seating.prompt_end(sequence) - start
        count = min(left, budget.tokens)
        if budget.seconds < math.inf and count > 0:
            timely = cost.chunk_tokens(start, budget.seconds)
            if not plan.prefill:
                least = cost.chunk_tokens(start, cost.chunk_seconds(start, 0) + budget.least_seconds)
                timely = max(timely, least, BLOCK_TOKENS if config.deterministic else 1)
            count = min(count, timely)
        if count == left:
            return max(count, 0)
        if not config.chunked_prefill or (plan.prefill and count < SCRAP):
            return 0
        # A long chunk loses little by ending on the grid, where a preempted prompt can leave its state in the cache.
        if config.deterministic or count >= 8 * BLOCK_TOKENS:
            return max(0, on_grid(start + count) - start)
        return count

    def _add_row(self, sequence: Sequence, count: int, budget: Budget, plan: Plan) -> None:
        start, end = sequence.computed, sequence.computed + count
        if start < (point := self._forks.point(sequence)) < end:
            end = point
        for position, uses in sorted(sequence.saves.items()):
            if position < end:
                if self._seating.can_save(uses, crowded=bool(self._waiting)):
                    end = position
                else:
                    del sequence.saves[position]
        samples = end == len(sequence.tokens) and sequence.max_tokens > 0
        plan.prefill.append(Row(sequence, sequence.seat, start, end - start, samples))
        sequence.computed, sequence.work = end, sequence.prompt_end - end
        budget.tokens -= end - start
        budget.seconds -= self._cost.chunk_seconds(start, end - start)


def _urgency(sequence: Sequence) -> tuple[int, int]:
    """Prompts within a factor of two of each other keep their order."""
    return sequence.rank[0], (sequence.work // 128).bit_length()
