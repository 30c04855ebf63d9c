"""Converts the tools of a Responses request into the functions that the model is offered."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from pagemill.server.api.common.tools import ToolName, custom_function, function
from pagemill.server.chat.request import Function
from pagemill.server.errors import ApiError
from pagemill.server.fields.base import MAX_TOOLS, Body, JsonObject, check_depth


class _ApplyPatch(BaseModel):
    """Creates, changes or deletes one file."""

    type: Literal["create_file", "update_file", "delete_file"]
    path: str
    diff: str = Field(
        "",
        description="To create: every line of the file, with + before it. To update: hunks that each open with a line "
        "@@, and whose lines start with a space (unchanged), - or +. Give three unchanged lines round each change, and "
        "no line numbers or file headers.",
    )


class _Shell(BaseModel):
    """Runs shell commands, and gives each one's output and exit code."""

    commands: list[str]
    timeout_ms: int | None = None
    max_output_length: int | None = None


class _LocalShell(BaseModel):
    """Runs a program, and gives its output."""

    command: list[str] = Field(description="The program and its arguments.")
    env: dict[str, str] = {}
    working_directory: str | None = None
    timeout_ms: int | None = None


# The client runs these tools but sends no schema, since OpenAI's models were trained on them.
BUILT_IN: dict[str, type[BaseModel]] = {"apply_patch": _ApplyPatch, "shell": _Shell, "local_shell": _LocalShell}
SEARCH_PARAMETERS = {"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]}


class Environment(Body):
    type: str = "local"
    skills: list[JsonObject] = []


class FlatTool(Body):
    model_config = ConfigDict(extra="allow")

    type: str
    name: ToolName | None = None
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool | None = None
    format: JsonObject | None = None

    @model_validator(mode="after")
    def _can_be_echoed(self) -> Self:
        check_depth(self.model_extra)
        return self


class ToolOrNamespace(FlatTool):
    tools: list[FlatTool] | None = Field(None, max_length=MAX_TOOLS)
    execution: str | None = None
    environment: Environment | str | None = None

    @property
    def hosted(self) -> bool:
        if self.type == "tool_search":
            return self.execution != "client"
        if self.type in BUILT_IN:
            return isinstance(self.environment, Environment) and self.environment.type != "local"
        return self.type not in ("function", "custom", "namespace")


@dataclass(frozen=True)
class Offered:
    """A tool's type, name and namespace as the client knows them, with the function that the model sees."""

    type: str
    name: str
    namespace: str | None
    function: Function


def offered_by(entries: Iterable[ToolOrNamespace]) -> list[Offered]:
    offered = []
    for entry in entries:
        if entry.type == "namespace":
            members = [tool for tool in entry.tools or [] if tool.type in ("function", "custom")]
            # The namespace's description is shown once, with its first tool.
            if members and entry.description:
                about = f"{members[0].description or ''}\n\nAbout all tools of {entry.name}: {entry.description}"
                members[0] = members[0].model_copy(update={"description": about.lstrip()})
            offered += [_named(tool, entry.name) for tool in members]
        elif entry.type in ("function", "custom"):
            offered.append(_named(entry, None))
        elif not entry.hosted:
            offered.append(Offered(entry.type, entry.type, None, _built_in(entry)))
    return offered


class Toolbox:
    """All the tools of a request, keyed by the name that the model is shown."""

    def __init__(self, listed: list[Offered], found: list[Offered]) -> None:
        """The `found` tools are defined later in the conversation, by a tool search or by `additional_tools`."""
        self.tools = {each.function.name: each for each in listed}
        for each in found:
            self.tools.setdefault(each.function.name, replace(each, function=replace(each.function, deferred=True)))
        if len(self.tools) > MAX_TOOLS:
            raise ApiError(400, f"tools: there may be {MAX_TOOLS} at most.", "tools")

    def meant_by(self, name: str) -> list[str]:
        """Returns the tools that a name may refer to, or the name itself if there are none.

        Clients and models often leave out the namespace.
        """
        if name in self.tools:
            return [name]
        return [shown for shown, tool in self.tools.items() if name in (tool.name, tool.namespace)] or [name]

    def called(self, name: str) -> Offered:
        """Returns the tool that the model called.

        An unknown one is passed on as a function for the client to refuse.
        """
        [shown, *others] = self.meant_by(name)
        if not others and (tool := self.tools.get(shown)) and name in (shown, tool.name):
            return tool
        return Offered("function", name, None, function(name, None, None))


def full_name(name: str, namespace: str | None) -> str:
    return f"{namespace}.{name}" if namespace else name


def call_fields(tool_type: str, arguments: dict[str, Any]) -> dict[str, Any]:
    """Returns the fields of a built-in tool's call item. Raises ValueError if the arguments do not fit the tool."""
    if tool_type == "tool_search":
        return {"execution": "client", "arguments": arguments}
    values = BUILT_IN[tool_type].model_validate(arguments).model_dump(exclude_none=True)
    if tool_type != "apply_patch":
        return {"action": values | ({"type": "exec"} if tool_type == "local_shell" else {})}
    if values["type"] == "delete_file":
        del values["diff"]
    return {"operation": values}


def _named(tool: FlatTool, namespace: str | None) -> Offered:
    if not tool.name:
        raise ApiError(400, f"tools: a {tool.type} tool needs a name.", "tools")
    name = full_name(tool.name, namespace)
    if tool.type == "custom":
        shown = custom_function(name, tool.description, (tool.format or {}).get("definition"))
    else:
        shown = function(name, tool.description, tool.parameters, bool(tool.strict))
    return Offered(tool.type, tool.name, namespace, shown)


def _built_in(tool: ToolOrNamespace) -> Function:
    if tool.type == "tool_search":
        return function(tool.type, tool.description or "Finds further tools.", tool.parameters or SEARCH_PARAMETERS)
    schema = _SCHEMAS[tool.type]
    skills = tool.environment.skills if isinstance(tool.environment, Environment) else []
    lines = [f"The skill {each.get('name')} is in {each.get('path')}: {each.get('description')}" for each in skills]
    return function(tool.type, "\n".join([BUILT_IN[tool.type].__doc__ or "", *lines]), schema)


def _schema(arguments: type[BaseModel]) -> dict[str, Any]:
    """Returns the JSON schema of a built-in tool, without titles and defaults, which would only cost tokens."""
    schema = arguments.model_json_schema()
    properties = {
        name: {key: value for key, value in each.items() if key not in ("title", "default")}
        for name, each in schema["properties"].items()
    }
    return {"type": "object", "properties": properties, "required": schema["required"]}


_SCHEMAS = {name: _schema(arguments) for name, arguments in BUILT_IN.items()}
