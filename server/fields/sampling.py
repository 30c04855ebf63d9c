"""The fields that every generating route takes."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from pagemill.server.fields.base import Body, JsonObject, ModelBody, TokenId, parse, read_json
from pagemill.server.fields.foreign import translated

MAX_CHOICES = 128
MAX_STOPS, MAX_STOP_LENGTH = 64, 1024
# This limits the entries of stop_token_ids, and those of logit_bias.
MAX_LISTED_TOKENS = 1024
MAX_BAD_WORDS, MAX_BAD_WORD_LENGTH = 1024, 256
MAX_ALLOWED_TOKENS = 2**18
MAX_PATTERN_SIZE = 1024
MAX_LOGPROB_TOKENS = 128

ABOUT_A_SCHEMA = ("name", "description", "strict")
# These are vLLM's older names for `structured_outputs`.
GUIDED = ("guided_json", "guided_regex", "guided_choice", "guided_grammar")

Schema = Annotated[JsonObject, BeforeValidator(lambda schema: read_json(schema) if isinstance(schema, str) else schema)]
Choices = Annotated[list[str], Field(min_length=1, max_length=2**16, fail_fast=True)]
StopString = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]
StopStrings = Annotated[list[StopString], Field(max_length=MAX_STOPS)]
LogprobTokenIds = Annotated[
    list[TokenId], Field(max_length=MAX_LOGPROB_TOKENS, description="Their logprobs replace the top ones.")
]
BadWord = Annotated[str, Field(min_length=1, max_length=MAX_BAD_WORD_LENGTH)]


class SamplingFields(Body):
    temperature: float | None = Field(None, ge=0, le=100)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1, description="0 and -1 turn it off.")
    min_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)


class SamplingDefaults(SamplingFields):
    """The sampling defaults that the operator and `generation_config.json` may set."""

    max_new_tokens: int | None = Field(None, ge=1)


class NamedSchema(Body):
    json_schema: JsonObject = Field({"type": "object"}, alias="schema")

    @model_validator(mode="before")
    @classmethod
    def _is_wrapped(cls, data: Any) -> Any:
        if isinstance(data, dict) and data.get("schema") is None and data.keys() - {"schema", *ABOUT_A_SCHEMA}:
            raise ValueError("the schema belongs in its field `schema`")
        return data


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    misplaced: Any = Field(None, alias="schema", description="Refused: llama.cpp's place for a schema.")

    @model_validator(mode="after")
    def _has_schema(self) -> Self:
        if self.misplaced is not None or (self.json_schema and self.type == "json_object"):
            raise ValueError("a schema belongs in json_schema.schema, with the type json_schema")
        if self.type == "json_schema" and self.json_schema is None:
            raise ValueError("the type json_schema needs the field json_schema")
        return self


class StructuredOutputs(Body):
    """A constraint on the reply. Exactly one of its fields must be given."""

    UNSUPPORTED: ClassVar = {"structural_tag": (), "whitespace_pattern": (), "disable_additional_properties": (False,)}

    json_schema: Schema | None = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Choices | None = None
    grammar: str | None = Field(None, description="Lark or GBNF.")

    @model_validator(mode="after")
    def _only_one(self) -> Self:
        given = (self.json_schema, self.json_object or None, self.regex, self.choice, self.grammar)
        if sum(each is not None for each in given) != 1:
            raise ValueError("give exactly one of json, json_object, regex, choice and grammar")
        return self


class RepetitionDetection(Body):
    """Ends a reply whose last tokens are `min_count` copies of one pattern."""

    max_pattern_size: int = Field(default=0, ge=0, le=MAX_PATTERN_SIZE, description="In tokens. 0 turns it off.")
    min_pattern_size: int = Field(default=0, ge=0, description="0 means 1.")
    min_count: int = Field(default=0, ge=0, lt=2**31)

    @model_validator(mode="after")
    def _can_match(self) -> Self:
        if self.min_pattern_size > self.max_pattern_size:
            raise ValueError("min_pattern_size is more than max_pattern_size")
        if self.max_pattern_size and self.min_count < 2:
            raise ValueError("min_count should be at least 2")
        return self


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class Generation(ModelBody, SamplingFields):
    UNSUPPORTED: ClassVar = {
        "best_of": (1,),
        "use_beam_search": (False,),
        "truncation_side": ("left",),
        "logits_processors": ([],),
        "guided_whitespace_pattern": (),
    }

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    seed: int | None = None
    logit_bias: dict[Annotated[int, Field(ge=0)], Annotated[float, Field(ge=-100, le=100)]] = Field(
        {}, max_length=MAX_LISTED_TOKENS, fail_fast=True
    )
    allowed_token_ids: list[TokenId] | None = Field(None, min_length=1, max_length=MAX_ALLOWED_TOKENS, fail_fast=True)
    bad_words: list[BadWord] = Field([], max_length=MAX_BAD_WORDS, fail_fast=True)
    truncate_prompt_tokens: int | None = Field(None, ge=-1, description="Keeps the last tokens; -1 is all that fit.")
    min_tokens: int = Field(0, ge=0)
    stop: StopString | StopStrings = []
    stop_token_ids: list[TokenId] = Field([], max_length=MAX_LISTED_TOKENS)
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    repetition_detection: RepetitionDetection = RepetitionDetection()
    skip_special_tokens: bool = True
    include_reasoning: bool = True
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: Schema | None = None
    guided_regex: str | None = None
    guided_choice: Choices | None = None
    guided_grammar: str | None = None
    cache_salt: str = Field("", max_length=1024, description="Only requests with the same salt share cached prefixes.")
    priority: int = Field(0, ge=-(2**63), lt=2**63, description="Lower runs first.")

    @classmethod
    def translate_fields(cls, data: dict[str, Any]) -> dict[str, Any]:
        return translated(data, cls, generates=True)

    def with_response_format(self, kind: str, schema: dict[str, Any] | None) -> Self:
        """Returns a copy whose `response_format` comes from another API's field for the output format."""
        given = {"type": kind, "json_schema": None if schema is None else {"schema": schema}}
        answer = parse(Generation, {"response_format": given})
        return self.model_copy(update={"response_format": answer.response_format})

    def echoed_prompts(self) -> list[str | list[int]]:
        """Returns the prompts that the reply repeats."""
        return []

    def prompt_top_logprobs(self) -> tuple[int | None, int | None]:
        """Returns how many top logprobs each prompt token gets through `echo`, and through `prompt_logprobs`."""
        return None, None

    @property
    def structured_field(self) -> str:
        """The name under which the client gave `structured_outputs`."""
        return next((name for name in GUIDED if name in self.model_fields_set), "structured_outputs")

    @model_validator(mode="after")
    def _guided_is_structured(self) -> Self:
        if (name := self.structured_field) in GUIDED:
            if others := self.model_fields_set & {"structured_outputs", *GUIDED} - {name}:
                raise ValueError(f"Give {name} or {min(others)}, not both.")
            self.structured_outputs = StructuredOutputs(**{name.removeprefix("guided_"): getattr(self, name)})
        return self
