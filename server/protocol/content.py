"""The parts of a message's content. The text and media of every protocol pass through `said`."""

from collections.abc import Sequence
from typing import Annotated

from pydantic import Field

from pagemill.server.chat.request import Message
from pagemill.server.errors import ApiError
from pagemill.server.fields.base import MAX_MESSAGES, Body

TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
THOUGHT_PARTS = ("thinking", "reasoning")
MEDIA = ("image", "audio", "video", "file", "document", "screenshot")


class Part(Body):
    type: str = "text"
    text: str | None = None
    refusal: str | None = None
    thinking: str | None = None

    def as_text(self, latest: bool, param: str) -> str:
        if self.type in TEXT_PARTS:
            if (text := self.refusal if self.type == "refusal" else self.text) is None:
                raise ApiError(400, f"{param}: a content part of type {self.type!r} has no text.", param)
            return text
        if medium := next((medium for medium in MEDIA if medium in self.type), None):
            return _left_out(medium, latest, param)
        raise ApiError(400, f"{param}: the content part type {self.type[:40]!r} is not known.", param)


Parts = Annotated[list[Part], Field(max_length=MAX_MESSAGES, fail_fast=True)]


def said(content: str | Sequence[Part], latest: bool, param: str, between: str = "") -> Message:
    """The fields of a message that its content gives. `latest` marks the message that the model is about to answer."""
    if isinstance(content, str):
        return {"content": content}
    text = between.join(part.as_text(latest, param) for part in content if part.type not in THOUGHT_PARTS)
    thought = "\n".join(part.thinking or part.text or "" for part in content if part.type in THOUGHT_PARTS)
    return {"content": text, "reasoning_content": thought} if thought else {"content": text}


def _left_out(medium: str, latest: bool, param: str) -> str:
    """Media that the model is about to answer is refused. Media from earlier must not end the conversation."""
    if latest:
        raise ApiError(400, f"This server takes text only. Remove the {medium} from the latest user message.", param)
    return f"[{medium} left out: this model reads text only]\n"
