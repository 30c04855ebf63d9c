"""The parts of a message's content. The text and media of every protocol pass through `said`."""

from collections.abc import Sequence
from itertools import groupby
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, Field

from pagemill.server.chat.request import IMAGE_MARK, Attachment, Message
from pagemill.server.errors import ApiError
from pagemill.server.fields.base import MAX_MESSAGES, Body

ROLES = {"developer": "system", "function": "tool"}
TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
THOUGHT_PARTS = ("thinking", "reasoning")
IMAGE_PARTS = ("image_url", "input_image", "image", "image_pil", "computer_screenshot")
NESTS = ("messages", "input", "content", "output", "source")  # the keys under which parts lie
MEDIA = ("image", "audio", "video", "file", "document", "screenshot")


class Transformations(Body):
    oversized_image: Literal["downsize", "error"] = "downsize"


class Part(Body):
    type: str = "text"
    text: str | None = None
    refusal: str | None = None
    thinking: str | None = None
    # Of any kind, since an image that cannot be used is not refused in a tool's result.
    image_url: Any = Field(default=None, validation_alias=AliasChoices("image_url", "image", "image_pil", "url"))
    transformations: Transformations = Transformations()

    @property
    def medium(self) -> str | None:
        """None unless the part is an attachment."""
        if self.type in IMAGE_PARTS:
            return "image"
        medium = next((medium for medium in MEDIA if medium in self.type), None)
        return "attachment" if medium == "image" else medium  # such as image_embeds, which holds no image to read

    def image_source(self) -> object:
        return self.image_url.get("url") if isinstance(self.image_url, dict) else self.image_url

    def as_text(self, place: str) -> str:
        param = place.partition("[")[0]
        if self.type not in TEXT_PARTS:
            raise ApiError(400, f"{place}: a content part of type {self.type[:40]!r} cannot be read here.", param)
        if (text := self.refusal if self.type == "refusal" else self.text) is None:
            raise ApiError(400, f"{place}: a content part of type {self.type!r} has no text.", param)
        return text


Parts = Annotated[list[Part], Field(max_length=MAX_MESSAGES, fail_fast=True)]


def said(content: str | Sequence[Part], place: str, between: str = "") -> Message:
    """The fields of a message that its content gives. `place` is what errors call the message.

    `between` separates texts only: as in the chat template, nothing stands between an image and its neighbours.
    """
    if isinstance(content, str):
        return {"content": content}
    spoken = [part for part in content if part.type not in THOUGHT_PARTS]
    text = "".join(
        IMAGE_MARK * len(list(run)) if attached else between.join(part.as_text(place) for part in run)
        for attached, run in groupby(spoken, lambda part: part.medium is not None)
    )
    attachments = [
        Attachment(medium, part.image_source(), place, part.transformations.oversized_image == "downsize")
        for part in spoken
        if (medium := part.medium)
    ]
    thought = "\n".join(part.thinking or part.text or "" for part in content if part.type in THOUGHT_PARTS)
    return {"content": text} | {
        key: value for key, value in (("reasoning_content", thought), ("attachments", attachments)) if value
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
