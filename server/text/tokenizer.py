"""Converts text to token ids, and token ids back to text."""

import codecs
import copy
import functools
import re
import secrets
from collections.abc import Iterable
from typing import Any

import tokenizers
from tokenizers import AddedToken, normalizers

from pagemill.engine.checkpoint.vocabulary import byte_reader
from pagemill.server.errors import ApiError

# A prompt that averages more characters per token than this counts as too long. Prose has about 4.
MAX_CHARACTERS_PER_TOKEN = 32
# No text may be longer, because the tokenizer's regex engine fails on a word of ten million characters.
MAX_CHARACTERS = 2**23
# A long text is first counted in slices of _SLICE characters, and always if it has more than _COUNTED_ABOVE.
_SLICE, _COUNTED_ABOVE = 2**17, 2**20


class TooLong(Exception):
    """A text has more tokens than its limit. It was not tokenised to its end."""


class Tokenizer:
    """Wraps a Hugging Face tokenizer. It is thread-safe, and releases the GIL while it encodes."""

    def __init__(self, backend: tokenizers.Tokenizer | None) -> None:
        """Without a backend, every token reads as empty and no text can be encoded."""
        self.present = backend is not None
        self._backend = backend = backend or tokenizers.Tokenizer(tokenizers.models.BPE())
        added = backend.get_added_tokens_decoder()
        self.added = {token.content: number for number, token in added.items()}
        self.special = frozenset(number for number, token in added.items() if token.special)
        self.bytes_of = functools.cache(byte_reader(backend))
        # A SentencePiece model starts a text with a space that is not part of it.
        self.pads_start = backend.decoder is not None and backend.decoder.decode(["▁a"]) == "a"

        # The tokenizer looks for special tokens before it normalises the text. `escape` puts this mark inside a special
        # token's text to hide it from that search. The normaliser then removes the mark, so the text is tokenised like
        # any other.
        self._mark = f"x{secrets.token_hex(8)}"
        unmark = normalizers.Replace(self._mark, "")
        backend.normalizer = normalizers.Sequence([unmark, backend.normalizer]) if backend.normalizer else unmark
        for token in added.values():
            if token.special and token.normalized:
                raw = AddedToken(
                    token.content, lstrip=token.lstrip, rstrip=token.rstrip, special=True, normalized=False
                )
                backend.add_special_tokens([raw])
        self._reserved: frozenset[int] = frozenset()
        self._reserved_text = re.compile("(?!)")

    def reserving(self, tokens: Iterable[int]) -> "Tokenizer":
        """Returns a copy whose `escape` also covers the special tokens among `tokens`."""
        other = copy.copy(self)
        other._reserved = self._reserved | self.special.intersection(tokens)
        patterns = [self._pattern(text) for text, number in self.added.items() if number in other._reserved]
        other._reserved_text = re.compile("|".join(patterns) or "(?!)")
        return other

    def _pattern(self, token: str) -> str:
        """Returns a regex for a token without its last character, which a template may supply, as in `<function=NAME>`.

        It does not match another token with the same start, so `<s>` leaves `<schema>` alone.
        """
        stem = token[: max(2, len(token) - 1)]
        alike = [text[len(stem) :] for text in self.added if text.startswith(stem) and not text.startswith(token)]
        return re.escape(stem) + "".join(f"(?!{re.escape(rest)})" for rest in alike if rest)

    def encode(self, text: str, limit: int, add_special_tokens: bool = False) -> list[int]:
        """Raises TooLong for a text far beyond `limit` tokens, which bounds the work. A few more may be returned."""
        if not self.present:
            raise ApiError(400, "This model has no tokenizer. Send token ids to /v1/completions.", "prompt")
        if len(text) > min(limit * MAX_CHARACTERS_PER_TOKEN, MAX_CHARACTERS):
            raise TooLong
        # Encoding takes hundreds of bytes per token, so a long text is first counted in slices.
        if len(text) > max(_SLICE, min(6 * limit, _COUNTED_ABOVE)):
            count = 0
            for start in range(0, len(text), _SLICE):
                # Slicing may add a few tokens at each cut.
                count += len(self._encode(text[start : start + _SLICE], False)) - 16
                if count > limit:
                    raise TooLong
        return self._encode(text, add_special_tokens)

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        try:
            return self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        # A Rust panic does not derive from Exception, and its class cannot be imported.
        except BaseException as error:
            if type(error).__name__ not in ("PanicException", "Exception"):
                raise
            raise ApiError(400, f"The model's tokenizer cannot read this text: {str(error)[:200]}", "prompt") from None

    def escape(self, value: Any) -> Any:
        """Returns a copy of a JSON value in which no string will encode as a reserved token."""
        if isinstance(value, str):
            return self._reserved_text.sub(lambda match: match[0][0] + self._mark + match[0][1:], value)
        if isinstance(value, list):
            return [self.escape(item) for item in value]
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        return value

    def decode(self, tokens: Iterable[int]) -> str:
        text = b"".join(map(self.bytes_of, tokens)).decode(errors="replace")
        return text.removeprefix(" ") if self.pads_start else text

    def decoded_bytes(self, tokens: Iterable[int]) -> int:
        return sum(map(len, map(self.bytes_of, tokens)))

    def label(self, token: int) -> str:
        """Returns a token's name in logprobs. A partial UTF-8 character is written as bytes, as OpenAI does."""
        spelling = self.bytes_of(token)
        try:
            return spelling.decode() or f"token_id:{token}"
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)


class Detokenizer:
    """Decodes one sequence a token at a time. The bytes of an unfinished character wait for the rest."""

    def __init__(self, tokenizer: Tokenizer, hidden: frozenset[int] = frozenset(), at_start: bool = False) -> None:
        self._bytes_of = tokenizer.bytes_of
        self._hidden = hidden
        self._padded = at_start and tokenizer.pads_start
        self._pending = b""

    def push(self, token: int) -> str:
        if token in self._hidden:
            return ""
        data = self._pending + self._bytes_of(token)
        if self._padded:
            data, self._padded = data.removeprefix(b" "), False
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._pending = data[used:]
        return text

    def flush(self) -> str:
        text, self._pending = self._pending.decode(errors="replace"), b""
        return text
