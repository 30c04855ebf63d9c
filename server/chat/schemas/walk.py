"""Walks a JSON schema through its references and combinators. Both grammars and tool signatures are built on it."""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any
from urllib.parse import unquote

_INDEX = re.compile(r"0|[1-9][0-9]{0,8}")


def walk(
    schemas: Iterable[Any],
    target_of: Callable[[Any], Any],
    spend: Callable[[int], None] = lambda work: None,
    merged: tuple[str, ...] = ("allOf",),
) -> Iterator[list[dict[str, Any]]]:
    """Yields, for each way of choosing among the options of `anyOf`, all the subschemas that then apply.

    `target_of` resolves a `$ref`, and `spend` is told of the work done. Every option of a `merged` keyword applies at
    once, so there is only one result if `anyOf` is among them. Malformed parts of a schema are skipped.
    """
    paths: list[tuple[dict[int, dict[str, Any]], list[Any]]] = [({}, list(schemas)[::-1])]
    while paths:
        visited, waiting = paths.pop()
        while waiting:
            spend(1)
            node = waiting.pop()
            if not isinstance(node, dict) or id(node) in visited:
                continue
            visited[id(node)] = node
            for keyword in merged:
                if isinstance(node.get(keyword), list):
                    waiting += reversed(node[keyword])
            if "$ref" in node:
                waiting.append(target_of(node["$ref"]))
            if "anyOf" in node and "anyOf" not in merged:
                spend(len(node["anyOf"]) * (len(visited) + len(waiting)))
                paths += [(dict(visited), [*waiting, option]) for option in reversed(node["anyOf"])]
                break
        else:
            yield list(visited.values())


def resolve(reference: Any, root: Any) -> Any:
    """Returns what a `$ref` points to within the schema, or None. Nothing outside the schema is ever fetched."""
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


def listed_values(schema: dict[str, Any]) -> list[Any]:
    """Returns the values that a schema's `const` or `enum` lists."""
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) else []
