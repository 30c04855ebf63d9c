"""Fills a step with prefill rows. `Ordering` says who is next, `Admission` who may start, and `Budget` how much."""

from dataclasses import dataclass

from pagemill.scheduler.admission import Admission
from pagemill.scheduler.budget import Budget
from pagemill.scheduler.cost import CostModel
from pagemill.scheduler.images import Images
from pagemill.scheduler.ordering import STARVED, Ordering
from pagemill.scheduler.plan import Plan, SchedulerConfig
from pagemill.scheduler.rows import Rows
from pagemill.scheduler.seating import Seating
from pagemill.scheduler.sequence import Sequence
from pagemill.scheduler.waiting import Waiting


@dataclass
class Prefill:
    config: SchedulerConfig
    cost: CostModel
    waiting: Waiting
    seating: Seating
    ordering: Ordering
    admission: Admission
    rows: Rows
    images: Images

    def fill(self, plan: Plan, committed_steps: int, admits: bool) -> None:
        ordering, admission = self.ordering, self.admission
        running = list(self.seating.prefilling)
        queued = ordering.front() if admission.is_open(plan) and admits else []
        if not running and not queued:
            return
        budget = Budget(self.config, self.cost, plan, len(self.waiting))
        admission.begin()
        first = None  # to get some of the step
        for sequence in ordering.order(running, queued):
            if budget.exhausted:
                break
            if sequence.slot >= 0:
                self._continue(sequence, plan, budget)
            elif admission.considers(sequence):
                start = len(sequence.tokens) - sequence.uncached
                if budget.used and not budget.chunk(start, self.seating.prompt_end(sequence)):
                    break  # those after it are no shorter
                self._start(sequence, plan, budget, queued, committed_steps)
            first = first or (sequence if budget.used else None)
        admission.end(plan, tried=bool(queued))
        if running and first:
            ordering.record(running[0], served=first is running[0])
        if plan.admitted:
            ordering.record(queued[0], served=queued[0].slot >= 0)

    def _continue(self, sequence: Sequence, plan: Plan, budget: Budget) -> None:
        ready = not sequence.images or self.images.prepare(sequence, plan, budget)
        if ready and (count := budget.chunk(sequence.computed, sequence.prompt_end)):
            self.rows.add_prefill(plan, sequence, count, budget)
        elif sequence.passed >= STARVED:
            self.admission.close()

    def _start(self, sequence: Sequence, plan: Plan, budget: Budget, queued: list[Sequence], committed: int) -> None:
        prefix = self.seating.find(sequence)
        if self.ordering.follow(sequence, prefix):
            return
        count = budget.chunk(prefix.length, self.seating.prompt_end(sequence))
        if count and committed >= sequence.resumes_after and self.admission.fits(sequence, prefix):
            self.admission.admit(sequence, prefix, plan)
            self.rows.start_at(sequence, prefix.length)
            self.ordering.lead(sequence, queued)
            self._continue(sequence, plan, budget)
        else:
            self.admission.refuse(sequence)
            if sequence.passed >= STARVED or sequence.preempted:
                self.admission.close()
