"""Computes a sequence's allowed next tokens from its grammar, bad words, `min_tokens` and reasoning budget."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from pagemill.engine.errors import RequestError
from pagemill.engine.ipc.messages import Request
from pagemill.engine.runner.inputs import RowMasks
from pagemill.engine.structured_output.bad_words import NO_MATCHES, BadWords

if TYPE_CHECKING:
    from pagemill.engine.structured_output.grammars.client import Matcher
    from pagemill.engine.structured_output.grammars.protocol import Mask


class _Progress(NamedTuple):
    """The state of the constraints after some output tokens."""

    num_tokens: int
    num_parsed: int  # The grammar has consumed this many of the tokens. It does not see the reasoning.
    in_reasoning: bool
    forced: tuple[int, ...]  # These tokens, which close the reasoning, must come next.
    bad_word_matches: np.ndarray = NO_MATCHES


class GrammarState:
    """Tracks the constraints on one sequence's output.

    Nothing here blocks: a grammar's masks are requested, and arrive when the manager polls.
    """

    def __init__(
        self, request: Request, token_count: int, words: int, bad_words: BadWords | None, matcher: "Matcher | None"
    ) -> None:
        self._request, self._bad_words, self._matcher = request, bad_words, matcher
        self._stops, self._others = _stop_masks(tuple(request.stop_tokens), token_count, words)
        self._progress = self._apply_budget(_Progress(0, 0, request.reasoning is not None, ()))
        self._after_drafts: list[_Progress] = []

    @property
    def active(self) -> bool:
        """Becomes False, and stays so, once no later token can be constrained."""
        progress, reasoning = self._progress, self._request.reasoning
        if self._matcher or self._bad_words or progress.forced or progress.num_tokens < self._request.min_tokens:
            return True
        return progress.in_reasoning and reasoning is not None and reasoning.budget is not None

    @property
    def pending(self) -> bool:
        return self._matcher is not None and self._matcher.pending

    def ready(self) -> bool:
        """Returns whether the next token's mask has arrived. Raises RequestError if it never will."""
        return self._matcher is None or self._matcher.mask() is not None

    def advance(self, tokens: Sequence[int]) -> None:
        steps, parsed = self._walk(tokens)
        self._after_drafts = []
        if steps:
            self._progress = steps[-1]
        if self._matcher and parsed:
            self._matcher.consume(parsed)

    def look_ahead(self, drafts: Sequence[int]) -> None:
        """Makes the next call of `masks` also return the mask after each of these draft tokens."""
        self._after_drafts, parsed = self._walk(drafts)
        if self._matcher and parsed:
            self._matcher.peek(parsed)

    def masks(self) -> RowMasks:
        """Returns the masks that have arrived, for the next token and after each draft. Raises RequestError."""
        steps = [self._progress, *self._after_drafts]
        self._after_drafts = []
        grammar_masks: list[Mask | None] = [None] * len(steps)
        if self._matcher:
            first = self._matcher.mask()
            if first is None:
                return []
            grammar_masks = [first, *self._matcher.peeked]
        masks = []
        for progress in steps:
            index = progress.num_parsed - self._progress.num_parsed
            if index >= len(grammar_masks):
                break
            mask = self._mask(progress, grammar_masks[index])
            if mask is not None and not mask.any():
                break
            masks.append(mask)
        if masks:
            return masks
        if self._bad_words:
            message = "The reply came to a place where allowed_token_ids or bad_words leave no token."
            raise RequestError("request", message)
        raise RequestError("grammar", "it allows no next token.")

    def close(self) -> None:
        if self._matcher:
            self._matcher.close()

    def _mask(self, progress: _Progress, grammar: "Mask | None") -> np.ndarray | None:
        if progress.forced:
            return _mask_of(progress.forced[:1], len(self._stops))
        mask = self._mask_without_bad_words(progress, grammar)
        if self._bad_words is None:
            return mask
        mask = self._bad_words.restrict(self._others | self._stops if mask is None else mask, progress.bad_word_matches)
        # With no token left, the output stops, unless a grammar forbids it to end here.
        return mask if mask.any() or (grammar and not grammar.accepting) else self._stops

    def _mask_without_bad_words(self, progress: _Progress, grammar: "Mask | None") -> np.ndarray | None:
        too_short = progress.num_tokens < self._request.min_tokens
        if grammar is None:
            return self._others if too_short else None
        if progress.in_reasoning:  # Stopping here would leave the answer empty, which the grammar must accept.
            return self._others if too_short or not grammar.accepting else None
        allowed = np.frombuffer(grammar.bits, np.int32, len(self._stops)) & self._others
        if grammar.accepting and not (too_short and allowed.any()):
            allowed |= self._stops
        return allowed

    def _walk(self, tokens: Sequence[int]) -> tuple[list[_Progress], list[int]]:
        """Returns the progress after each token up to a stop token, and the tokens that the grammar must consume."""
        progress, reasoning, steps, parsed = self._progress, self._request.reasoning, [], []
        for token in tokens:
            if token in self._request.stop_tokens:
                break
            num_tokens, num_parsed, in_reasoning, forced, matches = progress
            if forced:
                forced = forced[1:]
            elif not in_reasoning:
                parsed.append(token)
                num_parsed += 1
            elif reasoning and token == reasoning.end_token:
                in_reasoning = False
                forced = tuple(reasoning.closing[reasoning.closing.index(token) + 1 :]) if self._matcher else ()
            if self._bad_words:
                matches = self._bad_words.advance(matches, token)
            progress = self._apply_budget(_Progress(num_tokens + 1, num_parsed, in_reasoning, forced, matches))
            steps.append(progress)
        return steps, parsed

    def _apply_budget(self, progress: _Progress) -> _Progress:
        reasoning = self._request.reasoning
        if reasoning is None or reasoning.budget is None:
            return progress
        if progress.in_reasoning and progress.num_tokens >= reasoning.budget:
            return progress._replace(in_reasoning=False, forced=tuple(reasoning.closing))
        return progress


@lru_cache(16)  # This cache pays off because all prompts of one API request have the same stop tokens.
def _stop_masks(stop_tokens: tuple[int, ...], token_count: int, words: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the bitmask of the stop tokens, and that of all other tokens, leaving out the vocabulary's padding."""
    real = np.packbits(np.arange(words * 32) < token_count, bitorder="little").view(np.int32)
    stops = _mask_of(stop_tokens, words)
    return stops & real, ~stops & real


def _mask_of(tokens: Iterable[int], words: int) -> np.ndarray:
    mask = np.zeros(words, np.uint32)
    for token in tokens:
        mask[token // 32] |= np.uint32(1 << token % 32)
    return mask.view(np.int32)
