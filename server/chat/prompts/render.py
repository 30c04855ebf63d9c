"""Renders a conversation and tokenises it, once."""

import secrets
from dataclasses import dataclass, replace
from typing import Any

from pagemill.engine.ipc.messages import Image
from pagemill.server.chat.prompts.attachments import with_attachments
from pagemill.server.chat.prompts.conversation import in_call_order, is_query, one_system_prompt
from pagemill.server.chat.prompts.placeholders import encode_with_images
from pagemill.server.chat.request import ChatRequest, Thinking
from pagemill.server.errors import ApiError
from pagemill.server.text import Text
from pagemill.server.text.template import CallForm, ChatTemplate
from pagemill.server.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class ChatPrompt:
    tokens: list[int]
    # Later prompts are likely to share the prefixes that end at these positions. See `Request.hints`.
    hints: list[int]
    thinking: Thinking
    images: list[Image]

    def last(self, count: int) -> "ChatPrompt":
        """Keeps the last `count` tokens. An image that the cut would split is dropped whole."""
        cut = max(len(self.tokens) - count, 0)
        cut = next((image.end for image in self.images if image.start < cut < image.end), cut)
        images = [replace(image, start=image.start - cut) for image in self.images if image.start >= cut]
        return ChatPrompt(self.tokens[cut:], [hint - cut for hint in self.hints if hint > cut], self.thinking, images)


def chat_prompt(text: Text, chat: ChatRequest, limit: int, open_reasoning: bool = False) -> ChatPrompt:
    """Renders and tokenises a conversation. Raises TooLong if it is far beyond `limit` tokens.

    If the model would open its own reasoning, `open_reasoning` puts <think> in the prompt instead.
    """
    template, tokenizer = text.template, text.tokenizer
    if template is None or not tokenizer.present:
        message = "This model has no chat template. Use /v1/completions, or pass --chat-template."
        raise ApiError(400, message, chat.param)
    chat = with_attachments(chat, text)
    messages = tokenizer.escape(one_system_prompt(in_call_order(chat.messages)))
    continued = chat.continue_final_message
    variables = _variables(text, template, chat)

    rendered = _render(template, messages, variables, continued)
    thinking = _thinking(template, rendered, continued)
    if thinking == "maybe" and open_reasoning:
        rendered, thinking = rendered + "<think>\n", "open"
    if chat.images:
        tokens, images = encode_with_images(rendered, chat, text, limit, bool(variables.get("add_vision_id")))
    else:
        tokens, images = tokenizer.encode(rendered, limit), []

    last_query = max((index for index, message in enumerate(messages) if is_query(message)), default=0)
    replies = sum(message["role"] == "assistant" for message in messages[last_query:])
    hints = _hints(template, tokenizer, tokens, replies + variables["add_generation_prompt"])
    return ChatPrompt(tokens, hints, thinking, images)


def call_form(text: Text, chat: ChatRequest) -> CallForm | None:
    """Returns the tool call format that this request's prompt asks the model for."""
    if text.template is None:
        return None
    first = one_system_prompt(chat.messages)[0]
    system = [{"role": "system", "content": first["content"]}] if first["role"] == "system" else []
    return text.template.call_form(system, _variables(text, text.template, chat))


def _variables(text: Text, template: ChatTemplate, chat: ChatRequest) -> dict[str, Any]:
    tokenizer = text.tokenizer
    implied = {"reasoning_effort": chat.effort, "enable_thinking": chat.effort != "none"} if chat.effort else {}
    variables = template.with_known_effort(text.template_defaults | implied | tokenizer.escape(chat.template_variables))
    variables["add_generation_prompt"] = chat.add_generation_prompt and not chat.continue_final_message
    listed = [tool for tool in chat.tools if not tool.deferred] or chat.tools
    variables["tools"] = tokenizer.escape([{"type": "function", "function": tool.shown} for tool in listed]) or None
    return variables


def _render(template: ChatTemplate, messages: list[dict[str, Any]], variables: dict[str, Any], continued: bool) -> str:
    mark = secrets.token_hex(8)
    messages = [dict(message) for message in messages]
    if continued:
        last = messages[-1]
        field = "reasoning_content" if not last["content"] and "reasoning_content" in last else "content"
        last[field] += f"{mark} "
    if template.needs_user and not any(map(is_query, messages)):
        messages.insert(1 if messages[0]["role"] == "system" else 0, {"role": "user", "content": ""})

    rendered = _render_in_place(template, messages, variables)

    if not continued:
        return rendered
    start, found, rest = rendered.partition(mark)
    if not found:
        raise ApiError(400, "The chat template leaves out the message to be continued.", "continue_final_message")
    # A marker and a space were appended to the message to find its end. If the template trimmed that space, the
    # message's own trailing whitespace is trimmed too.
    return start if rest.startswith(" ") else start.rstrip()


def _render_in_place(template: ChatTemplate, messages: list[dict[str, Any]], variables: dict[str, Any]) -> str:
    """Renders late system messages, and user messages marked `aside`, as if they were tool results.

    The template then does not take them for a new query, so earlier turns render as they did before.
    """
    mark = secrets.token_hex(8)
    openings = {role: f"<tool_response>{role}{mark}" for role in ("system", "user")}
    closing = f"{mark}</tool_response>"
    late = not template.takes_late_system
    wrapped = [message for message in messages[1:] if message.get("aside") or (late and message["role"] == "system")]
    for message in wrapped:
        message.update(role="user", content=openings[message["role"]] + message["content"].strip() + closing)
    rendered = template.render(messages, variables)
    if wrapped:
        header = template.user_header
        rendered = rendered.replace(f"{header}\n{openings['system']}", header.replace("user", "system") + "\n")
        for tag in (*openings.values(), closing):
            rendered = rendered.replace(tag, "")
    return rendered


def _thinking(template: ChatTemplate, rendered: str, continued: bool) -> Thinking:
    if not template.thinks:
        return "no"
    if continued:
        turn = rendered.rpartition(template.assistant_header or "\0")[2]
        return "resumed" if turn.rfind("<think>") > turn.rfind("</think>") else "no"
    end = rendered[-64:].rstrip()
    if end.endswith("<think>"):
        return "open"
    return "maybe" if template.opens_own_reasoning and not end.endswith("</think>") else "no"


def _hints(template: ChatTemplate, tokenizer: Tokenizer, tokens: list[int], replies: int) -> list[int]:
    """Returns the positions at which the prefix cache should save a state snapshot.

    They are the end of the system prompt and tools, and the ends of the first and the last of the `replies` assistant
    headers since the latest query.
    """
    user, assistant = (tokenizer.encode(header, 1024) for header in (template.user_header, template.assistant_header))
    headers = [start + len(assistant) for start in _find(tokens, assistant)][-max(replies, 1) :] or [len(tokens)]
    return sorted({*_find(tokens, user)[:1], headers[0], headers[-1]} - {0})


def _find(tokens: list[int], header: list[int]) -> list[int]:
    """Returns each position of a role header. It starts with a special token, so no message can forge one."""
    first = header[0] if header else None
    return [at for at, token in enumerate(tokens) if token == first and tokens[at : at + len(header)] == header]
