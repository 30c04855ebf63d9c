"""The body of Anthropic's /v1/messages and /v1/messages/count_tokens, and its translation into a `ChatRequest`."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from pagemill.server.api.common.content import MAX_NAME, Part, Parts, as_url, message_fields
from pagemill.server.api.common.prompt_fields import ChatGeneration
from pagemill.server.api.common.tools import ToolName, function, log_hosted
from pagemill.server.chat.prompts.conversation import past_call
from pagemill.server.chat.request import ChatRequest, Function, Message
from pagemill.server.errors import ApiError
from pagemill.server.fields.base import MAX_MESSAGES, MAX_TOOLS, Body, JsonObject, check_depth, to_json
from pagemill.server.fields.sampling import Generation, StopStrings
from pagemill.server.text.template import Effort

# Claude Code starts its system prompt with this line. It may change with each request, which would defeat the cache.
BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
BETWEEN_BLOCKS = "\n\n"
CALLS, RESULTS = ("tool_use", "server_tool_use", "mcp_tool_use"), ("tool_result", "mcp_tool_result")
# Only Anthropic's servers can use these blocks, so they are left out of the prompt.
IGNORED_BLOCKS = ("redacted_thinking", "fallback", "mcp_tool_listing")
# The client runs these tools, but only Anthropic's models know their schemas.
UNDESCRIBED_TOOLS = ("bash_", "text_editor_", "memory_", "computer_", "browser_")


class Tool(Body):
    type: str = "custom"
    name: ToolName | None = None
    description: str | None = None
    input_schema: JsonObject | None = None
    input_examples: list[JsonObject] = []
    strict: bool = False
    defer_loading: bool = False

    @model_validator(mode="after")
    def _can_be_shown(self) -> Self:
        if self.type.startswith(UNDESCRIBED_TOOLS):
            raise ValueError(f"this model does not know {self.type[:40]!r}. Leave out type, and give an input_schema")
        if self.type == "custom" and not self.name:
            raise ValueError("a tool needs a name")
        return self

    def converted(self) -> Function:
        assert self.name
        examples = [f"Example input: {to_json(each)}" for each in self.input_examples]
        description = "\n".join(filter(None, [self.description, *examples]))
        return function(self.name, description or None, self.input_schema, self.strict)


class ChangedTool(Body):
    """The subject of a `tool_addition` or `tool_removal` block: an existing tool's name, or a new tool."""

    name: str = ""
    definition: Tool | None = None


class Format(Body):
    type: Literal["json_schema"] = "json_schema"
    json_schema: JsonObject = Field(alias="schema")


class OutputConfig(Body):
    effort: Effort | None = None
    format: Format | None = None


class Source(Body):
    type: str
    data: str = ""
    url: str = ""
    content: str | Parts = ""


class Content(Part):
    """A block that a tool's result may hold: text, an image, a document, a search result, or a tool's name."""

    source: Source | str | None = None
    title: str | None = None
    context: str | None = None
    content: str | Parts = ""
    tool_name: str = ""
    tool: ChangedTool = ChangedTool()

    def file_name(self) -> str:
        return (self.title or "")[:MAX_NAME]

    def file_source(self) -> object:
        if not isinstance(self.source, Source):
            return super().file_source()
        return as_url(self.source.data) if self.source.type == "base64" else self.source.url

    def parts(self) -> list[Part]:
        """Expands a text document, a search result or a compaction summary into text parts."""
        source = self.source
        if self.type == "search_result":
            about, body = [self.title, source if isinstance(source, str) else None], self.content
        elif self.type == "document" and isinstance(source, Source) and source.type in ("text", "content"):
            about, body = [self.title, self.context], source.data or source.content
        elif self.type == "document":
            about, body = [self.context], [self]
        elif self.type == "compaction" and isinstance(self.content, str):
            about, body = [], self.content
        else:
            return [self]
        parts = [Part(text=body)] if isinstance(body, str) else body
        return [Part(text=line) for line in about if line] + parts


