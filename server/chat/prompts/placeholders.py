"""Turns the numbered marks in a rendered prompt into the model's placeholder tokens for images."""

import re
from dataclasses import replace

from pagemill.engine.ipc.messages import Image
from pagemill.server.chat.request import ATTACHMENT_MARK, ChatRequest
from pagemill.server.errors import ApiError
from pagemill.server.text import Text
from pagemill.server.text.tokenizer import TooLong

NUMBERED = re.compile(rf"{ATTACHMENT_MARK}(\d+);")


def numbered_mark(number: int) -> str:
    """Returns the text that stands for `chat.images[number]` while the chat template is rendered."""
    return f"{ATTACHMENT_MARK}{number};"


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
