"""The bodies of /v1/completions, /tokenize and /detokenize."""

from typing import Annotated, Any, ClassVar

from pydantic import Field

from pagemill.engine.ipc.messages import MAX_TOP_LOGPROBS
from pagemill.server.fields.base import MAX_MESSAGES, MAX_SEQUENCES, MAX_TOKENIZED, ModelBody, TokenIds
from pagemill.server.fields.foreign import translated
from pagemill.server.fields.sampling import Generation
from pagemill.server.protocol.chat import ChatMessage, Conversation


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


class TokenizeBody(ModelBody, Conversation):
    """Either a prompt or messages."""

    prompt: str | None = None
    messages: list[ChatMessage] = Field([], max_length=MAX_MESSAGES, fail_fast=True)
    add_special_tokens: bool = Field(True, description="For a prompt. A chat template writes its own.")
    return_token_strs: bool = False

    @classmethod
    def in_own_fields(cls, data: dict[str, Any]) -> dict[str, Any]:
        return translated(data, cls, generates=False)


class DetokenizeBody(ModelBody):
    tokens: TokenIds = Field(max_length=MAX_TOKENIZED)
