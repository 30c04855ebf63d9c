"""The `LLM` class, which generates in this process, without HTTP."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pagemill.engine.engine import Engine
from pagemill.engine.errors import StartupError
from pagemill.engine.ipc.messages import Logprob
from pagemill.engine.progress import Progress
from pagemill.server.api.chat_completions.body import ChatBody
from pagemill.server.api.completions.body import CompletionBody, completion_submission
from pagemill.server.errors import ApiError
from pagemill.server.fields.base import Body, ModelBody, parse
from pagemill.server.flags import settings_of
from pagemill.server.model import open_model
from pagemill.server.reply import Delta, Reply, message
from pagemill.server.submission import Builder, Submission, chat_submission

log = logging.getLogger("pagemill")

Fields = Mapping[str, Any]
Prompt = str | list[int]
Conversation = list[dict[str, Any]]

# These fields only shape an HTTP reply, so `LLM` refuses them.
_HTTP_FIELDS = {"stream", "stream_options", "echo", "return_token_ids", "return_tokens_as_token_ids"}


@dataclass(frozen=True)
class Result:
    """One generated choice. A list of logprobs has an entry for each token if it was asked for, and is empty if not."""

    # The text is the answer, without the reasoning and the tool calls.
    text: str
    # This is the whole reply as an assistant message, which can be appended to a conversation.
    message: dict[str, Any]
    finish_reason: str
    token_ids: list[int]
    logprobs: list[float]
    # Each entry maps token ids to logprobs, the likeliest first.
    top_logprobs: list[dict[int, float]]
    stop_reason: str | int | None
    prompt_token_ids: list[int]
    # The first entry is None, since the first token has no logprob.
    prompt_logprobs: list[float | None]
    prompt_top_logprobs: list[dict[int, float]]


class LLM:
    """A model that runs in this process. It is not thread-safe.

    The options are the flags of `pagemill serve`, and the methods' fields are those of the HTTP routes.
    """

    def __init__(self, model: str | Path | None = None, **options: Any) -> None:
        try:
            settings, notices = settings_of(options if model is None else {"model": model, **options})
            if (settings.replicas or 1) > 1:
                raise StartupError("An LLM is one engine, so replicas must be 1. Start a process for each GPU.")
            for notice in notices:
                log.warning(notice)
            opened = open_model(settings)
            self._names, self._text, self._engine = opened.names, opened.text, Engine(opened.options)
        except StartupError as error:
            raise ValueError(str(error)) from None
        self._next_id = 0
        self._closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Frees the weights and the KV cache, and ends the grammar processes."""
        self._closed = True
        self._engine.close()

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params: Fields | Iterable[Fields] | None = None,
        *,
        use_tqdm: bool = True,
        **fields: Any,
    ) -> list[Result]:
        """Completes each prompt, which is a text or a list of token ids. Returns `n` results for each, in order.

        `sampling_params` overrides the keywords. It is one dict for all prompts, or a list with one for each.
        """
        listed = _listed(prompts, int, "prompts is a text, a list of token ids, or a list of those.")
        settings = _settings(CompletionBody, len(listed), sampling_params, fields)
        bodies = [own | {"prompt": [prompt]} for prompt, own in zip(listed, settings)]
        return self._run(CompletionBody, completion_submission, bodies, use_tqdm)

    def chat(
        self,
        conversations: Conversation | Iterable[Conversation],
        sampling_params: Fields | Iterable[Fields] | None = None,
        *,
        use_tqdm: bool = True,
        **fields: Any,
    ) -> list[Result]:
        """Answers each list of messages, as `generate` continues each prompt."""
        listed = _listed(conversations, dict | str, "conversations is a list of messages, or a list of those.")
        settings = _settings(ChatBody, len(listed), sampling_params, fields)
        for own in settings:
            # An integer counts top logprobs, as it does in `generate`.
            if type(own.get("logprobs")) is int:
                own |= {"top_logprobs": own.get("top_logprobs", own["logprobs"]), "logprobs": True}
        bodies = [own | {"messages": messages} for messages, own in zip(listed, settings)]
        return self._run(ChatBody, chat_submission, bodies, use_tqdm)

    def _run(self, kind: type[ModelBody], build: Builder, bodies: list[dict[str, Any]], shown: bool) -> list[Result]:
        if self._closed:
            raise RuntimeError("This LLM has been closed.")
        if self._text.images:
            self._text.images.limit_to(self._engine.info)
        submissions = []
        for index, body in enumerate(bodies):
            try:
                parsed = parse(kind, body)
                adapter, text = self._names.adapter(parsed.model), self._names.text(parsed.model, self._text)
                submissions.append(build(parsed, text, self._engine.info).with_adapter(adapter))
            except ApiError as error:
                raise _exception(error, index) from None
        return [_result(reply, choice) for _, reply, choice in self._complete(submissions, shown)]

    def _complete(self, submissions: list[Submission], shown: bool) -> Iterable[tuple[int, Reply, Delta]]:
        engine = self._engine
        # This maps a sequence's id to its prompt's index, its reply and its choice.
        sequences: dict[int, tuple[int, Reply, Delta]] = {}
        try:
            for index, submission in enumerate(submissions):
                first, self._next_id = self._next_id, self._next_id + submission.sequences
                reply = Reply(submission, self._text.tokenizer, first, lambda sequence_id: engine.abort([sequence_id]))
                sequences.update((first + each, (index, reply, Delta(each))) for each in range(submission.sequences))
                engine.add(submission.numbered(first)[0])
            with Progress(len(sequences), "replies", shown=shown) as bar:
                while engine.busy:
                    for output in engine.step():
                        # An interrupted earlier run may have left outputs of other sequences.
                        if output.id in sequences:
                            index, reply, choice = sequences[output.id]
                            # One output may also release the held deltas of other choices.
                            for delta in reply.take(output):
                                sequences[output.id - choice.index + delta.index][2].extend(delta)
                                if delta.finish:
                                    bar.update()
        except ApiError as error:
            raise _exception(error, index) from None
        finally:
            engine.abort(sequences)
        return sequences.values()


