"""Anthropic's /v1/messages routes, and the writer that formats a reply as content blocks."""

from typing import Any

from fastapi import APIRouter, Request, Response

from pagemill.engine.ipc.messages import EngineInfo
from pagemill.server.api.anthropic.body import MessagesBody
from pagemill.server.api.anthropic.errors import ANTHROPIC
from pagemill.server.api.common.bodies import openapi_body, prepare
from pagemill.server.api.common.dialect import named_event
from pagemill.server.api.common.serving import Writer, json_response, respond
from pagemill.server.api.common.sizes import tokenize_within_limit
from pagemill.server.chat.parsing.scanner import Kind, joined
from pagemill.server.chat.prompts.conversation import read_arguments
from pagemill.server.chat.prompts.render import chat_prompt
from pagemill.server.reply import Delta, Reply, new_id
from pagemill.server.submission import chat_submission
from pagemill.server.text import Text

router = APIRouter()

STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "repetition": "max_tokens", "tool_calls": "tool_use"}
# This maps each kind of text in a reply to the type of its delta events and the field that holds the text.
DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "arguments": ("input_json_delta", "partial_json"),
}
# Nothing checks this signature, but clients drop a thinking block that has none.
SIGNATURE = "unsigned"


@router.post("/v1/messages", openapi_extra=openapi_body(MessagesBody))
async def messages(http: Request) -> Response:
    return await respond(http, MessagesBody, chat_submission, MessageWriter)


@router.post("/v1/messages/count_tokens", openapi_extra=openapi_body(MessagesBody))
async def count_tokens(http: Request) -> Response:
    return (await prepare(http, MessagesBody, _count))[1]


def _count(body: MessagesBody, text: Text, info: EngineInfo) -> Response:
    tokens = tokenize_within_limit(lambda limit: chat_prompt(text, body.chat_request(), limit).tokens, "messages")
    return json_response({"input_tokens": len(tokens)})


class MessageWriter(Writer):
    dialect = ANTHROPIC

    def __init__(self, body: MessagesBody, reply: Reply) -> None:
        self._reply = reply
        self._envelope = {"id": new_id("msg"), "type": "message", "role": "assistant", "model": body.model}
        self._started = False
        # This is the kind of text that the open content block takes, or None if no block is open.
        self._open: Kind | None = None
        self._index = -1

    def whole(self, choices: list[Delta]) -> Any:
        blocks: list[dict[str, Any]] = []
        for kind, text in joined(choices[0].pieces):
            if kind == "arguments":
                blocks[-1]["input"] = read_arguments(text)
            else:
                blocks.append(_block(kind, text, SIGNATURE))
        return self._envelope | {"content": blocks, **self._ending(choices[0]), "usage": self._usage()}

    def events(self, delta: Delta) -> bytes:
        events = [self._start()]
        for kind, text in joined(delta.pieces):
            if kind != self._open:
                events.append(self._close_block() + self._open_block(kind, text if kind == "call" else ""))
            if kind != "call":
                events.append(self._add(*DELTAS[kind], text))
        if delta.finish:
            events.append(self._close_block())
            events.append(named_event("message_delta", delta=self._ending(delta), usage=self._usage()))
        return b"".join(events)

    def keep_alive(self) -> bytes:
        return self._start() + named_event("ping")

    def closing(self) -> bytes:
        return named_event("message_stop")

    def _start(self) -> bytes:
        """Returns `message_start` once. It waits for the first token, which brings the count of cached tokens."""
        if self._started:
            return b""
        self._started = True
        empty: dict[str, Any] = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": self._usage()}
        return named_event("message_start", message=self._envelope | empty)

    def _open_block(self, kind: Kind, text: str) -> bytes:
        self._open = "arguments" if kind == "call" else kind
        self._index += 1
        return named_event("content_block_start", index=self._index, content_block=_block(kind, text))

    def _add(self, delta_type: str, field: str, text: str) -> bytes:
        return named_event("content_block_delta", index=self._index, delta={"type": delta_type, field: text})

    def _close_block(self) -> bytes:
        if self._open is None:
            return b""
        signature = self._add("signature_delta", "signature", SIGNATURE) if self._open == "reasoning" else b""
        self._open = None
        return signature + named_event("content_block_stop", index=self._index)

    def _ending(self, last: Delta) -> dict[str, Any]:
        assert last.finish
        if last.finish == "stop" and last.stop_string:
            return {"stop_reason": "stop_sequence", "stop_sequence": last.stop_string}
        if last.finish == "length" and self._reply.submission.context_limited:
            return {"stop_reason": "model_context_window_exceeded", "stop_sequence": None}
        return {"stop_reason": STOP_REASONS[last.finish], "stop_sequence": None}

    def _usage(self) -> dict[str, Any]:
        usage = self._reply.usage()
        cached = usage["prompt_tokens_details"]["cached_tokens"]
        return {
            "input_tokens": usage["prompt_tokens"] - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage["completion_tokens"],
            "output_tokens_details": {"thinking_tokens": usage["completion_tokens_details"]["reasoning_tokens"]},
        }


def _block(kind: Kind, text: str, signature: str = "") -> dict[str, Any]:
    if kind == "call":
        return {"type": "tool_use", "id": new_id("toolu"), "name": text, "input": {}}
    if kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": signature}
    return {"type": "text", "text": text}
