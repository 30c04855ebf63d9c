"""The JSON types that each parameter of a tool may have."""

import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

from pagemill.server.errors import ApiError
from pagemill.server.text.template import CallForm

Types = frozenset[str]
Signature = dict[str, Types]  # what each parameter of a tool may be
ANY: Types = frozenset({"string", "number", "boolean", "null", "object", "array"})

# Of all tools' parameters. Through references, each parameter may lead to every branch of its tool's schema.
MAX_BRANCHES, VALUES_A_BRANCH = 2**17, 8

OTHERS = "<others>"  # in a signature, stands for every parameter that it does not name

_TYPE_OF = {str: "string", int: "number", float: "number", bool: "boolean", dict: "object", list: "array"}
SPELLINGS = {"boolean": ("true", "false", "True", "False"), "null": ("null", "None")}
_COMBINERS = ("anyOf", "oneOf", "allOf")
_INDEX = re.compile(r"0|[1-9][0-9]{0,8}")


@dataclass(frozen=True)
class Tools:
    form: CallForm
    schemas: dict[str, Signature]  # by the tool's name
    parallel: bool = True
    guided: bool = False  # a grammar shapes the calls, so only what it has checked may be read as one


def parameter_types(schemas: dict[str, dict[str, Any]]) -> dict[str, Signature]:
    """For each tool. Worked out ahead, since a reply is read on the event loop."""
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
    """In units of a listed value."""
    lists = [branch.get(key) for key in ("enum", "type", *_COMBINERS)]
    steps = len(branch["$ref"]) // 8 if isinstance(branch.get("$ref"), str) else 0
    return VALUES_A_BRANCH + steps + sum(len(each) for each in lists if isinstance(each, list))


def _parameters(root: dict[str, Any]) -> dict[str, list[Any]]:
    """Each parameter's schemas, from all the branches of the tool's schema that name it."""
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


def listed_values(schema: dict[str, Any]) -> list[Any]:
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) else []


def _types_in(found: list[dict[str, Any]]) -> Types:
    types: set[str] = set()
    for branch in found:
        stated = branch.get("type")
        names = stated if isinstance(stated, list) else [stated]
        types.update("number" if name == "integer" else name for name in names if isinstance(name, str))
        types.update(map(type_of, listed_values(branch)))
        types.update(["null"] if branch.get("nullable") is True else ())
    return ANY & types or ANY


def resolve(reference: Any, root: Any) -> Any:
    """What a `$ref` within the schema points to. Nothing outside the schema is ever fetched."""
    if not isinstance(reference, str) or reference[:2] not in ("#", "#/"):
        return None
    target: Any = root
    for step in unquote(reference).split("/")[1:]:
        if isinstance(target, list):
            target = target[int(step)] if _INDEX.fullmatch(step) and int(step) < len(target) else None
        elif isinstance(target, dict):
            target = target.get(step.replace("~1", "/").replace("~0", "~"))
        else:
            return None
    return target


def _branches(schemas: list[Any], root: dict[str, Any]) -> list[dict[str, Any]]:
    """The schemas and all that they refer to or combine, each once."""
    found: dict[int, dict[str, Any]] = {}
    waiting = schemas[::-1]
    while waiting:
        branch = waiting.pop()
        if isinstance(branch, dict) and id(branch) not in found:
            found[id(branch)] = branch
            waiting.append(resolve(branch.get("$ref"), root))
            for key in _COMBINERS:
                waiting += reversed(branch[key]) if isinstance(branch.get(key), list) else []
    return list(found.values())


def type_of(value: Any) -> str:
    return _TYPE_OF.get(type(value), "null")
