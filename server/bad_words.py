"""Converts `allowed_token_ids` and `bad_words` for the engine. Rules about single tokens become one bit mask."""

import numpy as np

from pagemill.server.errors import ApiError
from pagemill.server.fields.sampling import Generation
from pagemill.server.text import Text

MAX_BAD_TOKENS = 2**14


def token_filters(body: Generation, text: Text, vocab_size: int) -> tuple[bytes | None, list[list[int]]]:
    """Returns `Request.allowed_mask` and `Request.bad_words`. The caller has checked the allowed ids' range."""
    spellings = _spellings(body.bad_words, text, vocab_size)
    singles, longer = [each[0] for each in spellings if len(each) == 1], [each for each in spellings if len(each) > 1]
    if body.allowed_token_ids is None and not singles:
        return None, longer
    # The mask is padded to whole 32-bit words.
    allowed = np.full(-(-vocab_size // 32) * 32, body.allowed_token_ids is None)
    allowed[body.allowed_token_ids or []] = True
    allowed[min(text.token_count or vocab_size, vocab_size) :] = False
    allowed[singles] = False
    if not allowed.any():
        field = "bad_words" if body.allowed_token_ids is None else "allowed_token_ids"
        raise ApiError(400, f"{field} leaves no token that the model may write.", field)
    return np.packbits(allowed, bitorder="little").tobytes(), longer


def _spellings(words: list[str], text: Text, vocab_size: int) -> list[list[int]]:
    """Tokenises each word with and without a leading space, since the two have different tokens."""
    found: list[list[int]] = []
    count = 0
    for spelling in dict.fromkeys(space + (word.lstrip(" ") or word) for word in words for space in ("", " ")):
        tokens = text.tokenizer.encode(spelling, MAX_BAD_TOKENS)
        count += len(tokens)
        if count > MAX_BAD_TOKENS:
            message = f"bad_words may have {MAX_BAD_TOKENS:,} tokens in all, each word with and without a space."
            raise ApiError(400, message, "bad_words")
        if tokens and max(tokens) < vocab_size:
            found.append(tokens)
    return found
