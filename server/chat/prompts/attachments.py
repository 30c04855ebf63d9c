"""Decides which of a conversation's attachments the model gets, and writes them into its messages.

A message's text has an ATTACHMENT_MARK for each of its `attachments`. `with_attachments` replaces each mark with the
file's text and a numbered mark for each of its images, or with a note that says why the file was left out.
"""

import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace

from pagemill.engine.ipc.messages import Image
from pagemill.server.attachments import limits
from pagemill.server.attachments.files import File
from pagemill.server.attachments.images import ImageReader, Measured
from pagemill.server.attachments.limits import Unusable
from pagemill.server.attachments.worker_client import WorkerClient
from pagemill.server.chat.prompts.conversation import is_query
from pagemill.server.chat.prompts.placeholders import numbered_mark
from pagemill.server.chat.request import ATTACHMENT_MARK, READABLE, Attachment, ChatRequest, Message
from pagemill.server.errors import ApiError, PromptTooLong
from pagemill.server.fields.base import MAX_TOKENIZED, to_json
from pagemill.server.text import Text
from pagemill.server.text.tokenizer import TooLong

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
    file: File | None = None
    # These have an entry for each of the file's pages, if the model is to see them.
    measured: list[Measured] = field(default_factory=list)
    images: list[Image] = field(default_factory=list)
    fault: str = ""

    @property
    def image_tokens(self) -> int:
        return sum(each.tokens for each in self.measured)

    @property
    def texts(self) -> list[str]:
        return [page.text for page in self.file.pages] if self.file else []


class _OverLimit(Unusable):
    """Attachments of higher priority have used up one of the request's limits."""


def with_attachments(chat: ChatRequest, text: Text, room: int | None = None, drops: bool = False) -> ChatRequest:
    """Reads a conversation's attachments. Their images are decoded only if they take fewer than `room` tokens.

    With `drops`, the oldest are dropped until the rest fit. Images that are not decoded are still measured, which is
    all that counting tokens needs.
    """
    if not any("attachments" in message for message in chat.messages):
        return chat
    items = _items(chat.messages, text_only=text.images is None)
    by_priority = [each for each in items if each.latest] + [each for each in reversed(items) if not each.latest]
    with closing(WorkerClient()) as worker:
        _read(by_priority, text, chat, worker)
        # Truncation may drop any other attachment, so an error does not count them.
        kept = [each for each in items if not each.fault and (each.latest or not drops)]
        chat = replace(
            chat,
            attached_tokens=sum(each.image_tokens for each in kept),
            attached_texts=[page for each in kept for page in each.texts if page],
        )
        if drops and room is not None and not _drop_oldest(by_priority, room):
            raise too_long(chat, text, room)
        fits = room is not None and sum(each.image_tokens for each in items if not each.fault) < room
        for each in by_priority:
            with _handle_unusable(each, chat.param):
                _decode(each, text.images if fits else None, worker)
    remaining, images = iter(items), list[Image]()
    messages = [_written(each, remaining, images) if "attachments" in each else each for each in chat.messages]
    return replace(chat, messages=messages, images=images)


def too_long(chat: ChatRequest, text: Text, limit: int, length: int | None = None) -> PromptTooLong:
    """Returns the error for a prompt that does not fit the context, which says how much of it is attachments."""
    if not chat.attached_tokens and not chat.attached_texts:
        return PromptTooLong(limit, chat.param, length)
    try:
        tokens = len(text.tokenizer.encode("\n".join(chat.attached_texts), MAX_TOKENIZED))
    except TooLong:
        return PromptTooLong(limit, chat.param, length, "more than the whole context")
    return PromptTooLong(limit, chat.param, length, f"{chat.attached_tokens + tokens} tokens")


def _items(messages: list[Message], text_only: bool) -> list[_Item]:
    """Lists the attachments, and marks those that are optional.

    A tool's attachments are optional, since an error would end an agent's loop and the model can try another way. For a
    text-only model, so are those in turns that were already answered.
    """
    roles = [message["role"] for message in messages]
    query = max((at for at, message in enumerate(messages) if is_query(message)), default=-1)
    last_answer = max((at for at in range(query) if roles[at] == "assistant"), default=-1)
    items = []
    for at, (role, message) in enumerate(zip(roles, messages)):
        # Some agents put a tool's image in a user message after its result.
        from_tool = role == "tool" or (role == "user" and at > 0 and roles[at - 1] == "tool")
        optional = from_tool or (text_only and role != "system" and at <= last_answer)
        counts: Counter[str] = Counter()
        for attachment in message.get("attachments", ()):
            counts[attachment.medium] += 1
            items.append(_Item(attachment, role, counts[attachment.medium], at == query, optional))
    return items


def _read(items: list[_Item], text: Text, chat: ChatRequest, worker: WorkerClient) -> None:
    """Fetches each file and measures its pages, for as long as the request's limits allow."""
    deadline = time.monotonic() + limits.FETCH_SECONDS_IN_ALL
    images_left = _most_images(items, text.images, chat.truncate)
    nbytes = pixels = 0
    for each in items:
        with _handle_unusable(each, chat.param):
            medium = each.attachment.medium
            if medium not in READABLE:
                raise Unusable("this server cannot read it")
            # An image that could not be shown is not even fetched.
            if medium == "image":
                _check_shown(each, text.images, 1, images_left)
            _check_totals(nbytes, pixels)
            file = text.files.read(
                each.attachment.source, medium != "image", chat.generation.cache_salt, deadline, worker
            )
            nbytes += file.nbytes
            measured = []
            if file.kind == "image" or (file.kind == "pdf" and text.images):
                reader = _check_shown(each, text.images, len(file.pages), images_left)
                measured = [reader.measure(page, **chat.pixel_bounds) for page in file.pages]
                pixels += sum(page.width * page.height for page in file.pages)
                if not each.attachment.may_shrink:
                    _check_unshrunk(each, reader, measured, chat)
            elif file.kind == "pdf" and not any(page.text for page in file.pages):
                raise Unusable(f"its pages hold no text, and {TEXT_ONLY}")
            _check_totals(nbytes, pixels)
            each.file, each.measured = file, measured
            images_left -= len(measured)


