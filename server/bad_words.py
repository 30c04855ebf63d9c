"""`allowed_token_ids` and `bad_words`, in the engine's form. Whatever concerns a single token becomes one bit mask."""

from pagemill.server.errors import ApiError
from pagemill.server.fields.base import MAX_BAD_TOKENS
from pagemill.server.fields.sampling import Generation
from pagemill.server.text import Text


def bans_of(body: Generation, text: Text, vocab_size: int) -> tuple[bytes | None, list[list[int]]]:
    """`Request.allowed_mask` and `Request.bad_words`. The allowed ids are known to be in the vocabulary."""
    spellings = _spellings(body.bad_words, text, vocab_size)
    singles, longer = [each[0] for each in spellings if len(each) == 1], [each for each in spellings if len(each) > 1]
    if body.allowed_token_ids is None and not singles:
        return None, longer
    size = -(-vocab_size // 32) * 4
    mask = (1 << min(text.token_count or vocab_size, vocab_size)) - 1
    if body.allowed_token_ids is not None:
        mask &= _bits(body.allowed_token_ids, size)
    mask &= ~_bits(singles, size)
    if not mask:
        field = "bad_words" if body.allowed_token_ids is None else "allowed_token_ids"
        raise ApiError(400, f"{field} leaves no token that the model may write.", field)
    return mask.to_bytes(size, "little"), longer


def _spellings(words: list[str], text: Text, vocab_size: int) -> list[list[int]]:
    """A word has other tokens after a space."""
    found: list[list[int]] = []
    count = 0
    for spelling in dict.fromkeys(space + (word.lstrip(" ") or word) for word in words for space in ("", " ")):
        tokens = text.tokenizer.encode(spelling, MAX_BAD_TOKENS)
        if (count := count + len(tokens)) > MAX_BAD_TOKENS:
            message = f"bad_words may have {MAX_BAD_TOKENS:,} tokens in all, each word with and without a space."
            raise ApiError(400, message, "bad_words")
        if tokens and max(tokens) < vocab_size:
            found.append(tokens)
    return found


def _bits(tokens: list[int], size: int) -> int:
    bits = bytearray(size)
    for token in tokens:
        bits[token >> 3] |= 1 << (token & 7)
    return int.from_bytes(bits, "little")
