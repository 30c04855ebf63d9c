"""A chat request that belongs to no protocol. Each protocol translates its body into one."""

import json
import secrets
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

from pagemill.engine.ipc.messages import Image
from pagemill.server.fields.sampling import Generation
from pagemill.server.text.template import Effort

# As chat templates take it: `role` and a string `content`; perhaps `reasoning_content`, `tool_calls`, `tool_call_id`.
# A user's message with `aside` came with a tool's result, and does not end the tool loop as a new query would.
# It has one of its `attachments` for each IMAGE_MARK in its content. No client can know the mark.
Message = dict[str, Any]
IMAGE_MARK = f"image{secrets.token_hex(12)}:"

# Where a reply starts: outside any thought, at the start of one, in the middle of one, or where the model may open one.
Thinking = Literal["no", "open", "resumed", "maybe"]


class Attachment(NamedTuple):
    medium: str  # such as "image" or "audio"; only images can be read
    source: object  # as the client gave it: a URL, if all is well
    place: str  # what errors call its message, such as "messages[2]"
    may_shrink: bool = True


@dataclass(frozen=True)
class Function:
    name: str
    parameters: dict[str, Any]  # a JSON schema
    strict: bool
    shown: dict[str, Any]  # what the template prints of it
    deferred: bool = False  # a message of the conversation defines it, so the system prompt need not change

    def definition(self) -> str:
        """As such a message shows it."""
        return json.dumps({"type": "function", "function": self.shown}, ensure_ascii=False)


@dataclass(frozen=True)
class ChatRequest:
    messages: list[Message]
    tools: list[Function]
    generation: Generation = field(default_factory=Generation.model_construct)
    max_tokens: int | None = None
    logprobs: int | None = None  # how many alternatives to give beside each token's own logprob
    prompt_logprobs: int | None = None
    tool_choice: Literal["none", "auto", "required"] = "auto"
    allowed_tools: list[str] | None = None  # the model is shown all tools, but may call only these
    parallel_calls: bool = True
    effort: Effort | None = None
    thinking_budget: int | None = None  # in tokens; -1 is no limit, and None leaves it to the effort
    template_variables: dict[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    truncate: bool = False  # whether the oldest turns may be dropped to fit the context
    pixel_bounds: dict[str, int] = field(default_factory=dict)  # its own `min_pixels` and `max_pixels`
    images: dict[int, Image] = field(default_factory=dict)  # once they have been read; see `chat/images.py`
    param: str = "messages"  # what errors call the conversation


class ChatSource(Protocol):
    def chat_request(self) -> ChatRequest: ...
