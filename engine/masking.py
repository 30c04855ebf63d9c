"""Gathers a step's masks while its forward pass runs. The step waits only briefly, and a late row is sampled later.

A forward pass cannot be taken back, since it has changed the row's recurrent state. So a late row keeps its logits and
sits out until its mask comes. A token's noise depends only on its seed and position, so it is the same token then.
"""

from collections.abc import Callable

from torch import Tensor

from pagemill.engine.errors import RequestError
from pagemill.engine.guide import Guides, RowMasks
from pagemill.engine.runner.runner import Launched
from pagemill.engine.sequence import EngineSequence, sequence_of
from pagemill.scheduler.cost import CostModel, load_of

# The longest wait for masks, as a share of the step's expected time. A GPU is busy with the forward pass meanwhile.
WAIT_SHARE, OVERLAPPED_WAIT_SHARE = 0.1, 0.75
LEAST_WAIT_SECONDS = 0.002


class Masking:
    def __init__(self, guides: Guides, cost: CostModel, fail: Callable[[EngineSequence, RequestError], None]) -> None:
        self._guides, self._cost, self._fail = guides, cost, fail
        self.late: dict[EngineSequence, Tensor] = {}  # the logits of each sequence that awaits its mask

    def gather(self, launched: Launched, overlaps: bool) -> dict[EngineSequence, RowMasks]:
        """Of every guided row that samples. The step before must have been committed."""
        plan, guides = launched.plan, {}
        for index, row in enumerate(plan.decode + plan.prefill):
            sequence = sequence_of(row)
            if sequence.guide and row.samples:
                guides[sequence] = sequence.guide
                if index < len(plan.decode) and row.count > 1:
                    sequence.guide.look_ahead(launched.drafts(index))
        if any(guide.pending for guide in guides.values()):
            seconds = self._cost.seconds(load_of(plan)) * (OVERLAPPED_WAIT_SHARE if overlaps else WAIT_SHARE)
            self._guides.wait(guides.values(), max(seconds, LEAST_WAIT_SECONDS))
        masks = {sequence: self._masks(sequence) for sequence in guides}
        return {sequence: each for sequence, each in masks.items() if not sequence.finish}

    def defer(self, late: dict[EngineSequence, Tensor]) -> None:
        self.late |= late
        for sequence in late:
            sequence.awaits_mask = True

    def arrived(self) -> list[tuple[EngineSequence, Tensor, RowMasks]]:
        """The late rows that can be sampled now. One that has lost its seat will compute its logits again."""
        self._guides.poll()
        found = [
            (sequence, logits, masks)
            for sequence, logits in self.late.items()
            if sequence.awaits_mask and (masks := self._masks(sequence))
        ]
        for sequence, _, _ in found:
            del self.late[sequence]
        self.late = {sequence: logits for sequence, logits in self.late.items() if sequence.awaits_mask}
        return found

    def _masks(self, sequence: EngineSequence) -> RowMasks:
        assert sequence.guide
        try:
            return sequence.guide.masks()
        except RequestError as error:
            self._fail(sequence, error)
            return []
