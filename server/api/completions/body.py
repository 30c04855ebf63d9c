"""The body of /v1/completions, and its translation into one engine request for each prompt."""

from dataclasses import replace
from typing import Annotated, ClassVar

from pydantic import Field

from pagemill.engine.ipc.messages import EngineInfo, Request
from pagemill.server.chat.schemas.grammar import answer_grammar, serialised
from pagemill.server.errors import ApiError, PromptTooLong
from pagemill.server.fields.base import MAX_SEQUENCES, TokenIds
from pagemill.server.fields.sampling import Generation, LogprobTokenIds
from pagemill.server.submission import (
    Submission,
    base_request,
    check_alternatives,
    kept_tokens,
    new_submission,
    tokenize_limit,
    with_logprobs,
    with_prompt,
)
from pagemill.server.text import Text
from pagemill.server.text.tokenizer import TooLong

COMPLETION_TOKENS = 16  # This is OpenAI's default for max_tokens.
# Each prompt gets a copy of the lists of tokens, such as logit_bias. This limits the tokens in all the copies.
MAX_LISTED_IN_ALL = 2**19


class CompletionBody(Generation):
    UNSUPPORTED: ClassVar = Generation.UNSUPPORTED | {"suffix": ("",), "prompt_embeds": ()}

    prompt: str | TokenIds | Annotated[list[str | TokenIds], Field(max_length=MAX_SEQUENCES, fail_fast=True)]
    max_tokens: int | None = Field(None, ge=0, description="0 only scores the prompt.")
    echo: bool = False
    logprobs: int | None = Field(None, ge=0)
    logprob_token_ids: LogprobTokenIds = []
    prompt_logprobs: int | None = Field(None, ge=0)
    add_special_tokens: bool = True

    def prompts(self) -> list[str | list[int]]:
        prompt = self.prompt
        single = isinstance(prompt, str) or not prompt or isinstance(prompt[0], int)
        return [prompt] if single else prompt  # type: ignore[list-item, return-value]

    def echoed_prompts(self) -> list[str | list[int]]:
        return self.prompts() if self.echo else []

    def prompt_top_logprobs(self) -> tuple[int | None, int | None]:
        return self.logprobs if self.echo else None, self.prompt_logprobs


def completion_submission(body: CompletionBody, text: Text, info: EngineInfo) -> Submission:
    given = body.prompts()
    if len(given) * body.n > MAX_SEQUENCES:
        raise ApiError(400, f"The number of prompts times n may be {MAX_SEQUENCES} at most.", "prompt")
    cap = text.defaults.get("max_new_tokens", COMPLETION_TOKENS) if body.max_tokens is None else body.max_tokens
    answer = answer_grammar(body)
    shared = base_request(body, text, info, text.defaults, cap, serialised(answer) if answer else None)
    scores = [count for count in body.prompt_top_logprobs() if count is not None]
    check_alternatives(text, logprobs=body.logprobs, prompt_logprobs=body.prompt_logprobs)
    shared = with_logprobs(shared, body.logprobs, body.logprob_token_ids, text, info)
    shared = replace(shared, prompt_logprobs=max(scores, default=None))
    listed = sum(map(len, (body.logit_bias, body.stop_token_ids, body.logprob_token_ids, *shared.bad_words)))
    if len(given) * listed > MAX_LISTED_IN_ALL:
        lists = "logit_bias, stop_token_ids, logprob_token_ids and bad_words"
        message = f"The number of prompts times the tokens in {lists} may be {MAX_LISTED_IN_ALL:,} at most."
        raise ApiError(400, message, "prompt")
    kept = kept_tokens(body, cap, info)

    def request_for(prompt: str | list[int]) -> Request:
        if isinstance(prompt, str):
            try:
                prompt = text.tokenizer.encode(prompt, tokenize_limit(kept, info), body.add_special_tokens)
            except TooLong:
                raise PromptTooLong(info.max_model_len, "prompt") from None
        return with_prompt(shared, prompt[-kept:] if kept else prompt, info, "prompt")

    requests = []
    for index, prompt in enumerate(given):
        try:
            requests.append(request_for(prompt))
        except ApiError as error:
            raise error.of_prompt(index) if len(given) > 1 else error from None
    return new_submission(body, text, requests)
