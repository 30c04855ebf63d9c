"""A chat request that is independent of the API. Each API translates its body into one."""

import secrets
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

from pagemill.engine.ipc.messages import Image
from pagemill.server.fields.base import to_json
from pagemill.server.fields.sampling import Generation
from pagemill.server.text.template import Effort

# A message is in the form that chat templates take. It has `role` and a string `content`, and may have
# `reasoning_content`, `tool_calls` and `tool_call_id`. A user message marked `aside` came with a tool result, and does
# not count as a new query. `attachments` has one entry for each ATTACHMENT_MARK in the content. The mark is random, so
# that no client can forge it.
Message = dict[str, Any]
ToolMode = Literal["none", "auto", "required"]
ATTACHMENT_MARK = f"attachment{secrets.token_hex(12)}:"
# The server reads attachments of these media.
READABLE = ("image", "file", "document")

# A reply starts outside reasoning ("no"), at its start ("open"), in its middle ("resumed"), or where the model may open
# it ("maybe").
Thinking = Literal["no", "open", "resumed", "maybe"]


class Attachment(NamedTuple):
    # The medium is a word such as "image", "file" or "audio".
    medium: str
    # This is the client's unchecked value, which should be a URL.
    source: object
    # Errors name the attachment's message by this, as in "messages[2]".
    place: str
    may_shrink: bool = True
    # The model is told the file's name, if the client gives one.
    name: str = ""


@dataclass(frozen=True)
class Function:
    name: str
    # The parameters are a JSON schema.
    parameters: dict[str, Any]
    strict: bool
    # The chat template prints this definition of the tool.
    shown: dict[str, Any]
    # A deferred tool is defined in a later message, so that the system prompt need not change.
    deferred: bool = False

    def definition(self) -> str:
        """Returns the text with which a message defines a deferred tool."""
        return to_json({"type": "function", "function": self.shown})


@dataclass(frozen=True)
class ChatRequest:
    messages: list[Message]
    tools: list[Function]
    generation: Generation = field(default_factory=Generation.model_construct)
    max_tokens: int | None = None
    # This is the number of top logprobs for each token, or None for no logprobs.
    logprobs: int | None = None
    logprob_token_ids: list[int] = field(default_factory=list)
    prompt_logprobs: int | None = None
    tool_choice: ToolMode = "auto"
    # The model is shown all tools, but may call only these.
    allowed_tools: list[str] | None = None
    parallel_calls: bool = True
    effort: Effort | None = None
    # The budget is in tokens. -1 means no limit, and None leaves it to the effort.
    thinking_budget: int | None = None
    template_variables: dict[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    # If this is true, the oldest turns may be dropped to fit the context.
    truncate: bool = False
    # These are the request's own `min_pixels` and `max_pixels`.
    pixel_bounds: dict[str, int] = field(default_factory=dict)
    # `with_attachments` fills these in. The last two are the images' tokens and the files' texts, for an error's sake.
    images: list[Image] = field(default_factory=list)
    attached_tokens: int = 0
    attached_texts: list[str] = field(default_factory=list)
    # Errors about the conversation name this field of the body.
    param: str = "messages"


class ChatSource(Protocol):
    def chat_request(self) -> ChatRequest: ...
