"""Fits a conversation into the context by dropping its oldest turns."""

import contextlib
from bisect import bisect_left
from dataclasses import replace
from functools import cache

from pagemill.server.chat.prompts.conversation import is_query
from pagemill.server.chat.prompts.render import ChatPrompt, chat_prompt
from pagemill.server.chat.request import ChatRequest, Message
from pagemill.server.text import Text
from pagemill.server.text.tokenizer import MAX_CHARACTERS, MAX_CHARACTERS_PER_TOKEN, TooLong

# The context length divided by this is left free for the reply, unless max_tokens is lower.
REPLY_DIVISOR = 8
# A template adds about this many characters around each message.
TURN_CHARACTERS = 32
TOKEN_CHARACTERS = 4


def truncated_prompt(text: Text, chat: ChatRequest, limit: int, open_reasoning: bool = False) -> ChatPrompt:
    """Renders the turns that fit.

    The system prompt, the latest query and the latest turn always stay, so the result may still be too long.
    """
    messages = chat.messages
    room = limit - min(chat.max_tokens or limit, limit // REPLY_DIVISOR)
    start = next((at for at, message in enumerate(messages) if message["role"] != "system"), len(messages))
    query = max((at for at, message in enumerate(messages) if is_query(message)), default=-1)

    @cache
    def from_turn(cut: int) -> ChatPrompt:
        kept = [at for at in range(len(messages)) if not start <= at < cut or at == query]
        if sum(len(messages[at]["content"]) for at in kept) > min(limit * MAX_CHARACTERS_PER_TOKEN, MAX_CHARACTERS):
            # The text is certainly too long, so it is not rendered.
            raise TooLong
        return chat_prompt(text, replace(chat, messages=[messages[at] for at in kept]), limit, open_reasoning)

    # A turn is dropped with its images. A note in their place would change the start of the prompt in each turn.
    overflow = max((at for at, message in enumerate(messages) if message.get("overflows") and at != query), default=-1)

    def fits(cut: int) -> bool:
        with contextlib.suppress(TooLong):
            return cut > overflow and len(from_turn(cut).tokens) <= room
        return False

    if fits(start):
        return from_turn(start)
    cuts = _cuts(messages, start, query, step=limit // 2)
    return from_turn(cuts[bisect_left(cuts, True, hi=len(cuts) - 1, key=fits)])


def _cuts(messages: list[Message], start: int, query: int, step: int) -> list[int]:
    """Returns the indexes at which the kept turns may begin: at a query, or at a step of the latest tool loop.

    They lie `step` characters apart, counted from the start. So a growing conversation keeps its cut, and with it its
    cached prefix, for several turns.
    """
    cuts, last, passed = [start], start, 0
    for at in range(start + 1, len(messages)):
        passed += _size(messages[at - 1])
        if is_query(messages[at]) or (at > query and messages[at]["role"] == "assistant"):
            last = at
            if passed >= step:
                cuts.append(at)
                passed = 0
    return [*cuts, last]


def _size(message: Message) -> int:
    images = message.get("image_tokens", 0) * TOKEN_CHARACTERS
    length: int = message.get("text_length", len(message["content"]))
    return TURN_CHARACTERS + length + len(str(message.get("tool_calls", ""))) + images
