"""The parts of a message's content. The text and media of every protocol pass through `said`."""

from collections.abc import Sequence
from itertools import groupby
from typing import Annotated, Any

from pydantic import AliasChoices, Field

from pagemill.server.chat.request import IMAGE_MARK, Message, ShownImage
from pagemill.server.errors import ApiError
from pagemill.server.fields.base import MAX_MESSAGES, Body

TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
THOUGHT_PARTS = ("thinking", "reasoning")
IMAGE_PARTS = ("image_url", "input_image", "image", "image_pil", "computer_screenshot")
NESTS = ("messages", "input", "content", "output", "source")  # the keys under which parts lie
MEDIA = ("image", "audio", "video", "file", "document", "screenshot")


class Part(Body):
    type: str = "text"
    text: str | None = None
    refusal: str | None = None
    thinking: str | None = None
    # Of any kind, since an image that cannot be used is refused only in the latest user message.
    image_url: Any = Field(default=None, validation_alias=AliasChoices("image_url", "image", "image_pil", "url"))

    def image_source(self) -> object:
        return self.image_url.get("url") if isinstance(self.image_url, dict) else self.image_url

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
    """The fields of a message that its content gives. `latest` marks the message that the model is about to answer.

    `between` separates texts only: as in the chat template, nothing stands between an image and its neighbours.
    """
    if isinstance(content, str):
        return {"content": content}
    spoken = [part for part in content if part.type not in THOUGHT_PARTS]
    text = "".join(
        IMAGE_MARK * len(list(run)) if are_images else between.join(part.as_text(latest, param) for part in run)
        for are_images, run in groupby(spoken, lambda part: part.type in IMAGE_PARTS)
    )
    images = [ShownImage(part.image_source(), latest) for part in spoken if part.type in IMAGE_PARTS]
    thought = "\n".join(part.thinking or part.text or "" for part in content if part.type in THOUGHT_PARTS)
    return {"content": text} | {
        key: value for key, value in (("reasoning_content", thought), ("images", images)) if value
    }


def shows_images(body: Body) -> bool:
    """Whether a body of any protocol has an image part anywhere."""
    level: list[Any] = [body]
    while level := [
        vars(each) if isinstance(each, Body) else each for each in level if isinstance(each, Body | dict | list)
    ]:
        if any(isinstance(each, dict) and each.get("type") in IMAGE_PARTS for each in level):
            return True
        level = [inner for each in level for inner in (map(each.get, NESTS) if isinstance(each, dict) else each)]
    return False


def _left_out(medium: str, latest: bool, param: str) -> str:
    """Media that the model is about to answer is refused. Media from earlier must not end the conversation."""
    if latest:
        raise ApiError(400, f"This server cannot read the {medium} in the latest user message. Remove it.", param)
    return f"[{medium} left out: this server cannot read it]\n"
