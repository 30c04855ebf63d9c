"""Tool helpers that the APIs share. A `custom` tool takes free text, which the model writes as one parameter."""

import logging
from collections.abc import Iterable
from typing import Annotated, Any

import msgspec
from pydantic import Field

from pagemill.server.chat.request import Function
from pagemill.server.fields.base import read_json

log = logging.getLogger("pagemill")

CUSTOM_PARAMETERS = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}

ToolName = Annotated[str, Field(pattern=r"""^[^\s<>"'\\]+$""", max_length=256)]


def function(name: str, description: str | None, parameters: dict[str, Any] | None, strict: bool = False) -> Function:
    shown = {"name": name, "description": description, "parameters": parameters, "strict": strict or None}
    return Function(name, parameters or {}, strict, {key: value for key, value in shown.items() if value is not None})


def custom_function(name: str, description: str | None, grammar: Any) -> Function:
    if grammar:
        description = f"{description or ''}\n\nThe input follows this grammar:\n{grammar}".lstrip()
    return function(name, description, CUSTOM_PARAMETERS)


def custom_input(arguments: str) -> str:
    """Extracts a custom tool's input string from its arguments, even if the model gave the parameter another name."""
    try:
        values = read_json(arguments)
    except ValueError:
        return ""
    value = values.get("input", next(iter(values.values()), ""))
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


def log_hosted(types: Iterable[str]) -> None:
    if hosted := sorted({each[:40] for each in types}):
        log.info("Hosted tools are not run here, and were skipped: %a", hosted[:8])
