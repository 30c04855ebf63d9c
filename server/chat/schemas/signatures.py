"""The JSON types that each parameter of a tool may have."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from pagemill.server.chat.schemas.walk import listed_values, resolve, walk
from pagemill.server.errors import ApiError
from pagemill.server.text.template import CallForm

Types = frozenset[str]
# A signature maps each parameter of a tool to the JSON types that it may have.
Signature = dict[str, Types]
ANY: Types = frozenset({"string", "number", "boolean", "null", "object", "array"})

# This limit covers all tools. Through references, each parameter may reach every branch of its tool's schema.
MAX_BRANCHES, VALUES_A_BRANCH = 2**17, 8

# In a signature, this key stands for every parameter that is not listed.
OTHERS = "<others>"

_TYPE_OF = {str: "string", int: "number", float: "number", bool: "boolean", dict: "object", list: "array"}
SPELLINGS = {"boolean": ("true", "false", "True", "False"), "null": ("null", "None")}
_COMBINERS = ("anyOf", "oneOf", "allOf")


@dataclass(frozen=True)
class Tools:
    form: CallForm
    # This maps each tool's name to the types of its parameters.
    schemas: dict[str, Signature]
    parallel: bool = True
    # If a grammar constrains the tool calls, only text that it has checked may be parsed as one.
    guided: bool = False


def parameter_types(schemas: dict[str, dict[str, Any]]) -> dict[str, Signature]:
    """Returns each tool's signature. It is computed in advance, because replies are parsed on the event loop."""
    signatures: dict[str, Signature] = {}
    visits = 0
    for tool, root in schemas.items():
        signatures[tool] = {}
        for name, schemas_of_it in _parameters(root).items():
            found = _branches(schemas_of_it, root)
            visits += sum(map(_visits, found))
            if visits > MAX_BRANCHES * VALUES_A_BRANCH:
                message = f"tools: the parameters lead to more than {MAX_BRANCHES:,} branches of schemas in all."
                raise ApiError(400, message, "tools")
            signatures[tool][name] = _types_in(found)
    return signatures


def _visits(branch: dict[str, Any]) -> int:
    """Returns the cost of reading one branch, where an enum value costs 1."""
    lists = [branch.get(key) for key in ("enum", "type", *_COMBINERS)]
    steps = len(branch["$ref"]) // 8 if isinstance(branch.get("$ref"), str) else 0
    return VALUES_A_BRANCH + steps + sum(len(each) for each in lists if isinstance(each, list))


def _parameters(root: dict[str, Any]) -> dict[str, list[Any]]:
    """Returns each parameter's schemas, gathered from all branches of the tool's schema."""
    found: dict[str, list[Any]] = defaultdict(list)
    for branch in _branches([root], root):
        if isinstance(branch.get("properties"), dict):
            for name, schema in branch["properties"].items():
                found[name].append(schema)
        if isinstance(branch.get("patternProperties"), dict):
            found[OTHERS] += branch["patternProperties"].values()
        if isinstance(branch.get("additionalProperties"), dict):
            found[OTHERS].append(branch["additionalProperties"])
    return found


def _types_in(found: list[dict[str, Any]]) -> Types:
    types: set[str] = set()
    for branch in found:
        stated = branch.get("type")
        names = stated if isinstance(stated, list) else [stated]
        types.update("number" if name == "integer" else name for name in names if isinstance(name, str))
        types.update(map(type_of, listed_values(branch)))
        if branch.get("nullable") is True:
            types.add("null")
    return ANY & types or ANY


def _branches(schemas: list[Any], root: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns the schemas and every subschema that they refer to or combine, each once."""
    return next(walk(schemas, lambda reference: resolve(reference, root), merged=_COMBINERS))


def type_of(value: Any) -> str:
    return _TYPE_OF.get(type(value), "null")
