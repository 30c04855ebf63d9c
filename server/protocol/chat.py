"""The body of /v1/chat/completions, and its translation."""

from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, AliasChoices, Field, ModelWrapValidatorHandler, PrivateAttr, model_validator

from pagemill.engine.ipc.messages import MAX_TOP_LOGPROBS
from pagemill.server.chat.conversation import past_call
from pagemill.server.chat.request import ChatRequest, Function, Message
from pagemill.server.errors import ApiError
from pagemill.server.fields.base import MAX_MESSAGES, MAX_TOOLS, Body, JsonObject
from pagemill.server.fields.sampling import Generation
from pagemill.server.images.flags import pixel_bounds
from pagemill.server.protocol.content import Parts, said
from pagemill.server.protocol.tools import ToolName, custom_function
from pagemill.server.text.template import Effort

ROLES = {"developer": "system", "function": "tool"}


def _template_variables(variables: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(variables.get("enable_thinking"), bool | None):
        raise ValueError("enable_thinking should be true or false")  # templates take "false" and 0 for unset
    return {name: value for name, value in variables.items() if value is not None}


TemplateVariables = Annotated[JsonObject, AfterValidator(_template_variables)]


class CalledFunction(Body):
    name: str
    arguments: str | JsonObject = ""


class CalledCustom(Body):
    name: str
    input: str = ""


class ToolCall(Body):
    id: str = ""
    function: CalledFunction

    def plain(self) -> dict[str, Any]:
        return past_call(self.id, self.function.name, self.function.arguments)


class CustomCall(Body):
    id: str = ""
    custom: CalledCustom

    def plain(self) -> dict[str, Any]:
        return past_call(self.id, self.custom.name, {"input": self.custom.input})


class ChatMessage(Body):
    UNSUPPORTED: ClassVar = {"function_call": ()}

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | Parts = ""
    name: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[ToolCall | CustomCall] = Field([], max_length=MAX_TOOLS)
    tool_call_id: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _asks_something(cls, data: Any) -> Any:
        """Sees the nulls, which are dropped later. A misspelt key would else be answered as an empty question."""
        if isinstance(data, dict) and data.get("role") == "user" and "content" not in data:
            raise ValueError("a user's message needs the field content")
        return data

    def plain(self, latest: bool) -> Message:
        message = {"role": ROLES.get(self.role, self.role), **said(self.content, latest, "messages")}
        optional = {
            "content": message["content"] or self.refusal,
            "name": self.name,
            "tool_call_id": self.tool_call_id,
            "reasoning_content": self.reasoning_content or self.reasoning,
            "tool_calls": [call.plain() for call in self.tool_calls],
        }
        return message | {key: value for key, value in optional.items() if value}


class FunctionTool(Body):
    name: ToolName
    description: str = ""
    parameters: JsonObject = {}
    strict: bool = False


class Tool(Body):
    type: Literal["function"] = "function"
    function: FunctionTool
    _shown: dict[str, Any] = PrivateAttr()  # the client's own keys in their order, as transformers would show them

    def plain(self) -> Function:
        return Function(self.function.name, self.function.parameters, self.function.strict, self._shown)

    @model_validator(mode="wrap")
    @classmethod
    def _keep(cls, data: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        tool = validate(data)
        if isinstance(data, dict):
            tool._shown = {key: value for key, value in data["function"].items() if value is not None}
        return tool


class CustomGrammar(Body):
    definition: str = ""


class CustomFormat(Body):
    grammar: CustomGrammar = CustomGrammar()


class Custom(Body):
    name: ToolName
    description: str | None = None
    format: CustomFormat = CustomFormat()


class CustomTool(Body):
    type: Literal["custom"] = "custom"
    custom: Custom

    def plain(self) -> Function:
        return custom_function(self.custom.name, self.custom.description, self.custom.format.grammar.definition)


class Name(Body):
    name: str


class NamedTool(Body):
    type: Literal["function", "custom"] = "function"
    function: Name = Field(validation_alias=AliasChoices("function", "custom"))


class ToolSubset(Body):
    mode: Literal["auto", "required"] = "auto"
    tools: list[NamedTool] = Field(max_length=MAX_TOOLS)


class AllowedTools(Body):
    type: Literal["allowed_tools"]
    allowed_tools: ToolSubset


class Reasoning(Body):
    effort: Effort | None = None


class Conversation(Body):
    """All that decides the prompt."""

    messages: list[ChatMessage] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    tools: list[Tool | CustomTool] = Field([], max_length=MAX_TOOLS)
    reasoning_effort: Effort | None = None
    reasoning: Reasoning = Reasoning()
    enable_thinking: bool | None = None
    chat_template_kwargs: TemplateVariables = {}
    mm_processor_kwargs: Annotated[JsonObject, AfterValidator(pixel_bounds)] = {}
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    def chat_request(self) -> ChatRequest:
        at = max((at for at, message in enumerate(self.messages) if message.role == "user"), default=None)
        # Agents put a tool's image in a user message after its result. Refusing that would end their loop.
        latest = None if at is None or (at and self.messages[at - 1].role == "tool") else self.messages[at]
        switch = {} if self.enable_thinking is None else {"enable_thinking": self.enable_thinking}
        return ChatRequest(
            [message.plain(message is latest) for message in self.messages],
            [tool.plain() for tool in self.tools],
            effort=self.reasoning_effort or self.reasoning.effort,
            template_variables=switch | self.chat_template_kwargs,
            pixel_bounds=self.mm_processor_kwargs,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
        )


class ChatBody(Generation, Conversation):
    UNSUPPORTED: ClassVar = Generation.UNSUPPORTED | {
        "modalities": (["text"], []),
        "functions": ([],),
        "function_call": ("none",),
        "documents": ([],),
        **dict.fromkeys(("echo", "add_special_tokens"), (False,)),
        **dict.fromkeys(("audio", "web_search_options", "moderation", "chat_template"), ()),
    }

    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    prompt_logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)
    tool_choice: Literal["none", "auto", "required"] | NamedTool | AllowedTools = "auto"
    parallel_tool_calls: bool = True
    thinking_token_budget: int | None = Field(None, ge=-1, description="-1 is no limit.")

    def chat_request(self) -> ChatRequest:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
        choice = self.tool_choice
        subset = choice.allowed_tools if isinstance(choice, AllowedTools) else None
        named = subset.tools if subset else [choice] if isinstance(choice, NamedTool) else None
        return replace(
            super().chat_request(),
            generation=self,
            max_tokens=self.max_completion_tokens or self.max_tokens,
            logprobs=self.top_logprobs if self.logprobs else None,
            prompt_logprobs=self.prompt_logprobs,
            tool_choice=choice if isinstance(choice, str) else subset.mode if subset else "required",
            allowed_tools=None if named is None else [tool.function.name for tool in named],
            parallel_calls=self.parallel_tool_calls and not isinstance(choice, NamedTool),
            thinking_budget=self.thinking_token_budget,
        )
