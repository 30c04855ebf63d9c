"""Runs a model's Jinja chat template in a sandbox, and learns its format by rendering probe conversations."""

import json
import re
from contextlib import suppress
from datetime import datetime
from typing import Any, Literal, NoReturn, get_args

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.sandbox import ImmutableSandboxedEnvironment

from pagemill.engine.errors import StartupError
from pagemill.server.errors import ApiError

CallForm = Literal["xml", "json"]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
# The efforts are in ascending order.
EFFORTS: tuple[str, ...] = get_args(Effort)


class ChatTemplate:
    def __init__(self, source: str, named_tokens: dict[str, str]) -> None:
        self.source = source
        self._named_tokens = named_tokens
        try:
            self._template = _sandbox().from_string(source)
        except jinja2.TemplateSyntaxError as error:
            cause = f"The chat template is not valid Jinja (line {error.lineno}: {error.message})."
            raise StartupError(f"{cause} Name another with --chat-template.") from None
        self.thinks = "<think>" in source
        # A model of this kind writes <think> itself, unless the prompt has already opened or closed the reasoning.
        self.opens_own_reasoning = self.thinks and "enable_thinking" in source

        self.needs_user = not self._probe("system")
        self.takes_late_system = "@2@" in self._probe("user", "assistant", "system", "user")
        turns = self._probe("user", "assistant", "user", "assistant", "user")
        to_assistant, to_user = _between(turns, "@0@", "@1@"), _between(turns, "@1@", "@2@")
        # This is the text that ends a turn, such as <|im_end|>.
        self.turn_end = next(iter(to_user.split()), "")
        # The header is text such as <|im_start|>assistant. Qwen3.8 follows it with <think> tags, even empty ones.
        self.assistant_header = _header(to_assistant.partition("<think>")[0], to_user)
        self.user_header = _header(to_user, to_assistant)
        self._every_role = turns + self._probe("system", "user") + self._probe("user", "assistant", "tool")
        self._efforts = [each for each in EFFORTS if self._probe("user", reasoning_effort=each, enable_thinking=True)]

    def call_form(self, system: list[dict[str, Any]], variables: dict[str, Any]) -> CallForm | None:
        """Returns the tool call format that the prompt asks for, or else the one in which it renders a past call."""
        # Tags in the client's system prompt and tools are removed, so that only the template's own are found.
        given = json.dumps([system, variables["tools"]]).replace("<tool_call>", "").replace("<function=", "")
        system, tools = json.loads(given)
        messages, variables = [*system, {"role": "user", "content": "?"}], variables | {"tools": tools}
        rendered = self.render(messages, variables)
        if not re.search(r"<tool_call>\s*(\{|<function=)", rendered):
            call = {"id": "a" * 9, "type": "function", "function": {"name": "f", "arguments": {"key": "value"}}}
            messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
            with suppress(ApiError):
                rendered = self.render(messages, variables)
        if "<tool_call>" not in rendered:
            return None
        return "xml" if "<function=" in rendered else "json"

    def writes(self, token: str) -> bool:
        """Returns whether the template can write this token, even in parts, as in `'<|' + role + '|>'`."""
        return token in self.source or token in self._every_role

    def with_known_effort(self, variables: dict[str, Any]) -> dict[str, Any]:
        """Replaces a reasoning effort that the template rejects with the nearest that it accepts.

        Qwen3.8's template rejects most efforts. A tie goes to the higher one.
        """
        effort = variables.get("reasoning_effort")
        if effort not in EFFORTS or effort in self._efforts or not self._efforts:
            return variables
        wanted = EFFORTS.index(effort)
        nearest = min(reversed(self._efforts), key=lambda each: abs(EFFORTS.index(each) - wanted))
        return {"enable_thinking": effort != "none"} | variables | {"reasoning_effort": nearest}

    def render(self, messages: list[dict[str, Any]], variables: dict[str, Any]) -> str:
        try:
            return self._template.render({"tools": None, **self._named_tokens, **variables, "messages": messages})
        # A template is a program, and may raise any exception on a client's input.
        except Exception as error:
            raise ApiError(400, f"The chat template refused the conversation: {error}", "messages") from None

    def _probe(self, *roles: str, **variables: Any) -> str:
        """Renders a conversation with these roles and the contents @0@, @1@ and so on. Returns "" if that fails."""
        messages = [{"role": role, "content": f"@{index}@"} for index, role in enumerate(roles)]
        try:
            return self.render(messages, {"add_generation_prompt": True, **variables})
        except ApiError:
            return ""


def _between(text: str, before: str, after: str) -> str:
    return text.partition(before)[2].partition(after)[0]


def _header(joint: str, other_joint: str) -> str:
    """Extracts the role header from `joint`, which is the text between two turns.

    Both such texts start with the same end of a turn, so the header starts at the last tag that they share.
    """
    shared = next((at for at, (one, other) in enumerate(zip(joint, other_joint)) if one != other), 0)
    return joint[max(joint.rfind("<", 0, shared), 0) :].strip()


def _sandbox() -> jinja2.Environment:
    """Returns a Jinja environment with the settings and helpers of transformers, for which templates are written."""
    extensions = [loopcontrols, _Generation]
    sandbox = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    sandbox.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
    sandbox.globals["raise_exception"] = _refuse
    sandbox.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return sandbox


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


class _Generation(Extension):
    """`{% generation %}` marks the assistant's words for training. Here it only passes them through."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)
