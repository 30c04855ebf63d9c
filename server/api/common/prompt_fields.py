"""The fields that shape a conversation's prompt in the same way on every route."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from pagemill.server.attachments.flags import pixel_bounds
from pagemill.server.fields.base import Body, JsonObject
from pagemill.server.fields.foreign import EMPTY
from pagemill.server.fields.sampling import Generation
from pagemill.server.text.template import Effort


def _template_variables(variables: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(variables.get("enable_thinking"), bool | None):
        # Templates would treat "false" and 0 as if the variable were not set.
        raise ValueError("enable_thinking should be true or false")
    return {name: value for name, value in variables.items() if value is not None}


def _thinking_object(given: Any) -> Any:
    if isinstance(given, bool):
        return {"type": "enabled" if given else "disabled"}
    return None if given in EMPTY else given


class Thinking(Body):
    """Anthropic's `thinking` field. The type `between_tools` turns reasoning off here."""

    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: int | None = Field(default=None, ge=0)


class Reasoning(Body):
    """OpenAI's `reasoning` field, with the keys that OpenRouter adds."""

    effort: Effort | None = None
    enabled: bool | None = None
    max_tokens: int | None = Field(default=None, ge=-1)
    exclude: bool | None = None


class PromptFields(Body):
    reasoning_effort: Effort | None = None
    reasoning: Reasoning = Reasoning()
    thinking: Annotated[Thinking | None, BeforeValidator(_thinking_object)] = None
    enable_thinking: bool | None = None
    chat_template_kwargs: Annotated[JsonObject, AfterValidator(_template_variables)] = {}
    mm_processor_kwargs: Annotated[JsonObject, AfterValidator(pixel_bounds)] = {}

    @property
    def effort(self) -> Effort | None:
        return self.reasoning_effort or self.reasoning.effort

    @property
    def thinking_switch(self) -> bool | None:
        """Whether the client turned reasoning on or off. None leaves that to the effort and the template."""
        if self.enable_thinking is not None:
            return self.enable_thinking
        if self.thinking:
            return self.thinking.type in ("enabled", "adaptive")
        return self.reasoning.enabled

    @property
    def template_variables(self) -> dict[str, Any]:
        if self.thinking_switch is None:
            return self.chat_template_kwargs
        return {"enable_thinking": self.thinking_switch} | self.chat_template_kwargs


class ChatGeneration(Generation, PromptFields):
    """The fields that Chat Completions, Responses and Messages share."""

    thinking_token_budget: int | None = Field(None, ge=-1, description="-1 is no limit.")

    @property
    def thinking_budget(self) -> int | None:
        budgets = (self.thinking_token_budget, self.thinking and self.thinking.budget_tokens, self.reasoning.max_tokens)
        return next((budget for budget in budgets if isinstance(budget, int)), None)

    @model_validator(mode="after")
    def _exclude_reasoning(self) -> Self:
        if self.reasoning.exclude:
            self.include_reasoning = False
        return self
