"""Makes a plan's rows, and moves each sequence's position past them."""

from pagemill.kernels.layout import BLOCK_TOKENS
from pagemill.scheduler.budget import Budget
from pagemill.scheduler.drafts import Drafts
from pagemill.scheduler.plan import Plan, Row
from pagemill.scheduler.seating import Seating
from pagemill.scheduler.sequence import Sequence


class Rows:
    def __init__(self, seating: Seating, drafts: Drafts) -> None:
        self._seating = seating
        self._drafts = drafts
        self.computed_tokens = self.prefilled_tokens = self.recomputed_tokens = 0
        self.draft_rows = self.draft_tokens = self.accepted_tokens = 0

    def start_at(self, sequence: Sequence, position: int) -> None:
        sequence.computed = position

    def add_prefill(self, plan: Plan, sequence: Sequence, count: int, budget: Budget) -> None:
        """Up to `count` tokens."""
        start, end = sequence.computed, self._seating.cut(sequence, sequence.computed + count)
        samples = end == len(sequence.tokens) and sequence.max_tokens > 0
        plan.prefill.append(Row(sequence, sequence.slot, start, end - start, samples))
        budget.spend(start, end)
        sequence.computed = end
        self.computed_tokens += end - start
        self.prefilled_tokens += end - start
        self.recomputed_tokens += max(0, min(end, sequence.reached) - start)

    def decode(self) -> list[Row]:
        rows = []
        for sequence in self._seating.decoding:
            start, known = sequence.computed, len(sequence.tokens)
            if start < sequence.last and start < len(sequence.blocks) * BLOCK_TOKENS and not sequence.awaits_mask:
                samples = start + 1 >= known
                rows.append(Row(sequence, sequence.slot, start, 1, samples, start < known))
                sequence.computed = start + 1
                if not samples:
                    self.recomputed_tokens += 1
        self.computed_tokens += len(rows)
        return rows

    def add_drafts(self, plan: Plan, room: int) -> None:
        """Up to `room` in all. Drafts never cause a preemption."""
        for row in self._drafts.propose(plan, room):
            sequence = row.sequence
            fitting = len(sequence.blocks) * BLOCK_TOKENS - row.start
            if row.count > fitting and not self._seating.grow(sequence):
                row.count, row.ngram_drafts = fitting, row.ngram_drafts[: fitting - 1]
            sequence.computed = row.start + row.count

    def score_drafts(self, plan: Plan, sampled: list[list[int]]) -> None:
        """Move each position back over the drafts that were rejected."""
        for row, tokens in zip(plan.decode, sampled):
            if row.count > 1:
                accepted = max(len(tokens) - 1, 0)
                row.sequence.computed -= row.count - 1 - accepted
                self._drafts.observe(row, accepted)
                self.draft_rows += 1
                self.draft_tokens += row.count - 1
                self.accepted_tokens += accepted
