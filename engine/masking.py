"""Gathers a step's masks while its forward pass runs. The step waits only briefly, and a late row is sampled later.

A forward pass cannot be taken back, since it has changed the row's recurrent state. So a late row keeps its logits and
sits out until its mask comes. A token's noise depends only on its seed and position, so it is the same token then.
"""

from collections.abc import Callable

from pagemill.engine.errors import RequestError
from pagemill.engine.runner.inputs import Masks, RowMasks
from pagemill.engine.runner.runner import Launched
from pagemill.engine.sequence import EngineSequence, sequence_of
from pagemill.engine.structured_output.manager import StructuredOutputManager
from pagemill.scheduler.cost import CostModel, load_of
from pagemill.scheduler.plan import Plan

# The longest wait for masks, as a share of the step's expected time. A GPU is busy with the forward pass meanwhile.
WAIT_SHARE, OVERLAPPED_WAIT_SHARE = 0.1, 0.75
LEAST_WAIT_SECONDS = 0.002


class Masking:
    def __init__(
        self, guides: StructuredOutputManager, cost: CostModel, fail: Callable[[EngineSequence, RequestError], None]
    ) -> None:
        self._guides, self._cost, self._fail = guides, cost, fail
        self.late: list[EngineSequence] = []  # that await their masks

    def gather(self, plan: Plan, launched: Launched, overlaps: bool) -> Masks:
        """Of every guided row that samples. The step before must have been committed."""
        rows = plan.decode + plan.prefill if launched.step.extras else []
        guided = {index: sequence for index in launched.step.extras if (sequence := sequence_of(rows[index])).guide}
        guides = {index: sequence.guide for index, sequence in guided.items() if sequence.guide}
        for index, guide in guides.items():
            if index < len(plan.decode) and rows[index].count > 1:
                guide.look_ahead(launched.drafts(index))
        if any(guide.pending for guide in guides.values()):
            seconds = self._cost.seconds(load_of(plan)) * (OVERLAPPED_WAIT_SHARE if overlaps else WAIT_SHARE)
            self._guides.wait(guides.values(), max(seconds, LEAST_WAIT_SECONDS))
        masks = {}
        for index, sequence in guided.items():
            own = self._masks(sequence)
            if not sequence.finish:
                masks[index] = own
                if not own:
                    sequence.awaits_mask = True
                    self.late.append(sequence)
        return masks

    def arrived(self) -> dict[EngineSequence, RowMasks]:
        """The late rows that can be sampled now. One that has lost its seat will compute its logits again."""
        self._guides.poll()
        found = {each: masks for each in self.late if each.awaits_mask and (masks := self._masks(each))}
        self.late = [each for each in self.late if each.awaits_mask and each not in found]
        return found

    def _masks(self, sequence: EngineSequence) -> RowMasks:
        assert sequence.guide
        try:
            return sequence.guide.masks()
        except RequestError as error:
            self._fail(sequence, error)
            return []
