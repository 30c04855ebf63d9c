"""Which of a conversation's images the model sees, and where they lie in its prompt.

A message's text has an IMAGE_MARK for each of its `images`. `with_images` turns each mark into a numbered one or into a
note. The numbered marks pass through the chat template as text, and then become the model's placeholders.
"""

import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from pagemill.engine.ipc.messages import Image
from pagemill.server.chat.request import IMAGE_MARK, ChatRequest, Message
from pagemill.server.errors import ApiError
from pagemill.server.images import limits
from pagemill.server.images.limits import Unusable
from pagemill.server.images.reader import ImageReader, Measured
from pagemill.server.text import Text
from pagemill.server.text.tokenizer import TooLong

NUMBERED = re.compile(rf"{IMAGE_MARK}(\d+);")
TEXT_ONLY = "this model reads text only"


@dataclass
class _Shown:
    source: object
    role: str
    latest: bool  # in the message that the model is about to answer
    number: int  # in its message, from 1
    measured: Measured | None = None
    image: Image | None = None
    fault: str = ""


def with_images(chat: ChatRequest, text: Text, room: int | None = None, drops: bool = False) -> ChatRequest:
    """Images are decoded only if they take fewer than `room` tokens. With `drops`, the oldest give way until they do.

    Otherwise they are merely measured, which is all that counting tokens needs.
    """
    shown = [
        _Shown(image.source, message["role"], image.latest, number)
        for message in chat.messages
        for number, image in enumerate(message.get("images", ()), 1)
    ]
    if not shown:
        return chat
    by_claim = [each for each in shown if each.latest] + [each for each in reversed(shown) if not each.latest]
    tokens = _measure(by_claim, text.images, chat, room if drops else None)
    for each in by_claim:
        if text.images and each.measured:
            with _judged(each, chat.param):
                if room is not None and tokens < room:
                    each.image = text.images.decode(each.measured, chat.generation.cache_salt)
                else:
                    each.image = Image(0, 1, each.measured.tokens, b"", b"")
    numbered = iter(enumerate(shown))
    messages = [_marked(message, numbered) if "images" in message else message for message in chat.messages]
    return replace(chat, messages=messages, images={at: each.image for at, each in enumerate(shown) if each.image})


def _measure(shown: list[_Shown], reader: ImageReader | None, chat: ChatRequest, room: int | None) -> int:
    """Gives the tokens of those that pass."""
    deadline = time.monotonic() + limits.FETCH_SECONDS_IN_ALL
    tried = nbytes = pixels = tokens = 0
    for each in shown:
        with _judged(each, chat.param):
            if reader is None:
                raise Unusable(TEXT_ONLY)
            if each.role not in ("user", "tool"):
                raise Unusable("only users and tools can show images")
            if (tried := tried + 1) > reader.most_images:
                raise Unusable(f"a request may have {reader.most_images} at most (--limit-mm-per-prompt)")
            if nbytes <= limits.MAX_BYTES_IN_ALL:
                measured = reader.measure(each.source, deadline, **chat.pixel_bounds)
                nbytes, pixels = nbytes + measured.nbytes, pixels + measured.pixels
            if nbytes > limits.MAX_BYTES_IN_ALL or pixels > limits.MAX_PIXELS_IN_ALL:
                most = f"{limits.MAX_BYTES_IN_ALL >> 20} MiB and {limits.MAX_PIXELS_IN_ALL:,} pixels"
                raise Unusable(f"a request's images may have {most} in all")
            if room is not None and tokens + measured.tokens >= room:
                if each.latest:
                    raise TooLong
                raise Unusable("the context is full")
            each.measured, tokens = measured, tokens + measured.tokens
    return tokens


@contextmanager
def _judged(shown: _Shown, param: str) -> Iterator[None]:
    """An image that the model is about to answer is refused. One from earlier must not end the conversation."""
    try:
        yield
    except Unusable as error:
        if shown.latest:
            message = f"The latest user message's image {shown.number} cannot be used, since {error}."
            raise ApiError(400, message, param, "invalid_image") from None
        shown.fault = str(error).partition(". ")[0]  # the remedy is not for the model


def _marked(message: Message, numbered: Iterator[tuple[int, _Shown]]) -> Message:
    content, *rest = message["content"].split(IMAGE_MARK)
    parts, tokens = [content], 0
    for after, (at, each) in zip(rest, numbered):
        parts += f"{IMAGE_MARK}{at};" if each.image else f"[image left out: {each.fault}]\n", after
        tokens += each.image.end if each.image else 0
    others = {key: value for key, value in message.items() if key != "images"}
    return others | {"content": "".join(parts), "image_tokens": tokens}


def encode_with_images(
    rendered: str, chat: ChatRequest, text: Text, limit: int, labelled: bool
) -> tuple[list[int], list[Image]]:
    """The prompt's tokens, and its images in their places. `labelled` numbers them, as Qwen's `add_vision_id` does."""
    assert text.images is not None
    markup, images = text.tokenizer.decode(text.images.spec.markup), []

    def placeholder(mark: re.Match[str]) -> str:
        images.append(chat.images[int(mark[1])])
        return f"Picture {len(images)}: " * labelled + markup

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
