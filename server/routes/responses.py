"""/v1/responses, without stored state: a chat whose reply is worded as items."""

import secrets
import time
from typing import Any

from fastapi import APIRouter, Request, Response

from pagemill.server.chat.scanner import Kind, joined
from pagemill.server.errors import ApiError
from pagemill.server.fields.base import read_json
from pagemill.server.protocol.responses import ResponsesBody
from pagemill.server.reply import Delta, Reply
from pagemill.server.routes.bodies import described
from pagemill.server.routes.serving import Writer, encode, respond
from pagemill.server.submission import chat_submission

router = APIRouter()

ECHOED = {
    "instructions",
    "max_output_tokens",
    "tools",
    "tool_choice",
    "parallel_tool_calls",
    "reasoning",
    "text",
    "metadata",
}

# For each type of item: the start of its id, its events' name, and the field that holds its text.
ITEMS = {
    "reasoning": ("rs", "reasoning_text", "text"),
    "message": ("msg", "output_text", "text"),
    "function_call": ("fc", "function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc", "custom_tool_call_input", "input"),
}


@router.post("/v1/responses", openapi_extra=described(ResponsesBody))
async def responses(http: Request) -> Response:
    return await respond(http, ResponsesBody, chat_submission, ResponseWriter)


class ResponseWriter(Writer):
    """The whole reply is what is left after writing its events."""

    def __init__(self, body: ResponsesBody, reply: Reply) -> None:
        self._reply = reply
        self._offered = body.offered()
        self._items: list[dict[str, Any]] = []
        self._open: str | None = None  # the type of the last item, while it grows
        self._texts: list[str] = []  # of the open item
        self._place: dict[str, Any] = {}  # the fields with which events point at it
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
        for kind, text in delta.pieces if len(delta.pieces) < 2 else joined(delta.pieces):
            self._add(kind, text)
        if delta.finish:
            status = "incomplete" if delta.finish == "length" else "completed"
            self._close_item(status)
            details = {"reason": "max_output_tokens"} if status == "incomplete" else None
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
            offered = self._offered[text]
            item_type = "custom_tool_call" if offered.tool.type == "custom" else "function_call"
            fields = {"call_id": _new_id("call"), "name": offered.name, ITEMS[item_type][2]: ""}
            return self._open_item(item_type, fields | ({"namespace": offered.namespace} if offered.namespace else {}))
        if kind == "reasoning" and self._open != "reasoning":
            self._open_item("reasoning", {"summary": [], "content": []})
        elif kind == "content" and self._open != "message":
            self._open_item("message", {"role": "assistant", "content": []})
        self._texts.append(text)
        if self._open != "custom_tool_call":  # whose one string is known only when its arguments are whole
            self._emit_text("delta", delta=text)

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
        if self._open is None:
            return
        item, text, field = self._items[-1], "".join(self._texts), ITEMS[self._open][2]
        if self._open == "custom_tool_call":
            text = _custom_input(text)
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
        data = encode({"type": event_type, "sequence_number": self._sent, **fields})
        self._events.append(b"event: %b\ndata: %b\n\n" % (event_type.encode(), data))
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


def _custom_input(arguments: str) -> str:
    """The one string of a custom tool, even if the model gave it another name."""
    try:
        values = read_json(arguments)
    except ValueError:
        return ""
    value = values.get("input", next(iter(values.values()), ""))
    return value if isinstance(value, str) else encode(value).decode()


def _new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(16)}"
