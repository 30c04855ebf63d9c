"""The engine's interface to structured output. It collects each step's bitmasks while the forward pass runs.

A step waits only briefly for them. The forward pass cannot be repeated, since it has changed the recurrent state, so a
row whose bitmask is late keeps its logits and is sampled once the bitmask arrives. The sampling noise depends only on
the seed and the position, so the row gets the same token as it would have in time.
"""

import time
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING

from pagemill.engine.errors import RequestError
from pagemill.engine.ipc.messages import Request
from pagemill.engine.runner.inputs import Masks, RowMasks
from pagemill.engine.runner.runner import Launched
from pagemill.engine.structured_output.bad_words import BadWords
from pagemill.engine.structured_output.grammar_state import GrammarState
from pagemill.scheduler.cost import load_of
from pagemill.scheduler.plan import Plan
from pagemill.scheduler.scheduler import Scheduler
from pagemill.scheduler.sequence import Sequence, Status

if TYPE_CHECKING:
    from pagemill.engine.structured_output.grammars.client import Grammars

# A step waits for bitmasks for this share of its expected time. A GPU is busy meanwhile, so there it can wait longer.
WAIT_SHARE, OVERLAPPED_WAIT_SHARE = 0.1, 0.75
MIN_WAIT_SECONDS = 0.002
OnError = Callable[[int, RequestError], None]  # A function of this type ends the sequence with the given id.


class StructuredOutputManager:
    def __init__(self, folder: str, vocab_size: int, token_count: int, slots: int) -> None:
        self._folder, self._token_count, self._slots = folder, token_count, slots
        self._words = -(-vocab_size // 32)
        self._grammars: Grammars | None = None
        self.states: dict[int, GrammarState] = {}  # Only a sequence that is still constrained has an entry, by its id.
        self.late: list[Sequence] = []  # These sequences wait for a bitmask that missed its step.

    @property
    def sending(self) -> bool:
        return self._grammars is not None and self._grammars.sending

    def grammars(self) -> "Grammars":
        """Returns the client for the grammar processes.

        The first call starts the process that indexes the vocabulary.
        """
        if self._grammars is None or self._grammars.lost:
            # This is imported late, because an engine that runs no grammar does not need msgspec.
            from pagemill.engine.structured_output.grammars.client import Grammars

            self._grammars = Grammars(self._folder, self._words * 32, self._slots)
        return self._grammars

    def build(self, request: Request) -> list[GrammarState]:
        """Returns a state for each choice, or none if the request is unconstrained. Each state must be closed."""
        has_budget = request.reasoning is not None and request.reasoning.budget is not None
        bad_words = BadWords(request) if request.allowed_mask or request.bad_words else None
        if request.grammar is not None:
            self.poll()  # A cached worker may have ended while the engine was idle.
        elif not (has_budget or bad_words or (request.min_tokens and request.stop_tokens)):
            return []
        states = []
        for _ in range(request.n):
            matcher = None if request.grammar is None else self.grammars().open(request.grammar, request.priority)
            states.append(GrammarState(request, self._token_count, self._words, bad_words, matcher))
        return states

    def add(self, request: Request) -> None:
        self.states.update(enumerate(self.build(request), request.id))

    def advance(self, id: int, tokens: list[int]) -> None:
        self.states[id].advance(tokens)
        if not self.states[id].active:
            self.remove(id)

    def remove(self, id: int) -> None:
        if state := self.states.pop(id, None):
            state.close()

    def bitmasks(self, plan: Plan, launched: Launched, scheduler: Scheduler, overlaps: bool, fail: OnError) -> Masks:
        """Returns the bitmasks of each constrained row that samples. The previous step must have been committed."""
        if not self.states:
            return {}
        rows = plan.decode + plan.prefill
        states = {index: state for index in launched.step.extras if (state := self.states.get(rows[index].sequence.id))}
        for index, state in states.items():
            if index < len(plan.decode) and rows[index].count > 1:
                state.look_ahead(launched.drafts(index))
        if any(state.pending for state in states.values()):
            seconds = scheduler.cost.seconds(load_of(plan)) * (OVERLAPPED_WAIT_SHARE if overlaps else WAIT_SHARE)
            self.wait(states.values(), max(seconds, MIN_WAIT_SECONDS))
        masks = {}
        for index in states:
            sequence = rows[index].sequence
            row_masks = self._masks_of(sequence, fail)
            if not sequence.finished:
                masks[index] = row_masks
                if not row_masks:
                    scheduler.wait_for_bitmask(sequence)
                    self.late.append(sequence)
        return masks

    def late_bitmasks(self, fail: OnError) -> dict[Sequence, RowMasks]:
        """Returns the late bitmasks that have arrived. A sequence that was preempted meanwhile is skipped."""
        self.poll()
        waiting = [each for each in dict.fromkeys(self.late) if each.status is Status.WAITING_FOR_BITMASK]
        arrived = {each: masks for each in waiting if (masks := self._masks_of(each, fail))}
        self.late = [each for each in waiting if each not in arrived and not each.finished]
        return arrived

    def flush(self) -> None:
        if self._grammars:
            self._grammars.flush()

    def poll(self, seconds: float = 0.0) -> None:
        """Receives the masks that have arrived, after waiting up to `seconds` for the first."""
        if self._grammars:
            self._grammars.poll(seconds)
        elif seconds:
            time.sleep(seconds)

    def wait(self, states: Collection[GrammarState], seconds: float) -> None:
        """Blocks until all the states have their masks, or for at most `seconds`."""
        deadline, left = time.monotonic() + seconds, 0.0
        while left >= 0 and any(state.pending for state in states):
            self.poll(left)
            left = deadline - time.monotonic()

    def _masks_of(self, sequence: Sequence, fail: OnError) -> RowMasks:
        try:
            return self.states[sequence.id].masks()
        except RequestError as error:
            fail(sequence.id, error)
            return []
