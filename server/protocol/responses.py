"""The body of /v1/responses, and its translation."""

import logging
from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal, Self

from pydantic import ConfigDict, Field, model_validator

from pagemill.server.chat.conversation import past_call
from pagemill.server.chat.request import ChatRequest, Effort, Function, Message
from pagemill.server.errors import ApiError
from pagemill.server.fields.base import MAX_MESSAGES, MAX_TOOLS, Body, JsonObject, parse, shallow
from pagemill.server.fields.sampling import Generation
from pagemill.server.protocol.chat import ROLES, TemplateVariables
from pagemill.server.protocol.content import Parts, said
from pagemill.server.protocol.tools import ToolName

log = logging.getLogger("pagemill")

CUSTOM_PARAMETERS = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class Item(Body):
    """A message, a thought, a call or a call's output. Items of hosted tools are passed over."""

    type: str = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | Parts = ""
    summary: Parts = []
    call_id: str = ""
    name: str = ""
    namespace: str | None = None
    arguments: str | JsonObject = ""
    input: str = ""
    output: Annotated[str | Parts | JsonObject, Field(union_mode="left_to_right")] = ""


class FlatTool(Body):
    """Only `function` and `custom` tools reach the model."""

    model_config = ConfigDict(extra="allow")

    type: str
    name: ToolName | None = None
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool | None = None
    format: JsonObject | None = None

    @model_validator(mode="after")
    def _can_be_echoed(self) -> Self:
        shallow(self.model_extra)
        return self


class ToolOrNamespace(FlatTool):
    tools: list[FlatTool] | None = Field(None, max_length=MAX_TOOLS)


class ToolChoice(Body):
    type: Literal["function", "custom", "allowed_tools"]
    name: str | None = None
    mode: Literal["auto", "required"] | None = None
    tools: list[FlatTool] | None = Field(None, max_length=MAX_TOOLS)

    def names(self) -> list[str]:
        return [one.name for one in ((self.tools or []) if self.type == "allowed_tools" else [self]) if one.name]


class Reasoning(Body):
    effort: Effort | None = None


class Format(Body):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str | None = None
    json_schema: JsonObject | None = Field(default=None, alias="schema")
    strict: bool | None = None


class TextOptions(Body):
    format: Format = Format()


@dataclass(frozen=True)
class Offered:
    """A tool as the client knows it."""

    name: str
    namespace: str | None
    tool: FlatTool


