"""Generation without HTTP."""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from pagemill.engine.checkpoint import hub
from pagemill.engine.engine import Engine
from pagemill.engine.errors import StartupError
from pagemill.engine.options import EngineOptions
from pagemill.server.errors import ApiError
from pagemill.server.fields.base import Body, parse
from pagemill.server.protocol.chat import ChatBody
from pagemill.server.protocol.completions import CompletionBody
from pagemill.server.reply import Delta, Reply, message
from pagemill.server.settings import Settings
from pagemill.server.submission import Builder, Submission, chat_submission, completion_submission
from pagemill.server.text import load_text

_OPTIONS = {field.name for field in dataclasses.fields(EngineOptions)} & Settings.model_fields.keys() | {
    "revision",
    "chat_template",
    "default_chat_template_kwargs",
    "override_generation_config",
}
# Fields that only shape an HTTP reply.
_HTTP_FIELDS = {"model", "stream", "stream_options", "echo", "prompt_logprobs", "top_logprobs", "return_token_ids"}


@dataclass(frozen=True)
class Result:
    text: str  # the answer, without the thought and the tool calls
    message: dict[str, Any]  # the whole reply as an assistant's message, to be appended to a conversation
    finish_reason: str
    token_ids: list[int]
    logprobs: list[float]  # of each of those tokens, if asked for


class LLM:
    """A model in this process. Options are `pagemill serve`'s flags, and fields are the routes'. Not thread-safe."""

    def __init__(self, model: str, **options: Any) -> None:
        _refuse_unknown(options.keys() - _OPTIONS)
        settings = Settings(**options)
        try:
            folder = hub.fetch(str(model), settings.revision, settings.load_format != "dummy")
            self._text = load_text(folder, settings)
            self._engine = Engine(settings.engine_options(folder, self._text.token_count))
        except StartupError as error:
            raise ValueError(str(error)) from None
        self._next_id = 0

    def generate(self, prompts: Iterable[str | list[int]], **fields: Any) -> list[Result]:
        """Continues each text, or list of token ids. Gives `n` results for each, in order."""
        prompts = _listed(prompts, int, "prompts is a list of texts or of token-id lists")
        return self._run(CompletionBody, completion_submission, [{"prompt": [prompt]} for prompt in prompts], fields)

    def chat(self, conversations: Iterable[list[dict[str, Any]]], **fields: Any) -> list[Result]:
        """Answers each list of messages. Gives `n` results for each, in order."""
        conversations = _listed(conversations, dict | str, "conversations is a list of lists of messages")
        return self._run(ChatBody, chat_submission, [{"messages": messages} for messages in conversations], fields)

    def _run(self, kind: type[Body], build: Builder, inputs: list[Any], fields: dict[str, Any]) -> list[Result]:
        _refuse_unknown(fields.keys() - (kind.model_fields.keys() - _HTTP_FIELDS - {"prompt", "messages"}))
        try:
            choices = self._complete(
                [build(parse(kind, fields | each), self._text, self._engine.info) for each in inputs]
            )
        except ApiError as error:
            raise (ValueError if error.status < 500 else RuntimeError)(error.message) from None
        return [
            Result(each.text(), message(each), str(each.finish), each.tokens, [score.value for score in each.logprobs])
            for each in choices
        ]

    def _complete(self, submissions: list[Submission]) -> list[Delta]:
        engine = self._engine
        sequences: dict[int, tuple[Reply, Delta]] = {}
        try:
            for submission in submissions:
                first, self._next_id = self._next_id, self._next_id + submission.sequences
                reply = Reply(submission, self._text.tokenizer, first, lambda sequence_id: engine.abort([sequence_id]))
                sequences.update((first + index, (reply, Delta(index))) for index in range(submission.sequences))
                engine.add(submission.numbered(first)[0])
            while engine.busy:
                for output in engine.step():
                    if output.id in sequences:  # not one that an interrupted call left
                        reply, choice = sequences[output.id]
                        for delta in reply.take(output):
                            choice.extend(delta)
        finally:
            engine.abort(sequences)
        return [choice for _, choice in sequences.values()]


def _listed(entries: Iterable[Any], part: Any, rule: str) -> list[Any]:
    """`part` is what a single entry is made of: a list of those is one entry, not several."""
    listed = list(entries)
    if isinstance(entries, str | dict) or any(isinstance(entry, part) for entry in listed):
        raise TypeError(f"{rule}. Put a single one in a list.")
    return listed


def _refuse_unknown(names: set[str]) -> None:
    if names:
        raise TypeError(f"Unexpected keyword argument {min(names)!r}.")
