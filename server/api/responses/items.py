"""Converts the input items of a Responses request into the messages that chat templates take."""

from itertools import takewhile
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, model_validator

from pagemill.server.api.common.content import ROLES, Part, Parts, message_fields
from pagemill.server.api.responses.tools import BUILT_IN, ToolOrNamespace, full_name, offered_by
from pagemill.server.chat.prompts.conversation import past_call
from pagemill.server.chat.request import Message
from pagemill.server.errors import ApiError
from pagemill.server.fields.base import MAX_MESSAGES, MAX_TOOLS, Body, JsonObject, check_depth, to_json

# Conversations that began at OpenAI may hold these calls to hosted tools. Each item includes its own result.
HOSTED_CALLS = ("web_search_call", "file_search_call", "code_interpreter_call", "image_generation_call", "mcp_call")
HOSTED_ITEMS = ("mcp_list_tools", "mcp_approval_request", "mcp_approval_response")

Json = Annotated[Any, AfterValidator(check_depth)]


class Outcome(Body):
    type: str = "exit"
    exit_code: int = 0


class OutputPart(Part):
    """A content part, or the output of one command in a shell tool call."""

    stdout: str = ""
    stderr: str = ""
    outcome: Outcome | None = None

    def as_text(self, place: str) -> str:
        if self.outcome is None:
            return super().as_text(place)
        lines = ["Timed out." if self.outcome.type == "timeout" else f"Exit code: {self.outcome.exit_code}"]
        lines += [f"{name}:\n{text}" for name, text in (("stdout", self.stdout), ("stderr", self.stderr)) if text]
        return "\n".join(lines) + "\n"


class Item(Body):
    """One input item: a message, reasoning, a tool call, a tool's output, or additional tools."""

    type: str = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | Parts = ""
    summary: Parts = []
    call_id: str = ""
    name: str = ""
    namespace: str | None = None
    status: str = ""
    tools: list[ToolOrNamespace] = Field(default=[], max_length=MAX_TOOLS)

    arguments: str | JsonObject = ""
    input: str = ""
    operation: JsonObject = {}
    action: str | JsonObject = {}
    queries: Json = None
    code: Json = None

    output: str | Annotated[list[OutputPart], Field(max_length=MAX_MESSAGES, fail_fast=True)] | JsonObject = ""
    results: Json = None
    outputs: Json = None
    error: Json = None

    @model_validator(mode="before")
    @classmethod
    def _without_hosted_tools(cls, data: Any) -> Any:
        return {"type": data["type"]} if isinstance(data, dict) and data.get("type") == "mcp_list_tools" else data

    def definitions(self) -> str:
        return "\n".join(tool.function.definition() for tool in offered_by(self.tools))

    def call(self) -> dict[str, Any]:
        tool = self.type.removesuffix("_call")
        arguments: Any = self.arguments
        if tool == "custom_tool":
            arguments = {"input": self.input}
        elif tool in BUILT_IN and isinstance(given := self.operation or self.action, dict):
            arguments = {key: given[key] for key in BUILT_IN[tool].model_fields if given.get(key) not in (None, {})}
        elif not arguments:
            action = self.action if isinstance(self.action, dict) else {}
            given = {"queries": self.queries, "code": self.code} | action
            arguments = {key: value for key, value in given.items() if value is not None}
        return past_call(self.call_id, full_name(self.name or tool, self.namespace), arguments)

    def result(self, place: str) -> Message:
        output: Any = self.output
        if self.type == "tool_search_output":
            output = self.definitions() or "No tool was found."
        elif self.type == "computer_call_output":
            url = output.get("image_url") if isinstance(output, dict) else None
            output = [Part(type="computer_screenshot", image_url=url)]
        elif isinstance(output, dict):
            raise ApiError(400, f"{place}.output: give a text or a list.", f"{place}.output")
        elif self.type == "apply_patch_call_output" or self.type in HOSTED_CALLS:
            found = [to_json(each) for each in (self.results, self.outputs, self.error) if each]
            message = message_fields(output, place)
            lines = [self.status and f"Status: {self.status}", message["content"], *found]
            return {"role": "tool", "tool_call_id": self.call_id, **message, "content": "\n".join(filter(None, lines))}
        return {"role": "tool", "tool_call_id": self.call_id, **message_fields(output, place)}


def opening_length(items: list[Item]) -> int:
    """Counts the items before the model's first reply.

    Tools that are added after it stay out of the system prompt, so that the cached prefix remains valid.
    """
    given = (item.role != "assistant" and item.type in ("message", "additional_tools") for item in items)
    return len(list(takewhile(bool, given)))


def messages_of(items: list[Item]) -> list[Message]:
    """Converts items into messages. The reasoning, text and tool call items of one reply become one message."""
    messages: list[Message] = []

    def turn(*later_keys: str) -> Message:
        if not messages or messages[-1]["role"] != "assistant" or any(key in messages[-1] for key in later_keys):
            messages.append({"role": "assistant"})
        return messages[-1]

    opening = opening_length(items)
    for index, item in enumerate(items):
        place = f"input[{index}]"
        if item.type == "message" and item.role == "assistant":
            turn("content").update(message_fields(item.content, place))
        elif item.type == "message" and item.role:
            messages.append(message_fields(item.content, place) | {"role": ROLES.get(item.role, item.role)})
        elif item.type == "message":
            raise ApiError(400, f"{place}.role: a message needs a role.", f"{place}.role")
        elif item.type == "reasoning":
            parts = item.content or item.summary
            reasoning = parts if isinstance(parts, str) else "\n".join(part.text or "" for part in parts)
            turn("reasoning_content", "content", "tool_calls")["reasoning_content"] = reasoning
        elif item.type.endswith("_call"):
            turn().setdefault("tool_calls", []).append(item.call())
            if item.type in HOSTED_CALLS:
                messages.append(item.result(place))
        elif item.type.endswith(("_call_output", "_search_output")):
            messages.append(item.result(place))
        elif item.type == "additional_tools":
            if index > opening and (definitions := item.definitions()):
                messages.append({"role": "system", "content": f"These tools are now available too:\n{definitions}"})
        elif item.type not in HOSTED_ITEMS:
            message = f"{place}: an item of type {item.type[:40]!r} is not supported. Nothing is stored here."
            raise ApiError(400, message, f"{place}.type")
    return [{"content": ""} | message for message in messages]