def _listed(entries: Any, part: Any, rule: str) -> list[Any]:
    """Returns a list of entries. A list whose items have the type `part` is a single entry."""
    if isinstance(entries, Mapping):
        raise TypeError(rule)
    listed = [entries] if isinstance(entries, str) else list(entries)
    parts = {isinstance(entry, part) for entry in listed}
    if len(parts) > 1:
        raise TypeError(rule)
    return [listed] if any(parts) else listed


def _settings(
    kind: type[Body], count: int, given: Fields | Iterable[Fields] | None, shared: dict[str, Any]
) -> list[dict[str, Any]]:
    """Returns the request fields of each prompt, with its own settings merged over the shared ones."""
    each = [given or {}] * count if given is None or isinstance(given, Mapping) else list(given)
    if len(each) != count:
        raise ValueError(f"There are {count} prompts, but {len(each)} entries in sampling_params.")
    known = kind.model_fields.keys() - _HTTP_FIELDS - {"prompt", "messages"}
    if unknown := shared.keys() - known:
        raise TypeError(f"Unexpected keyword argument {min(unknown)!r}.")
    for index, own in enumerate(each):
        if unknown := own.keys() - known:
            raise TypeError(f"Unexpected field {min(unknown)!r} in sampling_params, for the prompt at index {index}.")
    return [{**shared, **own} for own in each]


def _result(reply: Reply, choice: Delta) -> Result:
    [request], [scored] = reply.submission.requests, reply.prompt_logprobs
    asked = request.prompt_logprobs is not None
    return Result(
        text=choice.text(),
        message=message(choice),
        finish_reason=str(choice.finish),
        token_ids=choice.tokens,
        logprobs=[each.value for each in choice.logprobs],
        top_logprobs=list(map(_alternatives, choice.logprobs)),
        stop_reason=reply.stop_reason(choice),
        prompt_token_ids=request.prompt,
        prompt_logprobs=[None, *(each.value for each in scored)] if asked else [],
        prompt_top_logprobs=[{}, *map(_alternatives, scored)] if asked else [],
    )


def _alternatives(logprob: Logprob) -> dict[int, float]:
    return dict(zip(logprob.top_tokens, logprob.top_values))


def _exception(error: ApiError, index: int) -> Exception:
    return (ValueError if error.status < 500 else RuntimeError)(error.of_prompt(index).message)
