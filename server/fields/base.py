"""The base class of request bodies, JSON parsing, and the limits that several APIs share."""

import json
from typing import Annotated, Any, ClassVar, TypeVar

import msgspec
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, StrictInt, ValidationError, model_validator

from pagemill.server.errors import ApiError

# These limit the containers, keys and values in a body, which are counted cheaply by their punctuation.
MAX_MARKS = {"opening brackets": ("{[", 2**18), "colons": (":", 2**21), "commas": (",", 2**23)}
# This limits the number of prompts times n.
MAX_SEQUENCES = 4096
MAX_MESSAGES = 16384
MAX_TOOLS = 1024
# This limits how deeply objects and lists nest in a JSON schema or any other free-form value.
MAX_SCHEMA_DEPTH = 64
# This limits the tokens in /tokenize and /detokenize, and in a prompt that is to be truncated.
MAX_TOKENIZED = 2**20


class Body(BaseModel):
    """The base of all request models. A `null` field counts as absent, and an unknown field is ignored."""

    model_config = ConfigDict(allow_inf_nan=False, populate_by_name=True)
    # This maps each field that other servers support, and this one does not, to its values that have no effect.
    UNSUPPORTED: ClassVar[dict[str, tuple[Any, ...]]] = {}
    # An API other than Chat Completions names its list of messages here, so that chat-only keys in it are refused.
    MESSAGES_FIELD: ClassVar[str] = ""

    @classmethod
    def translate_fields(cls, data: dict[str, Any]) -> dict[str, Any]:
        """A subclass translates other servers' fields here. `data` is a copy without nulls, which it may change."""
        return data

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        data = cls.translate_fields({key: value for key, value in data.items() if value is not None})
        for field in data.keys() & cls.UNSUPPORTED.keys():
            if data[field] not in cls.UNSUPPORTED[field]:
                raise ApiError(400, f"{field} is not supported by this server. Leave it out.", field, "unsupported")
        return data


class ModelBody(Body):
    model: str = Field("", description="May be left out.")


def check_depth(schema: Any) -> Any:
    level = [schema]
    for _ in range(MAX_SCHEMA_DEPTH + 1):
        nests = [each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list)]
        if not nests:
            return schema
        level = [item for nest in nests for item in nest]
    raise ValueError(f"is nested more than {MAX_SCHEMA_DEPTH} levels deep")


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


JsonObject = Annotated[dict[str, Any], AfterValidator(check_depth)]
TokenId = Annotated[StrictInt, Field(ge=0, lt=2**31)]
TokenIds = Annotated[list[TokenId], Field(fail_fast=True)]
B = TypeVar("B", bound=Body)


class TooManyValues(ValueError):
    """A JSON text has more values than `MAX_MARKS` allows."""


def check_values(source: bytes | str) -> None:
    """Refuses JSON with too many values before it is parsed, since a value costs far more memory than its bytes."""
    for name, (marks, most) in MAX_MARKS.items():
        counts = (source.count(mark) if isinstance(source, str) else source.count(ord(mark)) for mark in marks)
        if len(source) > most and sum(counts) > most:
            raise TooManyValues(f"holds more than {most:,} {name}")


def read_json(source: bytes | str) -> Any:
    """Parses JSON.

    It accepts a byte-order mark, UTF-16, and the lone surrogate that a cut emoji leaves in JavaScript.
    """
    check_values(source)
    try:
        try:
            return msgspec.json.decode(source)
        except (msgspec.DecodeError, UnicodeError):
            text = json.dumps(json.loads(source), ensure_ascii=False, allow_nan=False)
            return json.loads(text.encode("utf-16", "surrogatepass").decode("utf-16", "replace"))
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def parse(kind: type[B], data: Any) -> B:
    if not isinstance(data, dict):
        raise ApiError(400, "The body must be a JSON object.")
    try:
        return kind.model_validate(data)
    except ValidationError as error:
        # Each branch of a union reports an error. The deepest error comes from the branch that the client meant.
        problems = [(_path(data, problem), problem) for problem in error.errors(include_url=False)[:32]]
        path, problem = max(problems, key=lambda each: (len(each[0]), not each[1]["type"].endswith("_type")))
        place = "".join(f"[{step}]" if isinstance(step, int) else f".{step[:64]}" for step in path).lstrip(".")
        message = problem["msg"].removeprefix("Value error, ")
        raise ApiError(400, f"{place}: {message}" if place else message, place or None) from None


def _path(data: Any, problem: Any) -> list[str | int]:
    """Returns the location of a pydantic error, without the names that pydantic gives to the branches of unions."""
    if problem["loc"] and problem["loc"][0] not in data:
        return [problem["loc"][0]]  # The field is missing, or the client gave it under another name.
    path = []
    missing = problem["type"] == "missing"
    for step in problem["loc"][:-1] if missing else problem["loc"]:
        if (isinstance(data, dict) and step in data) or (isinstance(data, list) and isinstance(step, int)):
            data = data[step]
            path.append(step)
    return [*path, problem["loc"][-1]] if missing else path
