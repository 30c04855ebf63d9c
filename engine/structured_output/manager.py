"""Which tokens a sequence may take next: `min_tokens`, the thinking budget, bans and the grammar, as bit masks."""

import time
from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from pagemill.engine.errors import RequestError
from pagemill.engine.ipc.messages import Request
from pagemill.engine.runner.inputs import RowMasks
from pagemill.engine.structured_output.bad_words import NOTHING_BEGUN, BadWords

if TYPE_CHECKING:
    from pagemill.engine.structured_output.grammars.client import Grammars, Matcher
    from pagemill.engine.structured_output.grammars.protocol import Mask


class _Place(NamedTuple):
    """How far a reply has come."""

    tokens: int
    parsed: int  # of those tokens, by the grammar
    thinking: bool
    forced: tuple[int, ...]  # what is left of the thought's closing
    begun: np.ndarray = NOTHING_BEGUN  # of the bad words


class GrammarState:
    """Follows one sequence. Nothing here waits: a grammar's masks are asked for, and come in `StructuredOutputManager.poll`."""

    def __init__(
        self, request: Request, stops: np.ndarray, others: np.ndarray, bans: BadWords | None, matcher: "Matcher | None"
    ) -> None:
        self._request, self._bans, self._matcher = request, bans, matcher
        self._stops, self._others = stops, others  # the masks of the stop tokens, and of all other real tokens
        self._place = self._closed_if_spent(_Place(0, 0, request.reasoning is not None, ()))
        self._ahead: list[_Place] = []  # after each draft

    @property
    def active(self) -> bool:
        """False for good once no mask will follow."""
        place, thought = self._place, self._request.reasoning
        budgeted = place.thinking and thought is not None and thought.budget is not None
        return bool(self._matcher or self._bans or budgeted or place.forced) or place.tokens < self._request.min_tokens

    @property
    def pending(self) -> bool:
        return self._matcher is not None and self._matcher.pending

    def ready(self) -> bool:
        """Whether the next token's mask is here. Raises RequestError if it will never come."""
        return self._matcher is None or self._matcher.mask() is not None

    def advance(self, tokens: Sequence[int]) -> None:
        places, parsed = self._walk(tokens)
        self._place, self._ahead = places[-1] if places else self._place, []
        if self._matcher and parsed:
            self._matcher.consume(parsed)

    def look_ahead(self, drafts: Sequence[int]) -> None:
        """The next call of `masks` is for a row with these drafts."""
        self._ahead, parsed = self._walk(drafts)
        if self._matcher and parsed:
            self._matcher.peek(parsed)

    def masks(self) -> RowMasks:
        """For the next token and after each draft, as far as they have come: perhaps none. Raises RequestError."""
        matcher, places, self._ahead = self._matcher, [self._place, *self._ahead], []
        known: list[Mask | None] = [None] * len(places)
        if matcher:
            if (first := matcher.mask()) is None:
                return []
            known = [first, *matcher.peeked]
        masks = []
        for place in places:
            if (index := place.parsed - self._place.parsed) >= len(known):
                break
            if (mask := self._mask(place, known[index])) is not None and not mask.any():
                break
            masks.append(mask)
        if not masks and self._bans:
            raise RequestError(
                "request", "The reply came to a place where allowed_token_ids or bad_words leave no token."
            )
        if not masks:
            raise RequestError("grammar", "it allows no next token.")
        return masks

    def close(self) -> None:
        if self._matcher:
            self._matcher.close()

    def _mask(self, place: _Place, grammar: "Mask | None") -> np.ndarray | None:
        if place.forced:
            return _mask_of(place.forced[:1], len(self._stops))
        mask = self._before_bans(place, grammar)
        if self._bans is None:
            return mask
        mask = self._bans.narrowed(self._others | self._stops if mask is None else mask, place.begun)
        return mask if mask.any() or (grammar and not grammar.accepting) else self._stops

    def _before_bans(self, place: _Place, grammar: "Mask | None") -> np.ndarray | None:
        early = place.tokens < self._request.min_tokens
        if grammar is None:
            return self._others if early else None
        if place.thinking:  # a reply that ended here would have an empty answer
            return self._others if early or not grammar.accepting else None
        allowed = np.frombuffer(grammar.bits, np.int32, len(self._stops)) & self._others
        if grammar.accepting and not (early and allowed.any()):
            allowed |= self._stops
        return allowed

    def _walk(self, tokens: Sequence[int]) -> tuple[list[_Place], list[int]]:
        """The place after each token up to a stop token, and those of them that the grammar has to parse."""
        place, thought, places, parsed = self._place, self._request.reasoning, [], []
        for token in tokens:
            if token in self._request.stop_tokens:
                break
            count, done, thinking, forced, begun = place
            if forced:
                forced = forced[1:]
            elif not thinking:
                parsed.append(token)
                done += 1
            elif thought and token == thought.end_token:
                thinking = False
                forced = tuple(thought.closing[thought.closing.index(token) + 1 :]) if self._matcher else ()
            if self._bans:
                begun = self._bans.after(begun, token)
            places.append(place := self._closed_if_spent(_Place(count + 1, done, thinking, forced, begun)))
        return places, parsed

    def _closed_if_spent(self, place: _Place) -> _Place:
        thought = self._request.reasoning
        if place.thinking and thought and thought.budget is not None and place.tokens >= thought.budget:
            return place._replace(thinking=False, forced=tuple(thought.closing))
        return place


