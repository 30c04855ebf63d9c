"""What every protocol needs in order to put its messages in the form that chat templates are written for."""

from itertools import takewhile
from typing import Any

from pagemill.server.chat.request import Message
from pagemill.server.errors import ApiError
from pagemill.server.fields.base import read_json


def one_system_prompt(messages: list[Message]) -> list[Message]:
    """The system messages at the start become one."""
    leading = [message["content"] for message in takewhile(lambda message: message["role"] == "system", messages)]
    return [messages[0] | {"content": "\n\n".join(leading)}, *messages[len(leading) :]] if leading else messages


def is_query(message: Message) -> bool:
    """Whether a person wrote this. Some frameworks send a tool's result as a user message, in the template's tags."""
    content = message["content"].strip()
    wrapped = content.startswith("<tool_response>") and content.endswith("</tool_response>")
    return message["role"] == "user" and not wrapped


def left_out(medium: str, latest: bool, param: str) -> str:
    """Media that the model is about to answer is refused. Media from earlier must not end the conversation."""
    if latest:
        raise ApiError(400, f"This server takes text only. Remove the {medium} from the latest user message.", param)
    return f"[{medium} left out: this model reads text only]\n"


def past_call(call_id: str, name: str, arguments: Any) -> dict[str, Any]:
    if isinstance(arguments, str):
        try:
            parsed = read_json(arguments.strip() or "{}")
        except ValueError:
            parsed = arguments
        # A call that was cut short comes back in the history, and must not end the conversation either.
        arguments = parsed if isinstance(parsed, dict) else {} if parsed is None else {"arguments": arguments}
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