class Block(Content):
    content: str | Annotated[list[Content], Field(max_length=MAX_MESSAGES, fail_fast=True)] = ""  # type: ignore[assignment]
    id: str = ""
    name: str = ""
    input: JsonObject = {}
    tool_use_id: str = ""
    is_error: bool = False
    status: Literal["running", "completed", "failed"] = "completed"

    @model_validator(mode="before")
    @classmethod
    def _hosted_result_as_text(cls, data: Any) -> Any:
        """Turns a hosted tool's result into JSON text. Conversations that began at Anthropic may hold one."""
        if isinstance(data, dict) and (kind := str(data.get("type"))).endswith("_tool_result") and kind not in RESULTS:
            found = data.get("content")
            entries = [each for each in (found if isinstance(found, list) else [found]) if isinstance(each, dict)]
            readable = [{key: each[key] for key in each if not key.startswith("encrypted_")} for each in entries]
            return data | {"type": "tool_result", "content": to_json(check_depth(readable))}
        return data


class Turn(Body):
    role: Literal["user", "assistant", "system"]
    content: str | Annotated[list[Block], Field(max_length=MAX_MESSAGES, fail_fast=True)] = ""
    # A system message may change the reasoning effort.
    output_config: OutputConfig = OutputConfig()

    @model_validator(mode="after")
    def _requires_content(self) -> Self:
        if not self.model_fields_set & {"content", "output_config"}:
            raise ValueError("a message needs content")
        return self

    def blocks(self) -> list[Block]:
        return [Block(text=self.content)] if isinstance(self.content, str) else self.content


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class MessagesBody(ChatGeneration):
    MESSAGES_FIELD: ClassVar = "messages"
    UNSUPPORTED: ClassVar = Generation.UNSUPPORTED | {
        **dict.fromkeys(("container", "thread"), ()),
        "mcp_servers": ([],),
        "return_token_ids": (False,),
        "n": (1,),
    }

    messages: list[Turn] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    system: str | Parts = ""
    max_tokens: int | None = Field(None, ge=0, description="0 only fills the prefix cache.")
    stop_sequences: StopStrings = []
    tools: list[Tool] = Field([], max_length=MAX_TOOLS)
    tool_choice: ToolChoice = ToolChoice()
    output_config: OutputConfig = OutputConfig()
    output_format: Format | None = Field(None, description="An older name for output_config.format.")

    def chat_request(self) -> ChatRequest:
        log_hosted(tool.type for tool in self.tools if tool.type != "custom")
        tools = [tool for tool in self.tools if tool.type == "custom"]
        history = _History({each.name: each for each in (tool.converted() for tool in tools if tool.defer_loading)})
        messages = [*self._system(), *history.messages(self.messages)]
        if not messages:
            raise ApiError(400, "messages has no content.", "messages")
        choice, last = self.tool_choice, messages[-1]
        configs = [self.output_config, *(turn.output_config for turn in self.messages)]
        effort = next((config.effort for config in reversed(configs) if config.effort), self.effort)
        thinks = bool(self.thinking_switch) and effort != "none"
        functions = [replace(tool.converted(), deferred=tool.name in history.defined) for tool in tools]
        return ChatRequest(
            messages,
            [*functions, *history.added.values()],
            self._generation(),
            max_tokens=self.max_tokens,
            tool_choice="required" if choice.type == "any" or choice.type == "tool" else choice.type,
            allowed_tools=[choice.name] if choice.type == "tool" else None,
            parallel_calls=not choice.disable_parallel_tool_use and choice.type != "tool",
            effort=effort if thinks else None,
            thinking_budget=self.thinking_budget if thinks else None,
            template_variables={"enable_thinking": thinks} | self.chat_template_kwargs,
            pixel_bounds=self.mm_processor_kwargs,
            continue_final_message=last["role"] == "assistant" and "tool_calls" not in last,
        )

    def _system(self) -> list[Message]:
        parts = [Part(text=self.system)] if isinstance(self.system, str) else self.system
        texts = [BILLING_LINE.sub("", part.as_text("system")) for part in parts]
        return [{"role": "system", "content": BETWEEN_BLOCKS.join(filter(None, texts))}] if any(texts) else []

    def _generation(self) -> Generation:
        generation = self.model_copy(update={"stop": self.stop_sequences or self.stop})
        if wanted := self.output_config.format or self.output_format:
            return generation.with_response_format("json_schema", wanted.json_schema)
        return generation