class StructuredOutputManager:
    """Makes the guides of an engine's requests, and carries their traffic with the grammar processes."""

    def __init__(self, folder: str, vocab_size: int, token_count: int, slots: int) -> None:
        self._folder, self._token_count, self._slots = folder, token_count, slots
        self._words = -(-vocab_size // 32)
        self._grammars: Grammars | None = None

    @property
    def sending(self) -> bool:
        return self._grammars is not None and self._grammars.sending

    def grammars(self) -> "Grammars":
        """The first call starts to index the vocabulary, in another process."""
        if self._grammars is None or self._grammars.lost:
            from pagemill.engine.structured_output.grammars.client import (
                Grammars,  # an engine without grammars needs no msgspec
            )

            self._grammars = Grammars(self._folder, self._words * 32, self._slots)
        return self._grammars

    def build(self, request: Request) -> list[GrammarState]:
        """One guide for each choice, or none if the request needs none. Each must be closed."""
        grammar, budgeted = request.grammar, request.reasoning is not None and request.reasoning.budget is not None
        bans = BadWords(request) if request.allowed_mask or request.bad_words else None
        if grammar is None and not budgeted and not bans and not (request.min_tokens and request.stop_tokens):
            return []
        masks = _stop_masks(tuple(request.stop_tokens), self._token_count, self._words)
        if grammar is None:
            return [GrammarState(request, *masks, bans, None) for _ in range(request.n)]
        self.poll()  # a cached worker may have ended while the engine was idle
        return [
            GrammarState(request, *masks, bans, self.grammars().open(grammar, request.priority))
            for _ in range(request.n)
        ]

    def flush(self) -> None:
        if self._grammars:
            self._grammars.flush()

    def poll(self, seconds: float = 0.0) -> None:
        """Takes in the masks that have come, after waiting up to `seconds` for the first."""
        if self._grammars:
            self._grammars.poll(seconds)
        elif seconds:
            time.sleep(seconds)

    def wait(self, guides: Collection[GrammarState], seconds: float) -> None:
        """Until they all have their masks, or for that long."""
        deadline, left = time.monotonic() + seconds, 0.0
        while left >= 0 and any(guide.pending for guide in guides):
            self.poll(left)
            left = deadline - time.monotonic()


@lru_cache(16)  # the prompts of one call share theirs
def _stop_masks(stop_tokens: tuple[int, ...], token_count: int, words: int) -> tuple[np.ndarray, np.ndarray]:
    real = np.packbits(np.arange(words * 32) < token_count, bitorder="little").view(np.int32)
    stops = _mask_of(stop_tokens, words)
    return stops & real, ~stops & real


def _mask_of(tokens: Iterable[int], words: int) -> np.ndarray:
    mask = np.zeros(words, np.uint32)
    for token in tokens:
        mask[token // 32] |= np.uint32(1 << token % 32)
    return mask.view(np.int32)
