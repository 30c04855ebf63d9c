"""The route /v1/responses, and the writer that formats a reply as output items."""

import contextlib
import time
from functools import partial
from typing import Any

from fastapi import APIRouter, Request, Response

from pagemill.server.api.common.bodies import openapi_body
from pagemill.server.api.common.dialect import named_event
from pagemill.server.api.common.serving import Writer, respond
from pagemill.server.api.common.tools import custom_input
from pagemill.server.api.responses.body import ResponsesBody
from pagemill.server.api.responses.tools import Offered, call_fields
from pagemill.server.chat.parsing.scanner import Kind, joined
from pagemill.server.chat.prompts.conversation import read_arguments
from pagemill.server.errors import ApiError
from pagemill.server.reply import Delta, Reply, new_id
from pagemill.server.submission import chat_submission

router = APIRouter()
_new_id = partial(new_id, nbytes=16)

ECHOED = {
    "instructions",
    "max_output_tokens",
    "tools",
    "tool_choice",
    "parallel_tool_calls",
    "reasoning",
    "text",
    "metadata",
    "truncation",
}

# OpenAI has no reason that stands for a repetition loop.
INCOMPLETE_REASONS = {"length": "max_output_tokens", "repetition": None}

# This maps each type of item to the prefix of its id, the name of its events, and the field that holds its text.
ITEMS = {
    "reasoning": ("rs", "reasoning_text", "text"),
    "message": ("msg", "output_text", "text"),
    "function_call": ("fc", "function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc", "custom_tool_call_input", "input"),
}


@router.post("/v1/responses", openapi_extra=openapi_body(ResponsesBody))
async def responses(http: Request) -> Response:
    return await respond(http, ResponsesBody, chat_submission, ResponseWriter)