class _History:
    """Converts Anthropic's turns and content blocks into the messages that chat templates take."""

    def __init__(self, deferred: dict[str, Function]) -> None:
        self._deferred = deferred
        # These are the deferred tools whose definitions a message has already shown to the model.
        self.defined: set[str] = set()
        # These are the tools that are defined in a message, and not in `tools`.
        self.added: dict[str, Function] = {}

    def messages(self, turns: list[Turn]) -> Iterator[Message]:
        """Yields the converted messages. Consecutive turns with the same role are merged."""
        for role, run in groupby(range(len(turns)), lambda at: turns[at].role):
            indices = list(run)
            blocks = [block for at in indices for block in turns[at].blocks()]
            place = f"messages[{indices[0]}]" if len(indices) == 1 else f"messages[{indices[0]}:{indices[-1] + 1}]"
            if role == "assistant":
                yield from self._replies(blocks, place)
                continue
            results = [self._result(block, place) for block in blocks if block.type in RESULTS]
            rest = self._message_fields([block for block in blocks if block.type not in RESULTS], place)
            yield from results
            if rest["content"].strip() or (role == "user" and not results):
                yield {"role": role, **rest} | ({"aside": True} if results else {})

    def _replies(self, blocks: list[Block], place: str) -> Iterator[Message]:
        """Yields an assistant turn as one message, or as several if the results of hosted tools divide it."""
        for are_results, group in groupby(blocks, lambda block: block.type in RESULTS):
            if are_results:
                yield from (self._result(block, place) for block in group)
                continue
            run = [block for block in group if block.type not in IGNORED_BLOCKS]
            message = message_fields(
                [part for block in run if block.type not in CALLS for part in block.parts()], place
            )
            if calls := [past_call(block.id, block.name, block.input) for block in run if block.type in CALLS]:
                message["tool_calls"] = calls
            if any(message.values()):
                yield {"role": "assistant", **message}

    def _result(self, block: Block, place: str) -> Message:
        message = self._message_fields(block.content, place)
        if block.is_error or block.status == "failed":
            message["content"] = f"Error: {message['content']}"
        elif block.status == "running":
            message["content"] = f"Still running: {message['content']}"
        return {"role": "tool", "tool_call_id": block.tool_use_id, **message}

    def _message_fields(self, content: str | Sequence[Content], place: str) -> Message:
        if isinstance(content, str):
            return {"content": content}
        parts = [part for block in content for part in self._parts(block)]
        return message_fields(parts, place, BETWEEN_BLOCKS)

    def _parts(self, block: Content) -> list[Part]:
        if block.type == "tool_removal":
            return [Part(text=f"The tool {block.tool.name} is no longer available.")]
        if block.type not in ("tool_reference", "tool_addition"):
            return block.parts()
        if block.tool.definition:
            return self._add(block.tool.definition)
        name = block.tool_name or block.tool.name
        if name in self.defined or name not in self._deferred:
            return [Part(text=f"The tool {name} is available.")]
        self.defined.add(name)
        return [Part(text=self._deferred[name].definition())]

    def _add(self, tool: Tool) -> list[Part]:
        if tool.type != "custom":
            log_hosted([tool.type])
            return []
        added = replace(tool.converted(), deferred=True)
        self.added[added.name] = added
        if len(self.added) > MAX_TOOLS:
            raise ApiError(400, f"messages: they may define {MAX_TOOLS} tools at most.", "messages")
        return [Part(text=added.definition())]
