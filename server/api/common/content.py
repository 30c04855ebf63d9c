"""The parts of a message's content. Every API converts its text and media with `message_fields`."""

from collections.abc import Sequence
from itertools import groupby
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, Field

from pagemill.server.chat.request import ATTACHMENT_MARK, READABLE, Attachment, Message
from pagemill.server.errors import ApiError
from pagemill.server.fields.base import MAX_MESSAGES, Body

ROLES = {"developer": "system", "function": "tool"}
TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
REASONING_PARTS = ("thinking", "reasoning")
IMAGE_PARTS = ("image_url", "input_image", "image", "image_pil", "computer_screenshot")
FILE_PARTS = {"file": "file", "input_file": "file", "document": "document"}
# Content parts may be nested under these keys of a body.
NESTING_KEYS = ("messages", "input", "content", "output", "source")
MEDIA = ("audio", "video", "screenshot", "image", "file", "document")
# A longer name of a file is cut.
MAX_NAME = 256


class Transformations(Body):
    oversized_image: Literal["downsize", "error"] = "downsize"


class Part(Body):
    type: str = "text"
    text: str | None = None
    refusal: str | None = None
    thinking: str | None = None
    # These take any type, since an unusable file in a tool result becomes a note for the model instead of an error.
    image_url: Any = Field(default=None, validation_alias=AliasChoices("image_url", "image", "image_pil", "url"))
    file_data: Any = Field(default=None, validation_alias=AliasChoices("file_data", "file_url"))
    filename: Any = None
    transformations: Transformations = Transformations()

    @classmethod
    def translate_fields(cls, data: dict[str, Any]) -> dict[str, Any]:
        """Chat Completions nests a file's fields under `file`, and Responses does not."""
        if isinstance(file := data.get("file"), dict):
            data |= {key: file[key] for key in ("file_data", "file_url", "filename") if file.get(key)}
        return data

    @property
    def medium(self) -> str | None:
        """The kind of attachment, such as "image" or "audio", or None if the part is not an attachment."""
        if self.type in IMAGE_PARTS:
            return "image"
        if self.type in FILE_PARTS:
            return FILE_PARTS[self.type]
        medium = next((medium for medium in MEDIA if medium in self.type), None)
        # A type such as image_embeds holds no image that can be read.
        return "attachment" if medium in READABLE else medium

    def file_name(self) -> str:
        return self.filename[:MAX_NAME] if isinstance(self.filename, str) else ""

    def file_source(self) -> object:
        if self.type in FILE_PARTS:
            return as_url(self.file_data)
        return self.image_url.get("url") if isinstance(self.image_url, dict) else self.image_url

    def as_text(self, place: str) -> str:
        param = place.partition("[")[0]
        if self.type not in TEXT_PARTS:
            raise ApiError(400, f"{place}: a content part of type {self.type[:40]!r} cannot be read here.", param)
        if (text := self.refusal if self.type == "refusal" else self.text) is None:
            raise ApiError(400, f"{place}: a content part of type {self.type!r} has no text.", param)
        return text


def as_url(data: object) -> object:
    """Turns bare base64 into a data URL."""
    return f"data:;base64,{data}" if data and isinstance(data, str) and ":" not in data else data


Parts = Annotated[list[Part], Field(max_length=MAX_MESSAGES, fail_fast=True)]


def message_fields(content: str | Sequence[Part], place: str, between: str = "") -> Message:
    """Converts content into a message's text, reasoning and attachments. `place` names the message in errors.

    `between` separates only text parts. As in the chat template, nothing separates an image from its neighbours.
    """
    if isinstance(content, str):
        return {"content": content}
    visible = [part for part in content if part.type not in REASONING_PARTS]
    texts = []
    for attached, group in groupby(visible, lambda part: part.medium is not None):
        run = list(group)
        texts.append(ATTACHMENT_MARK * len(run) if attached else between.join(part.as_text(place) for part in run))
    message: Message = {"content": "".join(texts)}
    if reasoning := "\n".join(part.thinking or part.text or "" for part in content if part.type in REASONING_PARTS):
        message["reasoning_content"] = reasoning
    for part in visible:
        if part.medium:
            may_shrink = part.transformations.oversized_image == "downsize"
            attachment = Attachment(part.medium, part.file_source(), place, may_shrink, part.file_name())
            message.setdefault("attachments", []).append(attachment)
    return message


def has_attachments(body: Body) -> bool:
    """Returns whether the body of any API has an image or a file, at any depth."""
    waiting: list[Any] = [body]
    while waiting:
        each = waiting.pop()
        if isinstance(each, list):
            waiting += each
        elif isinstance(each, Body | dict):
            fields = each if isinstance(each, dict) else vars(each)
            if fields.get("type") in (*IMAGE_PARTS, *FILE_PARTS):
                return True
            waiting += [fields[key] for key in NESTING_KEYS if key in fields]
    return False
