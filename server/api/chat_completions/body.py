"""The body of /v1/chat/completions, and its translation into a `ChatRequest`."""

from dataclasses import replace
from typing import Any, ClassVar, Literal, Self

from pydantic import AliasChoices, Field, ModelWrapValidatorHandler, PrivateAttr, model_validator

from pagemill.server.api.common.content import ROLES, Parts, as_url, message_fields
from pagemill.server.api.common.prompt_fields import ChatGeneration, PromptFields
from pagemill.server.api.common.tools import ToolName, custom_function
from pagemill.server.chat.prompts.conversation import past_call
from pagemill.server.chat.request import ChatRequest, Function, Message, ToolMode
from pagemill.server.errors import ApiError
from pagemill.server.fields.base import MAX_MESSAGES, MAX_TOOLS, Body, JsonObject
from pagemill.server.fields.foreign import EMPTY
from pagemill.server.fields.sampling import Generation, LogprobTokenIds


class CalledFunction(Body):
    name: str
    arguments: str | JsonObject = ""


class CalledCustom(Body):
    name: str
    input: str = ""


class ToolCall(Body):
    id: str = ""
    function: CalledFunction

    def converted(self) -> dict[str, Any]:
        return past_call(self.id, self.function.name, self.function.arguments)


class CustomCall(Body):
    id: str = ""
    custom: CalledCustom

    def converted(self) -> dict[str, Any]:
        return past_call(self.id, self.custom.name, {"input": self.custom.input})


def _image_part(image: Any) -> dict[str, Any]:
    """Converts an entry of Ollama's `images` into a content part. It may be bare base64, a URL, or a part."""
    if isinstance(image, dict):
        image = image.get("image_url", image)
    return {"type": "image_url", "image_url": as_url(image)}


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
    prefix: bool = Field(
        False, validation_alias=AliasChoices("prefix", "partial"), description="It is to be continued."
    )

    @classmethod
    def translate_fields(cls, data: dict[str, Any]) -> dict[str, Any]:
        """Translates Ollama's fields: `thinking` holds a message's reasoning, and `images` go before its text."""
        if isinstance(data.get("thinking"), str):
            data.setdefault("reasoning", data["thinking"])
        if (images := data.get("images")) in EMPTY:
            return data
        if not isinstance(images, list) or len(images) > MAX_MESSAGES:
            raise ValueError(f"images should be a list of {MAX_MESSAGES:,} at most")
        content = data.get("content", "")
        parts = content if isinstance(content, list) else [{"text": content}]
        return data | {"content": [*map(_image_part, images), *parts]}

    @model_validator(mode="before")
    @classmethod
    def _requires_content(cls, data: Any) -> Any:
        """Refuses a user message without `content`, so that a misspelt key is not answered as an empty question.

        This runs before nulls are dropped, so `"content": null` is accepted.
        """
        if isinstance(data, dict) and data.get("role") == "user" and "content" not in data:
            raise ValueError("a user's message needs the field content")
        return data

    def converted(self, place: str) -> Message:
        message = {"role": ROLES.get(self.role, self.role), **message_fields(self.content, place)}
        optional = {
            "content": message["content"] or self.refusal,
            "name": self.name,
            "tool_call_id": self.tool_call_id,
            "reasoning_content": self.reasoning_content or self.reasoning,
            "tool_calls": [call.converted() for call in self.tool_calls],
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
    # This keeps the client's keys in their order, so that the prompt matches the one that transformers renders.
    _shown: dict[str, Any] = PrivateAttr()

    def converted(self) -> Function:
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

    def converted(self) -> Function:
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


class Conversation(PromptFields):
    """The fields that determine the prompt. /tokenize takes them too."""

    messages: list[ChatMessage] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    system: str | Parts = Field("", description="A system message that precedes the others.")
    tools: list[Tool | CustomTool] = Field([], max_length=MAX_TOOLS)
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    def chat_request(self) -> ChatRequest:
        system = [{"role": "system", **message_fields(self.system, "system")}] if self.system else []
        return ChatRequest(
            system + [message.converted(f"messages[{at}]") for at, message in enumerate(self.messages)],
            [tool.converted() for tool in self.tools],
            effort=self.effort,
            template_variables=self.template_variables,
            pixel_bounds=self.mm_processor_kwargs,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message or any(each.prefix for each in self.messages[-1:]),
        )


class ChatBody(ChatGeneration, Conversation):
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
    top_logprobs: int = Field(0, ge=0)
    logprob_token_ids: LogprobTokenIds = []
    prompt_logprobs: int | None = Field(None, ge=0)
    tool_choice: ToolMode | NamedTool | AllowedTools = "auto"
    parallel_tool_calls: bool = True

    def prompt_top_logprobs(self) -> tuple[int | None, int | None]:
        return None, self.prompt_logprobs

    def chat_request(self) -> ChatRequest:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
        choice = self.tool_choice
        mode: ToolMode
        if isinstance(choice, AllowedTools):
            mode, named = choice.allowed_tools.mode, choice.allowed_tools.tools
        elif isinstance(choice, NamedTool):
            mode, named = "required", [choice]
        else:
            mode, named = choice, None
        return replace(
            super().chat_request(),
            generation=self,
            max_tokens=self.max_completion_tokens or self.max_tokens,
            logprobs=self.top_logprobs if self.logprobs else None,
            logprob_token_ids=self.logprob_token_ids,
            prompt_logprobs=self.prompt_logprobs,
            tool_choice=mode,
            allowed_tools=None if named is None else [tool.function.name for tool in named],
            parallel_calls=self.parallel_tool_calls and not isinstance(choice, NamedTool),
            thinking_budget=self.thinking_budget,
        )
