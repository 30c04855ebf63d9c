"""Finds the point at which a reply starts to loop, for the field `repetition_detection`."""

import numpy as np

from pagemill.server.fields.sampling import RepetitionDetection


class RepetitionDetector:
    """Checks one token at a time, at a cost that depends on neither the reply's length nor `min_count`."""

    def __init__(self, params: RepetitionDetection) -> None:
        self._min_size = max(params.min_pattern_size, 1)
        sizes = np.arange(self._min_size, params.max_pattern_size + 1, dtype=np.int64)
        self._recent = np.full(params.max_pattern_size, -1, np.int32)  # The newest token comes first.
        # For each pattern size, this counts the last tokens that equal the token one pattern earlier.
        self._matches = np.zeros(len(sizes), np.int32)
        self._needed = sizes * (params.min_count - 1)

    def push(self, token: int) -> bool:
        """Returns whether the tokens so far end with `min_count` copies of one pattern."""
        self._matches = (self._matches + 1) * (self._recent[self._min_size - 1 :] == token)
        self._recent[1:] = self._recent[:-1]
        self._recent[0] = token
        return bool((self._matches >= self._needed).any())
