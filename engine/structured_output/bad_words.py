"""Applies a request's `allowed_token_ids` and `bad_words` to a token bitmask."""

import numpy as np

from pagemill.engine.ipc.messages import Request

SEPARATOR = -1
NO_MATCHES = np.zeros(0, np.intp)


class BadWords:
    """Stores all of a request's bad words in one array, with a separator after each.

    A partial match is the index, in that array, of the token that would continue a word. So each output token costs at
    most one pass over the words, however they overlap.
    """

    def __init__(self, request: Request) -> None:
        self._allowed = None if request.allowed_mask is None else np.frombuffer(request.allowed_mask, np.int32)
        self._tokens = np.array([token for word in request.bad_words for token in (*word, SEPARATOR)], np.int32)
        self._starts = np.flatnonzero(np.roll(self._tokens, 1) == SEPARATOR)
        self._is_last = np.roll(self._tokens, -1) == SEPARATOR

    def advance(self, matches: np.ndarray, token: int) -> np.ndarray:
        indices = np.concatenate((matches, self._starts))
        return indices[self._tokens[indices] == token] + 1

    def restrict(self, mask: np.ndarray, matches: np.ndarray) -> np.ndarray:
        mask = mask.copy() if self._allowed is None else mask & self._allowed
        banned = self._tokens[matches[self._is_last[matches]]]
        np.bitwise_and.at(mask, banned >> 5, ~(np.int32(1) << (banned & 31)))
        return mask
