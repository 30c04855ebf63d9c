"""The bodies of /tokenize and /detokenize."""

from typing import Any

from pydantic import Field

from pagemill.server.api.chat_completions.body import ChatMessage, Conversation
from pagemill.server.fields.base import MAX_MESSAGES, MAX_TOKENIZED, ModelBody, TokenIds
from pagemill.server.fields.foreign import translated


class TokenizeBody(ModelBody, Conversation):
    """Takes either a prompt or messages."""

    prompt: str | None = None
    messages: list[ChatMessage] = Field([], max_length=MAX_MESSAGES, fail_fast=True)
    add_special_tokens: bool = Field(True, description="For a prompt. A chat template writes its own.")
    return_token_strs: bool = False

    @classmethod
    def translate_fields(cls, data: dict[str, Any]) -> dict[str, Any]:
        return translated(data, cls, generates=False)


class DetokenizeBody(ModelBody):
    tokens: TokenIds = Field(max_length=MAX_TOKENIZED)
