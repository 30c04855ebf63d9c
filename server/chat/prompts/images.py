"""Decides which of a conversation's images the model sees, and places them in the prompt.

A message's text has an IMAGE_MARK for each of its `attachments`. `with_images` turns each mark into a numbered mark, or
into a note that says why it was left out. The numbered marks pass through the chat template as text, and then become
the model's placeholder tokens.
"""

import re
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from pagemill.engine.ipc.messages import Image
from pagemill.server.chat.prompts.conversation import is_query
from pagemill.server.chat.request import IMAGE_MARK, Attachment, ChatRequest, Message
from pagemill.server.errors import ApiError
from pagemill.server.images import limits
from pagemill.server.images.limits import Unusable
from pagemill.server.images.reader import ImageReader, Measured
from pagemill.server.text import Text
from pagemill.server.text.tokenizer import TooLong

NUMBERED = re.compile(rf"{IMAGE_MARK}(\d+);")
TEXT_ONLY = "this model reads text only"
CONTEXT_FULL = "the context is full"
# With truncation, the oldest images are dropped in batches of --limit-mm-per-prompt divided by this.
LIMIT_STEPS = 4


@dataclass
class _Item:
    attachment: Attachment
    role: str
    # This counts from 1 among the message's attachments of the same medium.
    number: int
    # An attachment in the latest query is never dropped to make room for another.
    latest: bool
    # If an optional attachment is unusable, the model gets a note and the client gets no error.
    optional: bool
    measured: Measured | None = None
    image: Image | None = None
    fault: str = ""


class _OverLimit(Unusable):
    """Images of higher priority have used up one of the request's limits."""


def with_images(chat: ChatRequest, text: Text, room: int | None = None, drops: bool = False) -> ChatRequest:
    """Reads a conversation's images. They are decoded only if they take fewer than `room` tokens.

    With `drops`, the oldest are dropped until the rest fit. Images that are not decoded are still measured, which is
    all that counting tokens needs.
    """
    if not any("attachments" in message for message in chat.messages):
        return chat
    shown, reader = _attachments(chat.messages, text_only=text.images is None), text.images
    for each in shown:
        with _handle_unusable(each, chat.param):
            if each.attachment.medium != "image":
                raise Unusable("this server cannot read it")
            if reader is None:
                raise Unusable(TEXT_ONLY)
            if each.role not in ("user", "tool"):
                raise Unusable("only users and tools can show images")
    if reader:
        images = [each for each in shown if not each.fault]
        by_priority = [each for each in images if each.latest] + [each for each in reversed(images) if not each.latest]
        _measure(by_priority, reader, chat)
        _decode(by_priority, reader, chat, room, drops)
    numbered = iter(enumerate(shown))
    messages = [_marked(message, numbered) if "attachments" in message else message for message in chat.messages]
    return replace(chat, messages=messages, images={at: each.image for at, each in enumerate(shown) if each.image})


def _attachments(messages: list[Message], text_only: bool) -> list[_Item]:
    """Lists the attachments, and marks those that are optional.

    A tool's attachments are optional, since an error would end an agent's loop and the model can try another way. For a
    text-only model, so are those in turns that were already answered.
    """
    roles = [message["role"] for message in messages]
    query = max((at for at, message in enumerate(messages) if is_query(message)), default=-1)
    last_answer = max((at for at in range(query) if roles[at] == "assistant"), default=-1)
    shown = []
    for at, (role, message) in enumerate(zip(roles, messages)):
        # Some agents put a tool's image in a user message after its result.
        from_tool = role == "tool" or (role == "user" and at > 0 and roles[at - 1] == "tool")
        optional = from_tool or (text_only and role != "system" and at <= last_answer)
        counts: Counter[str] = Counter()
        for attachment in message.get("attachments", ()):
            counts[attachment.medium] += 1
            shown.append(_Item(attachment, role, counts[attachment.medium], at == query, optional))
    return shown


