"""A model's Jinja chat template, run in a sandbox, and what trial conversations show about its format."""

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
EFFORTS: tuple[str, ...] = get_args(Effort)  # rising


class ChatTemplate:
    def __init__(self, source: str, named_tokens: dict[str, str]) -> None:
        self.source = source
        self._named_tokens = named_tokens
        try:
            self._template = _sandbox().from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise StartupError(
                f"The chat template is not valid Jinja (line {error.lineno}: {error.message}). "
                "Name another with --chat-template."
            ) from None
        self.thinks = "<think>" in source
        self.opens_own_thought = self.thinks and "enable_thinking" in source  # unless the prompt has dealt with it

        self.needs_user = not self._trial("system")
        self.takes_late_system = "@2@" in self._trial("user", "assistant", "system", "user")
        turns = self._trial("user", "assistant", "user", "assistant", "user")
        to_assistant, to_user = _between(turns, "@0@", "@1@"), _between(turns, "@1@", "@2@")
        self.turn_end = next(iter(to_user.split()), "")  # such as <|im_end|>
        # Such as <|im_start|>assistant. Qwen3.8's past turns go on with a thought's tags, even if it is empty.
        self.assistant_header = _header(to_assistant.partition("<think>")[0], to_user)
        self.user_header = _header(to_user, to_assistant)
        self._every_role = turns + self._trial("system", "user") + self._trial("user", "assistant", "tool")
        self._efforts = [each for each in EFFORTS if self._trial("user", reasoning_effort=each, enable_thinking=True)]

    def call_form(self, system: list[dict[str, Any]], variables: dict[str, Any]) -> CallForm | None:
        """The form that the prompt asks for with these variables, or else the form in which it shows a past call."""
        # What the client's system prompt and tools say about such tags is not the template's own output.
        given = json.dumps([system, variables["tools"]]).replace("<tool_call>", "").replace("<function=", "")
        system, tools = json.loads(given)
        messages, variables = [*system, {"role": "user", "content": "?"}], variables | {"tools": tools}
        rendered = self.render(messages, variables)
        if not re.search(r"<tool_call>\s*(\{|<function=)", rendered):
            call = {"id": "a" * 9, "type": "function", "function": {"name": "f", "arguments": {"key": "value"}}}
            with suppress(ApiError):
                rendered = self.render(
                    [*messages, {"role": "assistant", "content": "", "tool_calls": [call]}], variables
                )
        if "<tool_call>" not in rendered:
            return None
        return "xml" if "<function=" in rendered else "json"

    def writes(self, token: str) -> bool:
        """A template may put a token together, as in `'<|' + role + '|>'`, so its output is searched too."""
        return token in self.source or token in self._every_role

    def with_known_effort(self, variables: dict[str, Any]) -> dict[str, Any]:
        """Qwen3.8's template raises on most efforts. Such a one gives way to the nearest, or the higher of two."""
        effort = variables.get("reasoning_effort")
        if effort not in EFFORTS or effort in self._efforts or not self._efforts:
            return variables
        wanted = EFFORTS.index(effort)
        nearest = min(reversed(self._efforts), key=lambda each: abs(EFFORTS.index(each) - wanted))
        return {"enable_thinking": effort != "none"} | variables | {"reasoning_effort": nearest}

    def render(self, messages: list[dict[str, Any]], variables: dict[str, Any]) -> str:
        try:
            return self._template.render({"tools": None, **self._named_tokens, **variables, "messages": messages})
        except Exception as error:  # a template is a program, and may fail in any way on what a client gave it
            raise ApiError(400, f"The chat template refused the conversation: {error}", "messages") from None

    def _trial(self, *roles: str, **variables: Any) -> str:
        """Empty if the template refuses."""
        messages = [{"role": role, "content": f"@{index}@"} for index, role in enumerate(roles)]
        try:
            return self.render(messages, {"add_generation_prompt": True, **variables})
        except ApiError:
            return ""


def _between(text: str, before: str, after: str) -> str:
    return text.partition(before)[2].partition(after)[0]


def _header(joint: str, other_joint: str) -> str:
    """Two joints between turns start alike, with the end of a turn. The header starts at their last common tag."""
    shared = next((at for at, (one, other) in enumerate(zip(joint, other_joint)) if one != other), 0)
    return joint[max(joint.rfind("<", 0, shared), 0) :].strip()


def _sandbox() -> jinja2.Environment:
    """Templates are written for transformers, so these settings and helpers behave as its own do."""
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation]
    )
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