def _most_images(items: list[_Item], reader: ImageReader | None, truncates: bool) -> int:
    most = reader.most_images if reader else 0
    images = [each for each in items if each.attachment.medium == "image"]
    if not truncates or len(images) <= most:
        return most
    # Dropping one image per turn would invalidate the cached prefix every turn, so several go at once.
    spare = (most - len(images)) % max(most // LIMIT_STEPS, 1)
    return min(most, max(most - spare, sum(each.latest for each in items)))


def _check_shown(item: _Item, reader: ImageReader | None, pages: int, images_left: int) -> ImageReader:
    """Returns the reader if the model can be shown this many more images."""
    if reader is None:
        raise Unusable(TEXT_ONLY)
    if item.role not in ("user", "tool"):
        raise Unusable("only users and tools can show images")
    if pages > images_left:
        limit = f"a request may have {reader.most_images} images at most (--limit-mm-per-prompt)"
        raise _OverLimit(f"each of its {pages} pages is an image, and {limit}" if pages > 1 else limit)
    return reader


def _check_totals(nbytes: int, pixels: int) -> None:
    if nbytes > limits.MAX_BYTES_IN_ALL or pixels > limits.MAX_PIXELS_IN_ALL:
        in_all = f"{limits.MAX_BYTES_IN_ALL >> 20} MiB and {limits.MAX_PIXELS_IN_ALL:,} pixels"
        raise _OverLimit(f"a request's attachments may have {in_all} in all")


def _check_unshrunk(item: _Item, reader: ImageReader, pages: list[Measured], chat: ChatRequest) -> None:
    uncapped = replace(reader.spec, least_pixels=0, most_pixels=sys.maxsize)
    for each in pages:
        width, height, side = each.page.width, each.page.height, uncapped.side
        rows, columns = uncapped.grid(height, width)
        if rows * columns > each.tokens:
            sizes = f"it has {width}x{height} pixels, and {each.columns * side}x{each.rows * side} is the largest"
            raise _refusal(item, f"{sizes} that fits. Scale it down, or set oversized_image to downsize", chat.param)


def _drop_oldest(items: list[_Item], room: int) -> bool:
    """Drops the attachments whose images do not fit. Returns False if one that must stay is among them."""
    tokens = 0
    for each in items:
        tokens += each.image_tokens
        if each.measured and tokens >= room:
            if each.latest and not each.optional:
                return False
            each.fault = CONTEXT_FULL
    return True


def _decode(item: _Item, reader: ImageReader | None, worker: WorkerClient) -> None:
    """Gives the item its images. Without a reader they have no pixels, and serve only to count tokens."""
    if item.fault or not item.file or not item.measured:
        return
    if reader:
        item.images = reader.decode(item.file, item.measured, worker)
    else:
        item.images = [Image(0, 1, each.tokens, b"", b"") for each in item.measured]


@contextmanager
def _handle_unusable(item: _Item, param: str) -> Iterator[None]:
    """Turns `Unusable` into an error for the client, or into a note for the model."""
    try:
        yield
    except Unusable as error:
        can_drop = isinstance(error, _OverLimit) and not item.latest
        if not (item.optional or can_drop):
            raise _refusal(item, str(error), param) from None
        # The model sees only the first sentence, since the advice after it is for the client.
        item.fault = str(error).partition(". ")[0]


def _refusal(item: _Item, cause: str, param: str) -> ApiError:
    medium, place = item.attachment.medium, item.attachment.place
    message = f"In {place}, {medium} {item.number} cannot be used, since {cause}."
    return ApiError(400, message, param, "invalid_image" if medium == "image" else None)


def _written(message: Message, items: Iterator[_Item], images: list[Image]) -> Message:
    """Replaces a message's marks, and records sizes for truncation that do not change when its images are dropped."""
    content, *rest = message["content"].split(ATTACHMENT_MARK)
    parts, length, tokens, overflows = [content], len(message["content"]), 0, False
    for after, each in zip(rest, items):
        parts += [_as_text(each, len(images)), after]
        images += each.images
        length += sum(map(len, each.texts))
        tokens += each.image_tokens
        overflows |= each.fault == CONTEXT_FULL
    others = {key: value for key, value in message.items() if key != "attachments"}
    sizes = {"text_length": length, "image_tokens": tokens, "overflows": overflows}
    return others | sizes | {"content": "".join(parts)}


def _as_text(item: _Item, first_image: int) -> str:
    """Returns what takes an attachment's place in its message."""
    if item.fault or not item.file:
        return f"[{item.attachment.medium} left out: {item.fault}]\n"
    pages = item.texts
    if item.images:
        pages = [f"{numbered_mark(first_image + at)}\n{page}".rstrip() for at, page in enumerate(pages)]
    name = item.attachment.name
    if item.file.kind == "image" and len(pages) == 1 and not name:
        return pages[0]
    if len(pages) > 1:
        pages = [f'<page number="{number}">\n{page}\n</page>' for number, page in enumerate(pages, 1)]
    opening = f"<file name={to_json(name)}>" if name else "<file>"
    return "\n".join([opening, *(page.removesuffix("\n") for page in pages), "</file>\n"])
