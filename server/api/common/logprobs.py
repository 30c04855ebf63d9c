"""Formats logprobs for chat completions, for completions, and for vLLM's `prompt_logprobs`."""

from collections.abc import Callable, Sequence
from typing import Any

from pagemill.engine.ipc.messages import Logprob
from pagemill.server.text.tokenizer import Detokenizer, Tokenizer

# JSON has no infinity, so OpenAI reports this as the lowest logprob.
FLOOR = -9999.0


# A label function gives the text by which logprobs name a token id.
Label = Callable[[int], str]


def id_label(token: int) -> str:
    return f"token_id:{token}"


def chat_logprobs(tokenizer: Tokenizer, label: Label, tokens: list[int], logprobs: list[Logprob]) -> dict[str, Any]:
    def entry(token: int, value: float) -> dict[str, Any]:
        return {"token": label(token), "logprob": max(value, FLOOR), "bytes": list(tokenizer.bytes_of(token))}

    content = [
        entry(token, logprob.value) | {"top_logprobs": list(map(entry, logprob.top_tokens, logprob.top_values))}
        for token, logprob in zip(tokens, logprobs)
    ]
    return {"content": content, "refusal": None}


class CompletionLogprobs:
    """Formats the logprobs of one choice, and tracks the offset at which each token starts in the text."""

    def __init__(self, tokenizer: Tokenizer, label: Label, hidden: frozenset[int], echoed: int, output: int) -> None:
        """`echoed` and `output` are the numbers of alternatives for a prompt's tokens and for generated ones."""
        self._label = label
        self._detokenizer = Detokenizer(tokenizer)
        self._hidden = hidden
        self._echoed_count, self._output_count = echoed, output
        self._offset = 0

    def next(self, tokens: list[int], logprobs: Sequence[Logprob | None], echoed: int) -> dict[str, Any]:
        """Formats the next tokens. The first `echoed` are the prompt's, whose special tokens are always shown."""
        offsets, tops = [], []
        for index, token in enumerate(tokens):
            offsets.append(self._offset)
            logprob, count = logprobs[index], self._echoed_count if index < echoed else self._output_count
            tops.append(logprob and self._top(token, logprob, count))
            if index < echoed or token not in self._hidden:
                self._offset += len(self._detokenizer.push(token))
        return {
            "tokens": list(map(self._label, tokens)),
            "token_logprobs": [logprob and max(logprob.value, FLOOR) for logprob in logprobs],
            "top_logprobs": tops,
            "text_offset": offsets,
        }

    def _top(self, token: int, logprob: Logprob, alternatives: int) -> dict[str, float]:
        top: dict[str, float] = {}
        for each, value in _top_and_actual(token, logprob, alternatives):
            top.setdefault(self._label(each), max(value, FLOOR))
        return top


def prompt_logprobs(tokenizer: Tokenizer, prompt: list[int], logprobs: list[Logprob], alternatives: int) -> list[Any]:
    def position(token: int, logprob: Logprob) -> dict[int, Any]:
        entries: dict[int, Any] = {}
        top_count = min(alternatives, len(logprob.top_tokens))
        for rank, (each, value) in enumerate(_top_and_actual(token, logprob, alternatives), 1):
            entry = {"logprob": max(value, FLOOR), "rank": rank if rank <= top_count else logprob.rank}
            entries.setdefault(each, entry | {"decoded_token": tokenizer.label(each)})
        return entries

    return [None, *map(position, prompt[1:], logprobs)]


def _top_and_actual(token: int, logprob: Logprob, alternatives: int) -> list[tuple[int, float]]:
    return [*zip(logprob.top_tokens[:alternatives], logprob.top_values), (token, logprob.value)]
