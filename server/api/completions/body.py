"""The body of /v1/completions."""

from typing import Annotated, ClassVar

from pydantic import Field

from pagemill.engine.ipc.messages import MAX_TOP_LOGPROBS
from pagemill.server.fields.base import MAX_SEQUENCES, TokenIds
from pagemill.server.fields.sampling import Generation


class CompletionBody(Generation):
    UNSUPPORTED: ClassVar = Generation.UNSUPPORTED | {"suffix": ("",), "prompt_embeds": ()}

    prompt: str | TokenIds | Annotated[list[str | TokenIds], Field(max_length=MAX_SEQUENCES, fail_fast=True)]
    max_tokens: int | None = Field(None, ge=0, description="0 only scores the prompt.")
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)
    prompt_logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)
    add_special_tokens: bool = True

    def prompts(self) -> list[str | list[int]]:
        prompt = self.prompt
        single = isinstance(prompt, str) or not prompt or isinstance(prompt[0], int)
        return [prompt] if single else prompt  # type: ignore[list-item, return-value]

    def echoed_prompts(self) -> list[str | list[int]]:
        return self.prompts() if self.echo else []

    def prompt_top_logprobs(self) -> tuple[int | None, int | None]:
        return self.logprobs if self.echo else None, self.prompt_logprobs