def _measure(shown: list[_Item], reader: ImageReader, chat: ChatRequest) -> None:
    deadline = time.monotonic() + limits.FETCH_SECONDS_IN_ALL
    most = reader.most_images
    if chat.truncate and len(shown) > most:
        # Dropping one image per turn would invalidate the cached prefix every turn, so several go at once.
        spare = (most - len(shown)) % max(most // LIMIT_STEPS, 1)
        most = min(most, max(most - spare, sum(each.latest for each in shown)))
    nbytes = pixels = 0
    for index, each in enumerate(shown):
        with _handle_unusable(each, chat.param):
            if index >= most:
                raise _OverLimit(f"a request may have {reader.most_images} at most (--limit-mm-per-prompt)")
            if nbytes <= limits.MAX_BYTES_IN_ALL:
                measured = reader.measure(each.attachment.source, deadline, **chat.pixel_bounds)
                nbytes, pixels = nbytes + measured.nbytes, pixels + measured.width * measured.height
            if nbytes > limits.MAX_BYTES_IN_ALL or pixels > limits.MAX_PIXELS_IN_ALL:
                in_all = f"{limits.MAX_BYTES_IN_ALL >> 20} MiB and {limits.MAX_PIXELS_IN_ALL:,} pixels"
                raise _OverLimit(f"a request's images may have {in_all} in all")
            if not each.attachment.may_shrink:
                _check_size(each, measured, chat.param)
            each.measured = measured


def _check_size(shown: _Item, measured: Measured, param: str) -> None:
    spec, width, height = measured.spec, measured.width, measured.height
    rows, columns = spec.grid(height, width)
    if (rows, columns) != replace(spec, most_pixels=sys.maxsize).grid(height, width):
        sizes = f"it has {width}x{height} pixels, and {columns * spec.side}x{rows * spec.side} is the largest that fits"
        raise _refusal(shown, f"{sizes}. Scale it down, or set oversized_image to downsize", param)


def _decode(shown: list[_Item], reader: ImageReader, chat: ChatRequest, room: int | None, drops: bool) -> None:
    fitting, tokens = [], 0
    for each in shown:
        if each.measured is None:
            continue
        tokens += each.measured.tokens
        if not drops or room is None or tokens < room:
            fitting.append((each, each.measured))
        elif each.latest and not each.optional:
            raise TooLong
        else:
            each.fault = CONTEXT_FULL
    for each, measured in fitting:
        with _handle_unusable(each, chat.param):
            if room is not None and (drops or tokens < room):
                each.image = reader.decode(measured, chat.generation.cache_salt)
            else:
                each.image = Image(0, 1, measured.tokens, b"", b"")


@contextmanager
def _handle_unusable(shown: _Item, param: str) -> Iterator[None]:
    """Turns `Unusable` into an error for the client, or into a note for the model."""
    try:
        yield
    except Unusable as error:
        can_drop = isinstance(error, _OverLimit) and not shown.latest
        if not (shown.optional or can_drop):
            raise _refusal(shown, str(error), param) from None
        # The model sees only the first sentence, since the advice after it is for the client.
        shown.fault = str(error).partition(". ")[0]


def _refusal(shown: _Item, cause: str, param: str) -> ApiError:
    medium, place = shown.attachment.medium, shown.attachment.place
    message = f"In {place}, {medium} {shown.number} cannot be used, since {cause}."
    return ApiError(400, message, param, "invalid_image" if medium == "image" else None)


def _marked(message: Message, numbered: Iterator[tuple[int, _Item]]) -> Message:
    """Replaces a message's marks, and records sizes for truncation that do not change when its images are dropped."""
    content, *rest = message["content"].split(IMAGE_MARK)
    parts, tokens, overflows = [content], 0, False
    for after, (at, each) in zip(rest, numbered):
        parts.append(f"{IMAGE_MARK}{at};" if each.image else f"[{each.attachment.medium} left out: {each.fault}]\n")
        parts.append(after)
        tokens += each.measured.tokens if each.measured else 0
        overflows |= each.fault == CONTEXT_FULL
    others = {key: value for key, value in message.items() if key != "attachments"}
    sizes = {"text_length": len(message["content"]), "image_tokens": tokens, "overflows": overflows}
    return others | sizes | {"content": "".join(parts)}


def encode_with_images(
    rendered: str, chat: ChatRequest, text: Text, limit: int, labelled: bool
) -> tuple[list[int], list[Image]]:
    """Returns the prompt's tokens and its placed images. `labelled` numbers them, as Qwen's `add_vision_id` does."""
    assert text.images is not None
    markup, images = text.tokenizer.decode(text.images.spec.markup), []

    def placeholder(mark: re.Match[str]) -> str:
        images.append(chat.images[int(mark[1])])
        return f"Picture {len(images)}: {markup}" if labelled else markup

    short, pad = text.tokenizer.encode(NUMBERED.sub(placeholder, rendered), limit), text.images.spec.markup[1]
    places = [at for at, token in enumerate(short) if token == pad]
    if len(places) != len(images):
        raise ApiError(400, "The prompt spells the placeholder of an image that it does not have.", chat.param)
    if sum(image.end for image in images) > 2 * limit:
        raise TooLong
    tokens, placed = short[: places[0]] if places else short, []
    for image, at, end in zip(images, places, [*places[1:], len(short)]):
        placed.append(replace(image, start=len(tokens)))
        tokens += [pad] * image.end + short[at + 1 : end]
    return tokens, placed
