"""The body of /v1/responses, and its translation into a `ChatRequest`."""

from functools import cached_property
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from pagemill.server.api.common.prompt_fields import ChatGeneration
from pagemill.server.api.common.tools import log_hosted
from pagemill.server.api.responses.items import Item, messages_of, opening_length
from pagemill.server.api.responses.tools import Toolbox, ToolOrNamespace, full_name, offered_by
from pagemill.server.chat.request import ChatRequest, ToolMode
from pagemill.server.errors import ApiError
from pagemill.server.fields.base import MAX_MESSAGES, MAX_TOOLS, Body, JsonObject
from pagemill.server.fields.sampling import Generation


class Chosen(Body):
    type: str
    name: str | None = None
    namespace: str | None = None

    def names(self, toolbox: Toolbox) -> list[str]:
        if self.name:
            return toolbox.meant_by(full_name(self.name, self.namespace))
        return [self.type] if self.type in toolbox.tools else []


class ToolChoice(Chosen):
    type: Literal["function", "custom", "apply_patch", "shell", "local_shell", "tool_search", "allowed_tools"]
    mode: Literal["auto", "required"] | None = None
    tools: list[Chosen] | None = Field(None, max_length=MAX_TOOLS)

    def names(self, toolbox: Toolbox) -> list[str]:
        if self.type != "allowed_tools":
            return super().names(toolbox)
        return list(dict.fromkeys(name for one in self.tools or [] for name in one.names(toolbox)))


class Format(Body):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str | None = None
    json_schema: JsonObject | None = Field(default=None, alias="schema")
    strict: bool | None = None


class TextOptions(Body):
    format: Format = Format()


class ResponsesBody(ChatGeneration):
    MESSAGES_FIELD: ClassVar = "input"
    UNSUPPORTED: ClassVar = Generation.UNSUPPORTED | {
        **dict.fromkeys(("background", "return_token_ids"), (False,)),
        **dict.fromkeys(("previous_response_id", "conversation", "prompt", "moderation"), ()),
        "context_management": ([],),
        "top_logprobs": (0,),
        "n": (1,),
    }

    input: str | Annotated[list[Item], Field(max_length=MAX_MESSAGES, fail_fast=True)]
    instructions: str | None = None
    system: str = Field("", description="A system message that precedes the instructions.")
    max_output_tokens: int | None = Field(None, ge=1)
    max_tokens: int | None = Field(None, ge=1, description="Another name for max_output_tokens.")
    tools: list[ToolOrNamespace] = Field([], max_length=MAX_TOOLS)
    tool_choice: ToolMode | ToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    truncation: Literal["auto", "disabled"] = "disabled"
    include: list[str] = Field([], max_length=64)
    metadata: JsonObject = {}

    @cached_property
    def items(self) -> list[Item]:
        return [Item(role="user", content=self.input)] if isinstance(self.input, str) else self.input

    @cached_property
    def toolbox(self) -> Toolbox:
        opening = opening_length(self.items)
        listed = [*self.tools, *(tool for item in self.items[:opening] for tool in item.tools)]
        found = [tool for item in self.items[opening:] for tool in item.tools]
        log_hosted(tool.type for tool in listed + found if tool.hosted)
        return Toolbox(offered_by(listed), offered_by(found))

    def chat_request(self) -> ChatRequest:
        if "message.output_text.logprobs" in self.include:
            raise ApiError(400, "include: logprobs are given by /v1/chat/completions only.", "include", "unsupported")
        system = [{"role": "system", "content": text} for text in (self.system, self.instructions) if text]
        if not (messages := system + messages_of(self.items)):
            raise ApiError(400, "input is empty.", "input")
        wanted = self.text.format
        generation = self if wanted.type == "text" else self.with_response_format(wanted.type, wanted.json_schema)
        choice = self.tool_choice
        one = isinstance(choice, ToolChoice) and choice.type != "allowed_tools"
        mode = choice if isinstance(choice, str) else choice.mode or "auto"
        return ChatRequest(
            messages,
            [tool.function for tool in self.toolbox.tools.values()],
            generation,
            max_tokens=self.max_output_tokens or self.max_tokens,
            tool_choice="required" if one else mode,
            allowed_tools=None if isinstance(choice, str) else choice.names(self.toolbox),
            parallel_calls=self.parallel_tool_calls and not one,
            effort=self.effort,
            thinking_budget=self.thinking_budget,
            template_variables=self.template_variables,
            pixel_bounds=self.mm_processor_kwargs,
            truncate=self.truncation == "auto",
            param="input",
        )
