"""Limits on a reply's size, which are checked before the engine does any work.

A small request can ask for its prompt, or the prompt's logprobs, to be repeated in every choice. Generated tokens are
limited only if the reply is not streamed, because the server then holds them all until the end.
"""

import contextlib
from collections.abc import Callable
from dataclasses import replace

from pagemill.engine.ipc.messages import EngineInfo
from pagemill.server.errors import ApiError
from pagemill.server.fields.base import MAX_TOKENIZED
from pagemill.server.fields.sampling import Generation
from pagemill.server.submission import Builder, Submission
from pagemill.server.text import Text
from pagemill.server.text.tokenizer import MAX_CHARACTERS, TooLong

# These count the prompts' logprob values, top logprobs included. The second limit applies when n is above 1.
MAX_PROMPT_LOGPROBS, MAX_REPEATED_LOGPROBS = 2**21, 2**19
# This limits the prompt text and token ids that a reply repeats.
MAX_ECHOED_BYTES = 2**26
# These limit the generated tokens and logprobs in a reply that is not streamed.
MAX_HELD_TOKENS, MAX_HELD_LOGPROBS = 2**24, 2**22
# A token id and a logprob take about this many bytes in JSON.
ID_BYTES, LOGPROB_BYTES = 8, 80


def build_within_limits(body: Generation, build: Builder, text: Text, info: EngineInfo) -> Submission:
    """Builds the submission, and refuses it if its reply could be too large.

    If the client did not set max_tokens, its default is lowered to fit instead.
    """
    submission = build(body, text, info)
    prompt_tokens = sum(len(request.prompt) for request in submission.requests)
    # A whole chat reply describes its prompt once. Any other reply does so for each choice.
    copies = 1 if submission.chat and not body.stream else body.n
    echoed = ID_BYTES * prompt_tokens * copies if body.return_token_ids else 0
    _check_prompt_logprobs(prompt_tokens, copies, *body.prompt_top_logprobs())
    for prompt in body.echoed_prompts():
        size = len(prompt.encode()) if isinstance(prompt, str) else text.tokenizer.decoded_bytes(prompt)
        echoed += body.n * size
    if echoed > MAX_ECHOED_BYTES:
        message = f"The reply would repeat more than {MAX_ECHOED_BYTES:,} bytes of prompts. Ask for less at a time."
        raise ApiError(400, message, "return_token_ids" if body.return_token_ids else "echo")
    return submission if body.stream else _fit_generated(body, submission)


def tokenize_within_limit(encode: Callable[[int], list[int]], param: str) -> list[int]:
    """Runs `encode` under the tokenizer routes' limit.

    A text may be longer than the context, because clients count tokens in order to truncate it.
    """
    with contextlib.suppress(TooLong):
        if len(tokens := encode(MAX_TOKENIZED)) <= MAX_TOKENIZED:
            return tokens
    message = f"The text has more than {MAX_TOKENIZED:,} tokens or {MAX_CHARACTERS:,} characters. Send it in parts."
    raise ApiError(400, message, param)


def token_bytes(alternatives: int | None) -> int:
    """Estimates the bytes that a token adds to a reply. `alternatives` counts top logprobs, or is None without any."""
    return ID_BYTES if alternatives is None else LOGPROB_BYTES * (alternatives + 1)


def _check_prompt_logprobs(prompt_tokens: int, copies: int, echoed: int | None, asked: int | None) -> None:
    """Refuses a request for too many prompt logprobs.

    `echoed` and `asked` are the numbers of top logprobs that `echo` and `prompt_logprobs` give each token.
    """
    values = prompt_tokens * copies * sum(count + 1 for count in (echoed, asked) if count is not None)
    limit, rule = (MAX_REPEATED_LOGPROBS, " with n above 1") if copies > 1 else (MAX_PROMPT_LOGPROBS, "")
    if values > limit:
        message = f"The prompts' logprobs would be {values:,} values, over the limit of {limit:,}{rule}. Ask for fewer."
        raise ApiError(400, message, "logprobs" if asked is None else "prompt_logprobs")


def _fit_generated(body: Generation, submission: Submission) -> Submission:
    alternatives = submission.requests[0].logprobs
    limit, unit = (MAX_HELD_TOKENS, "tokens") if alternatives is None else (MAX_HELD_LOGPROBS, "logprobs")
    most = limit // ((alternatives or 0) + 1)
    if body.n * sum(request.max_tokens for request in submission.requests) <= most:
        return submission
    cap = most // submission.sequences
    if body.min_tokens > cap or body.model_fields_set & {"max_tokens", "max_completion_tokens"}:
        message = (
            f"A reply that is not streamed holds at most {limit:,} {unit}. Stream it, or lower max_tokens to {cap}."
        )
        raise ApiError(400, message, "max_tokens")
    requests = [replace(each, max_tokens=min(each.max_tokens, cap)) for each in submission.requests]
    return replace(submission, requests=requests)
