"""Turns messages as clients send them into the plain form that chat templates are written for."""

from typing import Any

from pagemill.server.errors import ApiError
from pagemill.server.fields.base import read_json
from pagemill.server.protocol.chat import Message, Part, ToolCall

ROLES = {"developer": "system", "function": "tool"}
TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
THOUGHT_PARTS = ("thinking", "reasoning")
MEDIA = ("image", "audio", "video", "file")


def plain_messages(messages: list[Message], field: str) -> list[dict[str, Any]]:
    """Every content becomes a string, and the system messages at the start become one. `field` is named in errors."""
    plain: list[dict[str, Any]] = []
    merged: list[str] = []  # into the first message
    # Media that the model is about to answer is refused. Media from earlier must not end the conversation.
    latest = max((index for index, message in enumerate(messages) if message.role == "user"), default=None)
    for index, message in enumerate(messages):
        role = ROLES.get(message.role, message.role)
        parts = message.content if isinstance(message.content, list) else [Part(text=message.content or "")]
        content = "".join(_text(part, index == latest, field) for part in parts if part.type not in THOUGHT_PARTS)
        if role == "system" and len(plain) == 1 and plain[0]["role"] == "system":
            merged.append(content)
            continue
        thoughts = "\n".join(part.thinking or part.text or "" for part in parts if part.type in THOUGHT_PARTS)
        optional = {
            "name": message.name,
            "tool_call_id": message.tool_call_id,
            "reasoning_content": message.reasoning_content or message.reasoning or thoughts,
            "tool_calls": [_call(call) for call in message.tool_calls],
        }
        content = content or message.refusal or ""
        plain.append({"role": role, "content": content} | {key: value for key, value in optional.items() if value})
    if merged:
        plain[0]["content"] = "\n\n".join([plain[0]["content"], *merged])
    return plain


def is_query(message: dict[str, Any]) -> bool:
    """Whether a person wrote this. Some frameworks send a tool's result as a user message, in the template's tags."""
    content = message["content"].strip()
    wrapped = content.startswith("<tool_response>") and content.endswith("</tool_response>")
    return message["role"] == "user" and not wrapped


def _text(part: Part, latest: bool, field: str) -> str:
    if part.type in TEXT_PARTS:
        text = part.refusal if part.type == "refusal" else part.text
        if text is None:
            raise ApiError(400, f"{field}: a content part of type {part.type!r} has no text.", field)
        return text
    medium = next((medium for medium in MEDIA if medium in part.type), None)
    if medium is None:
        raise ApiError(400, f"{field}: the content part type {part.type[:40]!r} is not known.", field)
    if latest:
        raise ApiError(400, f"This server takes text only. Remove the {medium} from the latest user message.", field)
    return f"[{medium} left out: this model reads text only]\n"


def _call(call: ToolCall) -> dict[str, Any]:
    arguments: Any = call.function.arguments
    if isinstance(arguments, str):
        try:
            parsed = read_json(arguments.strip() or "{}")
        except ValueError:
            parsed = arguments
        # A call that was cut short comes back in the history, and must not end the conversation either.
        arguments = parsed if isinstance(parsed, dict) else {} if parsed is None else {"arguments": arguments}
    return {"id": call.id, "type": "function", "function": {"name": call.function.name, "arguments": arguments}}