class ResponsesBody(Generation):
    UNSUPPORTED: ClassVar = Generation.UNSUPPORTED | {
        **dict.fromkeys(("store", "background", "return_token_ids"), (False,)),
        **dict.fromkeys(("previous_response_id", "conversation", "prompt", "moderation"), ()),
        "context_management": ([],),
        "top_logprobs": (0,),
        "n": (1,),
    }

    input: str | Annotated[list[Item], Field(max_length=MAX_MESSAGES, fail_fast=True)]
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    max_tokens: int | None = Field(None, ge=1, description="Another name for max_output_tokens.")
    tools: list[ToolOrNamespace] = Field([], max_length=MAX_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | ToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning: Reasoning = Reasoning()
    text: TextOptions = TextOptions()
    include: list[str] = Field([], max_length=64)
    metadata: JsonObject = {}
    chat_template_kwargs: TemplateVariables = {}
    thinking_token_budget: int | None = Field(None, ge=-1)

    def offered(self) -> dict[str, Offered]:
        """By the name that the model is shown."""
        offered = {}
        for entry in self.tools:
            namespace = entry.name if entry.type == "namespace" else None
            for tool in (entry.tools or []) if namespace else [entry]:
                if tool.type in ("function", "custom"):
                    if not tool.name:
                        raise ApiError(400, f"tools: a {tool.type} tool needs a name.", "tools")
                    offered[_full_name(tool.name, namespace)] = Offered(tool.name, namespace, tool)
        if len(offered) > MAX_TOOLS:
            raise ApiError(400, f"tools: there may be {MAX_TOOLS} at most.", "tools")
        return offered

    def chat_request(self) -> ChatRequest:
        if "message.output_text.logprobs" in self.include:
            raise ApiError(400, "include: logprobs are given by /v1/chat/completions only.", "include", "unsupported")
        if hosted := sorted({tool.type[:40] for tool in self.tools} - {"function", "custom", "namespace"}):
            log.info("Hosted tools are not run here, and were skipped: %a", hosted[:8])
        generation: Generation = self
        if (wanted := self.text.format).type != "text":
            schema = None if wanted.json_schema is None else {"schema": wanted.json_schema}
            answer = parse(Generation, {"response_format": {"type": wanted.type, "json_schema": schema}})
            generation = self.model_copy(update={"response_format": answer.response_format})
        choice = self.tool_choice
        one = isinstance(choice, ToolChoice) and choice.type != "allowed_tools"
        return ChatRequest(
            self._messages(),
            [_function(name, offered.tool) for name, offered in self.offered().items()],
            generation,
            max_tokens=self.max_output_tokens or self.max_tokens,
            tool_choice=choice if isinstance(choice, str) else "required" if one else choice.mode or "auto",
            allowed_tools=None if isinstance(choice, str) else choice.names(),
            parallel_calls=self.parallel_tool_calls and not one,
            effort=self.reasoning.effort,
            thinking_budget=self.thinking_token_budget,
            template_variables=self.chat_template_kwargs,
            param="input",
        )

    def _messages(self) -> list[Message]:
        """One reply of the model comes back as several items: a thought, a text and calls. They become one message."""
        messages: list[Message] = [{"role": "system", "content": self.instructions}] if self.instructions else []

        def turn(*later_keys: str) -> Message:
            if not messages or messages[-1]["role"] != "assistant" or any(key in messages[-1] for key in later_keys):
                messages.append({"role": "assistant"})
            return messages[-1]

        items = [Item(role="user", content=self.input)] if isinstance(self.input, str) else self.input
        latest = next((item for item in reversed(items) if item.type == "message" and item.role == "user"), None)
        for index, item in enumerate(items):
            if item.type == "message" and item.role == "assistant":
                turn("content").update(said(item.content, False, "input"))
            elif item.type == "message" and item.role:
                messages.append(said(item.content, item is latest, "input") | {"role": ROLES.get(item.role, item.role)})
            elif item.type == "reasoning":
                parts = item.content or item.summary
                thought = parts if isinstance(parts, str) else "\n".join(part.text or "" for part in parts)
                turn("reasoning_content", "content", "tool_calls")["reasoning_content"] = thought
            elif item.type in ("function_call", "custom_tool_call"):
                arguments = item.arguments if item.type == "function_call" else {"input": item.input}
                call = past_call(item.call_id, _full_name(item.name, item.namespace), arguments)
                turn().setdefault("tool_calls", []).append(call)
            elif item.type in ("function_call_output", "custom_tool_call_output"):
                if isinstance(item.output, dict):
                    raise ApiError(400, f"input[{index}].output: give a text or a list.", f"input[{index}].output")
                messages.append({"role": "tool", "tool_call_id": item.call_id, **said(item.output, False, "input")})
            elif item.type == "message":
                raise ApiError(400, f"input[{index}].role: a message needs a role.", f"input[{index}].role")
            elif not item.type.endswith(("_call", "_output")) and not item.type.startswith("mcp_"):
                message = f"input[{index}]: an item of type {item.type[:40]!r} cannot be read. Nothing is stored here."
                raise ApiError(400, message, f"input[{index}].type")
        if not messages:
            raise ApiError(400, "input is empty.", "input")
        return [{"content": ""} | message for message in messages]


def _full_name(name: str, namespace: str | None) -> str:
    return f"{namespace}.{name}" if namespace else name


def _function(name: str, tool: FlatTool) -> Function:
    description, parameters = tool.description, tool.parameters
    if tool.type == "custom":
        parameters = CUSTOM_PARAMETERS
        if grammar := (tool.format or {}).get("definition"):
            description = f"{description or ''}\n\nThe input follows this grammar:\n{grammar}".lstrip()
    shown = {"name": name, "description": description, "parameters": parameters, "strict": tool.strict or None}
    shown = {key: value for key, value in shown.items() if value is not None}
    return Function(name, parameters or {}, bool(tool.strict), shown)
