"""`allowed_token_ids` and `bad_words`, as what they take out of a mask."""

import numpy as np

from pagemill.engine.ipc.messages import Request

GAP = -1
NOTHING_BEGUN = np.zeros(0, np.intp)


class BadWords:
    """Of one request. All its bad words lie in one array, with a gap after each.

    What a reply has `begun` is the places in that array of the tokens that would go on with a word. So a token costs
    one pass over the words at most, however they overlap.
    """

    def __init__(self, request: Request) -> None:
        self._allowed = None if request.allowed_mask is None else np.frombuffer(request.allowed_mask, np.int32)
        self._tokens = np.array([token for word in request.bad_words for token in (*word, GAP)], np.int32)
        self._starts = np.flatnonzero(np.roll(self._tokens, 1) == GAP)
        self._is_last = np.roll(self._tokens, -1) == GAP

    def after(self, begun: np.ndarray, token: int) -> np.ndarray:
        places = np.concatenate((begun, self._starts))
        return places[self._tokens[places] == token] + 1

    def narrowed(self, mask: np.ndarray, begun: np.ndarray) -> np.ndarray:
        mask = mask.copy() if self._allowed is None else mask & self._allowed
        banned = self._tokens[begun[self._is_last[begun]]]
        np.bitwise_and.at(mask, banned >> 5, ~(np.int32(1) << (banned & 31)))
        return mask
