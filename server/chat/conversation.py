"""What every protocol needs in order to put its messages in the form that chat templates are written for."""

from itertools import takewhile
from typing import Any

from pagemill.server.chat.request import Message
from pagemill.server.fields.base import read_json


def one_system_prompt(messages: list[Message]) -> list[Message]:
    """The system messages at the start become one."""
    leading = [message["content"] for message in takewhile(lambda message: message["role"] == "system", messages)]
    return [messages[0] | {"content": "\n\n".join(leading)}, *messages[len(leading) :]] if leading else messages


def is_query(message: Message) -> bool:
    """Whether this is a new task. Some frameworks send a tool's result as a user message, in the template's tags."""
    content = message["content"].strip()
    wrapped = content.startswith("<tool_response>") and content.endswith("</tool_response>")
    return message["role"] == "user" and not wrapped and not message.get("aside")


def past_call(call_id: str, name: str, arguments: Any) -> dict[str, Any]:
    arguments = read_arguments(arguments) if isinstance(arguments, str) else arguments
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def read_arguments(text: str) -> dict[str, Any]:
    """Always an object: a call that was cut short comes back in the history, and must not end the conversation."""
    try:
        parsed = read_json(text.strip() or "{}")
    except ValueError:
        parsed = text
    return parsed if isinstance(parsed, dict) else {} if parsed is None else {"arguments": text}