class ResponseWriter(Writer):
    """Builds the response object while it writes the events. A reply that is not streamed discards the events."""

    def __init__(self, body: ResponsesBody, reply: Reply) -> None:
        self._reply = reply
        self._toolbox = body.toolbox
        self._items: list[dict[str, Any]] = []
        # This is the type of the item that is being written, if there is one.
        self._open: str | None = None
        # A call to a built-in tool is held until it is complete, since its item cannot hold partial arguments.
        self._built_in: Offered | None = None
        # These are the parts of the open item's text so far.
        self._texts: list[str] = []
        # Events identify the open item by these fields.
        self._place: dict[str, Any] = {}
        self._events: list[bytes] = []
        self._sent = 0
        sampling = reply.submission.requests[0].sampling
        self._response: dict[str, Any] = body.model_dump(include=ECHOED, by_alias=True, exclude_none=True) | {
            "id": _new_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "model": body.model,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": self._items,
            "usage": None,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "store": False,
        }

    def whole(self, choices: list[Delta]) -> Any:
        self.events(choices[0])
        return self._response

    def opening(self) -> bytes:
        self._emit("response.created", response=self._response)
        self._emit("response.in_progress", response=self._response)
        return self._written()

    def events(self, delta: Delta) -> bytes:
        for kind, text in joined(delta.pieces):
            self._add(kind, text)
        if delta.finish:
            status = "incomplete" if delta.finish in INCOMPLETE_REASONS else "completed"
            self._close_item(status)
            details = {"reason": INCOMPLETE_REASONS[delta.finish]} if status == "incomplete" else None
            self._response.update(status=status, incomplete_details=details, usage=self._usage())
        return self._written()

    def closing(self) -> bytes:
        self._emit(f"response.{self._response['status']}", response=self._response)
        return self._written()

    def failure(self, error: ApiError) -> bytes:
        self._emit("error", code=error.code, message=error.message, param=error.param, **self.dialect.error_body(error))
        self._response.update(status="failed", error={"code": "server_error", "message": error.message})
        return self.closing()

    def _add(self, kind: Kind, text: str) -> None:
        if kind == "call":
            tool = self._toolbox.called(text)
            if tool.type in ("function", "custom"):
                self._open_call(tool)
            else:
                self._close_item("completed")
                self._built_in, self._texts = tool, []
            return
        if kind == "reasoning" and self._open != "reasoning":
            self._open_item("reasoning", {"summary": [], "content": []})
        elif kind == "content" and self._open != "message":
            self._open_item("message", {"role": "assistant", "content": []})
        self._texts.append(text)
        # A custom tool's input is known only when its arguments are complete, so it is not streamed.
        if self._open not in (None, "custom_tool_call"):
            self._emit_text("delta", delta=text)

    def _open_call(self, tool: Offered) -> None:
        item_type = "custom_tool_call" if tool.type == "custom" else "function_call"
        fields = {"call_id": _new_id("call"), "name": tool.name, ITEMS[item_type][2]: ""}
        self._open_item(item_type, fields | ({"namespace": tool.namespace} if tool.namespace else {}))

    def _add_built_in(self, tool: Offered, arguments: str, whole: bool) -> None:
        """Emits a built-in tool's call. If the arguments do not fit its item, it is sent as a function call instead."""
        with contextlib.suppress(ValueError):
            if whole:
                fields = {"call_id": _new_id("call"), **call_fields(tool.type, read_arguments(arguments))}
                item = {"id": _new_id("tc"), "type": f"{tool.type}_call", "status": "completed", **fields}
                place = {"output_index": len(self._items)}
                self._emit("response.output_item.added", **place, item=item | {"status": "in_progress"})
                self._emit("response.output_item.done", **place, item=item)
                self._items.append(item)
                return
        self._open_call(tool)
        self._add("arguments", arguments)

    def _open_item(self, item_type: str, fields: dict[str, Any]) -> None:
        self._close_item("completed")
        item = {"id": _new_id(ITEMS[item_type][0]), "type": item_type, "status": "in_progress", **fields}
        self._open, self._texts = item_type, []
        self._place = {"item_id": item["id"], "output_index": len(self._items)}
        self._emit("response.output_item.added", output_index=len(self._items), item=item)
        self._items.append(item)
        if "content" in item:
            self._place["content_index"] = 0
            part = {"type": ITEMS[item_type][1], "text": ""}
            item["content"].append(part | {"annotations": [], "logprobs": []} if item_type == "message" else part)
            self._emit("response.content_part.added", **self._place, part=item["content"][0])

    def _close_item(self, status: str) -> None:
        if tool := self._built_in:
            self._built_in = None
            self._add_built_in(tool, "".join(self._texts), whole=status == "completed")
        if self._open is None:
            return
        item, text, field = self._items[-1], "".join(self._texts), ITEMS[self._open][2]
        if self._open == "custom_tool_call":
            text = custom_input(text)
            self._emit_text("delta", delta=text)
        self._emit_text("done", **{field: text})
        if "content" in item:
            item["content"][0][field] = text
            self._emit("response.content_part.done", **self._place, part=item["content"][0])
        else:
            item[field] = text
        item["status"], self._open = status, None
        self._emit("response.output_item.done", output_index=len(self._items) - 1, item=item)

    def _emit_text(self, stage: str, **fields: Any) -> None:
        assert self._open
        if self._open == "message":
            fields["logprobs"] = []
        self._emit(f"response.{ITEMS[self._open][1]}.{stage}", **self._place, **fields)

    def _emit(self, event_type: str, **fields: Any) -> None:
        self._events.append(named_event(event_type, sequence_number=self._sent, **fields))
        self._sent += 1

    def _written(self) -> bytes:
        written, self._events = b"".join(self._events), []
        return written

    def _usage(self) -> dict[str, Any]:
        usage = self._reply.usage()
        return {
            "input_tokens": usage["prompt_tokens"],
            "input_tokens_details": usage["prompt_tokens_details"] | {"cache_write_tokens": 0},
            "output_tokens": usage["completion_tokens"],
            "output_tokens_details": usage["completion_tokens_details"],
            "total_tokens": usage["total_tokens"],
        }
