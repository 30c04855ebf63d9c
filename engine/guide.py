"""Which tokens a sequence may take next: `min_tokens`, the thinking budget and the grammar, as one bit mask."""

from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from threading import Lock
from typing import TYPE_CHECKING

import numpy as np

from pagemill.engine.messages import Request

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

COMPILING_THREADS = 4


class Guide:
    """Follows one sequence. `advance` and `mask` raise ValueError if its grammar cannot go on."""

    def __init__(self, request: Request, stops: np.ndarray, matcher: "LLMatcher | None" = None) -> None:
        self._request = request
        self._stops = stops  # the mask of the stop tokens alone
        self._matcher = matcher
        self._count = 0
        self._thought = request.thought  # None once it has ended
        self._forced: list[int] = []
        self._close_spent_thought()

    @property
    def active(self) -> bool:
        """False for good once no mask will follow."""
        budgeted = self._thought is not None and self._thought.budget is not None
        return self._matcher is not None or budgeted or bool(self._forced) or self._count < self._request.min_tokens

    def advance(self, token: int) -> None:
        self._count += 1
        thought = self._thought
        if self._forced:
            del self._forced[0]
        elif thought is None:
            if self._matcher and token not in self._request.stop_tokens and not self._matcher.consume_token(token):
                raise _failure(self._matcher)
        elif token == thought.end_token:
            self._thought = None
            if self._matcher:
                self._forced = thought.closing[thought.closing.index(token) + 1 :]
        else:
            self._close_spent_thought()

    def mask(self) -> np.ndarray | None:
        """int32[ceil(vocab_size / 32)], in which bit t % 32 of word t // 32 allows token t. None allows all."""
        if self._forced:
            return _mask_of(self._forced[:1], len(self._stops))
        early = self._count < self._request.min_tokens
        matcher = self._matcher
        if matcher is None:
            return ~self._stops if early else None
        if self._thought is not None:  # a reply that ended here would have an empty answer
            return ~self._stops if early or not matcher.is_accepting() else None
        allowed = np.frombuffer(matcher.compute_bitmask(), np.int32, len(self._stops)) & ~self._stops
        if matcher.is_error():
            raise _failure(matcher)
        if matcher.is_accepting() and not (early and allowed.any()):
            allowed |= self._stops
        if not allowed.any():
            raise ValueError("The grammar allows no next token.")
        return allowed

    def _close_spent_thought(self) -> None:
        thought = self._thought
        if thought is not None and thought.budget is not None and self._count >= thought.budget:
            self._thought, self._forced = None, list(thought.closing)


class Guides:
    """Makes the guides of an engine's requests."""

    def __init__(self, folder: str, vocab_size: int) -> None:
        self._folder = Path(folder)
        self._words = -(-vocab_size // 32)
        self._threads = ThreadPoolExecutor(COMPILING_THREADS, "grammar")
        self._lock = Lock()
        self._tokenizer: LLTokenizer | None = None

    def build(self, request: Request) -> Future[list[Guide]] | None:
        """One guide for each choice, or None if the request needs none."""
        if request.grammar is not None:
            return self._threads.submit(self._compile, request, request.grammar)
        budgeted = request.thought is not None and request.thought.budget is not None
        if not budgeted and not (request.min_tokens and request.stop_tokens):
            return None
        stops = _mask_of(request.stop_tokens, self._words)
        ready: Future[list[Guide]] = Future()
        ready.set_result([Guide(request, stops) for _ in range(request.n)])
        return ready

    def _compile(self, request: Request, grammar: str) -> list[Guide]:
        from llguidance import LLMatcher, LLParserLimits

        with self._lock:
            if self._tokenizer is None:
                self._tokenizer = _grammar_tokenizer(self._folder, self._words * 32)
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        matcher.compute_bitmask()  # the first mask builds the lexer, so it is the slow one
        if matcher.is_error():
            raise _failure(matcher)
        stops = _mask_of(request.stop_tokens, self._words)
        return [Guide(request, stops, matcher.deep_copy()) for _ in range(request.n)]


def _grammar_tokenizer(folder: Path, size: int) -> "LLTokenizer":
    """Only tokens marked special are hidden from grammars, so `<tool_call>` is matched as the text that it spells."""
    from llguidance import LLTokenizer, TokenizerWrapper

    from pagemill.engine.vocabulary import byte_reader, read_tokenizer

    tokenizer = read_tokenizer(folder)
    if tokenizer is None:
        raise ValueError("A grammar needs a tokenizer, and this model has none.")
    tokenizer.encode_special_tokens = True
    encode, bytes_of = tokenizer.encode, byte_reader(tokenizer)
    added = tokenizer.get_added_tokens_decoder()

    class Vocabulary:
        # Each request has its own stop tokens, so llguidance gets an end token that lies beyond the mask.
        tokens = (*map(bytes_of, range(size)), b"<end>")
        eos_token_id, bos_token_id = size, None
        special_token_ids = (*(number for number, token in added.items() if token.special and number < size), size)

        def __call__(self, text: str) -> list[int]:
            """Spells what a grammar forces. A tokenizer may add a space or normalise, but these bytes must be exact."""
            ids = encode(text, add_special_tokens=False).ids
            if b"".join(self.tokens[token] for token in ids) == text.encode():
                return ids
            return [single_bytes[byte] for byte in text.encode() if byte in single_bytes]

    single_bytes = {spelling[0]: token for token, spelling in enumerate(Vocabulary.tokens) if len(spelling) == 1}
    return LLTokenizer(TokenizerWrapper(Vocabulary()))


def _mask_of(tokens: list[int], words: int) -> np.ndarray:
    mask = np.zeros(words, np.uint32)
    for token in tokens:
        mask[token // 32] |= np.uint32(1 << token % 32)
    return mask.view(np.int32)


def _failure(matcher: "LLMatcher") -> ValueError:
    return ValueError(f"The grammar cannot be followed: {matcher.get_error().strip().splitlines()[0]}")
