"""Renders a model's Markdown for the live page, as HTML that can neither run a script nor load a URL."""

import asyncio
import re
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Any

from fastapi import APIRouter, Request
from fastapi.responses import JSONResponse
from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock

from pagemill.server.errors import ApiError

PATH = "/live/markdown"
MAX_BYTES = 2**16
# Short rows of a table are padded with empty cells, so a small text can parse into millions of nodes.
MAX_NODES = 20_000
# The parser drops text that is nested 20 deep, and one list nests by two.
MAX_DEPTH = 17

router = APIRouter()
# The parser holds the GIL. With one thread of its own, it cannot crowd out the event loop or the API's threads.
_thread = ThreadPoolExecutor(1, "markdown")


def _check_limits(state: StateBlock, *_: Any) -> bool:
    """A parser rule that matches nothing. It runs before each block, and in a table before each row."""
    if len(state.tokens) > MAX_NODES or state.level > MAX_DEPTH:
        raise ApiError(413, f"The Markdown has more than {MAX_NODES:,} nodes, or nests them over {MAX_DEPTH} deep.")
    return False


# Without these rules, HTML, links and images stay the text that the model wrote, so a reader sees every address.
_parser = MarkdownIt("commonmark", {"html": False, "breaks": True})
_parser.enable(["table", "strikethrough"]).disable(["link", "image", "autolink", "reference"])
_parser.block.ruler.before("table", "check_limits", _check_limits, {"alt": ["blockquote"]})


@router.post(PATH, include_in_schema=False)
async def answer(request: Request) -> JSONResponse:
    body = await request.body()
    if len(body) > MAX_BYTES:
        raise ApiError(413, f"The Markdown is over the limit of {MAX_BYTES:,} bytes.", code="body_too_large")
    return JSONResponse(await asyncio.wrap_future(_thread.submit(render, body.decode(errors="replace"))))


def render(text: str) -> dict[str, Any]:
    """Returns the HTML of each top-level block, how many of them are `final`, and the `rest` of the text after those.

    While a reply streams, the page sends only `rest` and the new text, so the cost of a call does not grow with the
    reply. The last two blocks are never final, since more text can join them: "2" is a paragraph until it is "2. b".
    """
    tokens = _parser.parse(text)
    for token in tokens:
        # The page's Content-Security-Policy forbids the inline style that aligns a table's cells.
        if style := token.attrs.pop("style", None):
            token.attrSet("align", str(style).removeprefix("text-align:"))
    starts = [(index, token.map[0]) for index, token in enumerate(tokens) if token.level == 0 and token.map]
    edges = [index for index, _ in starts] + [len(tokens)]
    blocks = [_parser.renderer.render(tokens[start:end], _parser.options, {}) for start, end in pairwise(edges)]
    final = max(0, len(blocks) - 2)
    if final:
        _, first_line = starts[final]
        text = re.split(r"\r\n?|\n", text, maxsplit=first_line)[-1]
    return {"blocks": blocks, "final": final, "rest": text}
