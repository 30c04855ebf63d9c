"""The body of /v1/chat/completions."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, ModelWrapValidatorHandler, PrivateAttr, field_validator, model_validator

from pagemill.engine.ipc.messages import MAX_TOP_LOGPROBS
from pagemill.server.fields.base import MAX_MESSAGES, MAX_TOOLS, Body, JsonObject
from pagemill.server.fields.sampling import Generation

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
ToolName = Annotated[str, Field(pattern=r"""^[^\s<>"'\\]+$""", max_length=256)]


class Part(Body):
    type: str = "text"
    text: str | None = None
    refusal: str | None = None
    thinking: str | None = None


Parts = Annotated[list[Part], Field(max_length=MAX_MESSAGES, fail_fast=True)]


class CalledFunction(Body):
    name: str
    arguments: str | JsonObject = ""


class ToolCall(Body):
    id: str = ""
    function: CalledFunction


class Message(Body):
    UNSUPPORTED: ClassVar = {"function_call": ()}

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | Parts = ""
    name: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[ToolCall] = Field([], max_length=MAX_TOOLS)
    tool_call_id: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _asks_something(cls, data: Any) -> Any:
        """Sees the nulls, which are dropped later. A misspelt key would else be answered as an empty question."""
        if isinstance(data, dict) and data.get("role") == "user" and "content" not in data:
            raise ValueError("a user's message needs the field content")
        return data


class Function(Body):
    name: ToolName
    description: str = ""
    parameters: JsonObject = {}
    strict: bool = False


class Tool(Body):
    type: Literal["function"] = "function"
    function: Function
    _as_sent: dict[str, Any] = PrivateAttr()

    @property
    def as_sent(self) -> dict[str, Any]:
        """With the client's own keys in their order, as transformers would show the tool to the model."""
        return self._as_sent

    @model_validator(mode="wrap")
    @classmethod
    def _keep(cls, data: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        tool = validate(data)
        if isinstance(data, dict):
            function = {key: value for key, value in data["function"].items() if value is not None}
            tool._as_sent = {"type": "function", "function": function}
        return tool


class Name(Body):
    name: str


class NamedTool(Body):
    type: Literal["function"] = "function"
    function: Name


class ToolSubset(Body):
    mode: Literal["auto", "required"] = "auto"
    tools: list[NamedTool] = Field(max_length=MAX_TOOLS)


class AllowedTools(Body):
    type: Literal["allowed_tools"]
    allowed_tools: ToolSubset


class Conversation(Body):
    """All that decides the prompt."""

    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    tools: list[Tool] = Field([], max_length=MAX_TOOLS)
    reasoning_effort: Effort | None = None
    chat_template_kwargs: JsonObject = {}
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    @field_validator("chat_template_kwargs")
    @classmethod
    def _thinking_is_boolean(cls, variables: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(variables.get("enable_thinking"), bool | None):
            raise ValueError("enable_thinking should be true or false")  # templates take "false" and 0 for unset
        return {name: value for name, value in variables.items() if value is not None}

    def template_variables(self) -> dict[str, Any]:
        effort = self.reasoning_effort
        implied = {"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}
        return implied | self.chat_template_kwargs


class ChatBody(Generation, Conversation):
    UNSUPPORTED: ClassVar = Generation.UNSUPPORTED | {
        "modalities": (["text"], []),
        "functions": ([],),
        "function_call": ("none",),
        "documents": ([],),
        **dict.fromkeys(("store", "echo", "add_special_tokens"), (False,)),
        **dict.fromkeys(("audio", "web_search_options", "moderation", "chat_template", "prompt_logprobs"), ()),
    }

    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    tool_choice: Literal["none", "auto", "required"] | NamedTool | AllowedTools = "auto"
    parallel_tool_calls: bool = True
    thinking_token_budget: int | None = Field(None, ge=-1, description="-1 is no limit.")
