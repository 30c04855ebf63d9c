"""Rewrites a client's JSON schema in the keywords that a grammar can enforce."""

import json
import math
import re
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

from pagemill.server.chat.schemas.patterns import FORMATS, whole_match
from pagemill.server.chat.schemas.walk import listed_values, resolve, walk

# A node is a rewritten schema. Each of its `$ref`s is `_DEFINED` followed by a key of `Schema.definitions`.
Node = dict[str, Any]
NOTHING: Node = {"enum": []}

MAX_ALTERNATIVES = 4096
_DEFINED = "#/$defs/"
_TYPES = ("string", "number", "integer", "boolean", "null", "object", "array")
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
# These keywords may be long, so their size counts towards the work limit for each alternative that reads them.
_LONG = ("enum", "const", "required", "pattern")
# This maps each numeric bound to the direction in which it loosens.
_BOUNDS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}
# llguidance stores a bound as a float, and formats its digits through an int64.
_EXACT, _LARGEST, _SMALLEST = 2**53, 2**63 - 1024, 1e-50
_UNENFORCEABLE = {"not", "if", "contains", "uniqueItems", "$dynamicRef", "$recursiveRef"}
_UNENFORCEABLE |= {"dependencies", "dependentRequired", "dependentSchemas", "unevaluatedItems", "unevaluatedProperties"}


class Unenforceable(Exception):
    def __init__(self, keyword: str, cause: object = "") -> None:
        super().__init__(f"the keyword {keyword} cannot be enforced" + (f", as {cause}" if str(cause) else ""))


class Schema:
    """A rewritten JSON schema. `spend` is told of the work done, and raises when there is too much.

    A keyword that cannot be enforced raises `Unenforceable` if `strict` is set, and is dropped otherwise.
    """

    def __init__(self, source: dict[str, Any], strict: bool, spend: Callable[[int], None]) -> None:
        self.strict = strict
        self.definitions: dict[str, Node] = {}
        self._source, self._spend = source, spend
        # This maps the `id` of each referenced subschema to the name of its definition.
        self._names: dict[int, str] = {}
        # Referenced subschemas are queued here, since a chain of references could overflow the stack.
        self._waiting: list[Any] = []
        self._with_names: list[Node] = []
        self.root = self._node(source)
        while self._waiting:
            target = self._waiting.pop()
            self.definitions[self._names[id(target)]] = self._node(target)
        for node, names in [(node, node.pop("propertyNames")) for node in self._with_names]:
            try:
                node.setdefault("allOf", []).append(self._only_names(names, node))
            except (ValueError, Unenforceable) as error:
                self._drop_keyword("propertyNames", error)

    def standalone(self, node: Node) -> Node:
        """Returns `node` with the `$defs` that it refers to, directly or indirectly."""
        reached: dict[str, Node] = {}
        waiting = [node]
        while waiting:
            text = json.dumps(waiting.pop())
            self._spend(len(text) // 8)
            for name in re.findall(r'"\$ref": "#/\$defs/(\d+)"', text):
                if name in self.definitions and name not in reached:
                    reached[name] = self.definitions[name]
                    waiting.append(reached[name])
        return node | {"$defs": reached} if reached else node

    def alternatives(self, nodes: Iterable[Node]) -> list[list[Node]]:
        """Expands `anyOf`: a value fits all `nodes` if it fits the plain keywords of each node in one returned list."""
        found: list[list[Node]] = []
        for path in walk(nodes, lambda name: self.definitions[name.removeprefix(_DEFINED)], self._spend):
            found.append(path)
            self._spend(sum(1 + len(repr(list(map(each.get, _LONG)))) // 8 for each in path))
            if len(found) > MAX_ALTERNATIVES:
                raise Unenforceable("anyOf", f"it leads to more than {MAX_ALTERNATIVES:,} alternatives")
        return found

    def _drop_keyword(self, keyword: str, cause: object) -> None:
        if self.strict:
            raise Unenforceable(keyword, cause)

    def _node(self, source: Any) -> Node:
        if isinstance(source, bool):
            return {} if source else NOTHING
        if not isinstance(source, dict):
            raise ValueError("a schema must be an object or a boolean")
        self._spend(1 + len(source))
        # The zod library writes its type `never` as {"not": {}}.
        if source.get("not") in ({}, True):
            return NOTHING
        node: Node = {}
        dropped = set()
        for keyword, value in source.items():
            try:
                if value is not None or keyword == "const":
                    node |= self._keyword(keyword, value, source)
            except ValueError as error:
                self._drop_keyword(keyword, error)
                dropped.add(keyword)
        if dropped & {"properties", "patternProperties"}:
            node.pop("additionalProperties", None)
        if "oneOf" in node:
            node.setdefault("allOf", []).append({"anyOf": node.pop("oneOf")})
        if "propertyNames" in node:
            self._with_names.append(node)
        # llguidance needs both ends of a range that lies beyond the exact integers of a float.
        if node.get("minimum", 0) >= _EXACT or node.get("maximum", 0) <= -_EXACT:
            node = {"minimum": -_LARGEST, "maximum": _LARGEST} | node
        return {"anyOf": [node, {"type": ["null"]}]} if source.get("nullable") is True else node

    def _keyword(self, keyword: str, value: Any, source: dict[str, Any]) -> Node:
        """Rewrites one keyword. Raises ValueError if it is malformed or cannot be enforced."""
        match keyword:
            case "type":
                types = value if isinstance(value, list) else [value]
                _expect(bool(types) and all(each in _TYPES for each in types), "one of JSON's types")
                return {keyword: sorted(set(types))}
            case "enum" | "const":
                _expect(keyword == "const" or isinstance(value, list), "a list")
                values = listed_values({keyword: value})
                self._spend(len(values))
                _expect(all(map(_is_exact, values)), "made of numbers that a float holds exactly")
                return {keyword: value}
            case "required":
                _expect(isinstance(value, list) and all(isinstance(name, str) for name in value), "a list of names")
                return {keyword: value}
            case "$ref":
                return {keyword: _DEFINED + self._define(value)}
            case "anyOf" | "oneOf" | "allOf" | "prefixItems":
                _expect(isinstance(value, list), "a list")
                return {keyword: [self._node(each) for each in value]}
            # Drafts before 2020 write a tuple as a list of items.
            case "items" if isinstance(value, list):
                rest = self._node(source.get("additionalItems", True))
                return {"prefixItems": [self._node(each) for each in value], "items": rest}
            case "items" | "additionalProperties" | "propertyNames":
                return {keyword: self._node(value)}
            case "properties" | "patternProperties":
                _expect(isinstance(value, dict), "an object")
                key_of = str if keyword == "properties" else self._pattern
                return {keyword: {key_of(key): self._node(each) for key, each in value.items()}}
            case "pattern":
                return {keyword: self._pattern(value)}
            # An unknown format is only an annotation.
            case "format":
                return {keyword: value} if isinstance(value, str) and value in FORMATS else {}
            case "multipleOf":
                _expect(type(value) in (int, float) and value > 0, "a positive number")
                return {keyword: value}
            case _ if keyword in _COUNTS:
                _expect(type(value) in (int, float) and value >= 0 and value == int(value), "a count")
                return {} if keyword.startswith("max") and value >= 2**31 - 1 else {keyword: int(value)}
            case _ if keyword in _BOUNDS:
                return self._bound(keyword, value, source)
            case _ if keyword in _UNENFORCEABLE and not _has_no_effect(keyword, value):
                raise ValueError
        return {}

    def _pattern(self, pattern: Any) -> str:
        _expect(isinstance(pattern, str), "a string")
        self._spend(len(pattern))
        return f"^{whole_match(pattern)}$"

    def _bound(self, keyword: str, value: Any, source: dict[str, Any]) -> Node:
        """Rewrites a numeric bound. One that llguidance cannot represent is tightened, so every output is valid."""
        outwards = _BOUNDS[keyword]
        inclusive = "maximum" if outwards > 0 else "minimum"
        # In draft 4, an exclusive bound is a flag on the inclusive one.
        if isinstance(value, bool) and keyword != inclusive:
            return self._bound(keyword, source[inclusive], {}) if value and source.get(inclusive) is not None else {}
        _expect(type(value) in (int, float), "a number")
        if abs(value) > _LARGEST:
            _expect(self.strict and (value > 0) == (outwards > 0), "within the range of int64")
            return {keyword: outwards * _LARGEST}
        if abs(value) >= _EXACT:
            held = float(value)
            beyond = (held == value and keyword != inclusive) or (held > value if outwards > 0 else held < value)
            return {inclusive: int(math.nextafter(held, -outwards * math.inf) if beyond else held)}
        if 0 < abs(value) < _SMALLEST:
            value = 0 if value * outwards > 0 else -outwards * _SMALLEST
        return {keyword: value}

    def _define(self, reference: Any) -> str:
        _expect(isinstance(reference, str), "a string")
        self._spend(len(reference) // 8)
        address, _, place = reference.partition("#")
        if place[:1] in ("", "/"):
            target = resolve(f"#{place}", self._labelled.get(address) if address else self._source)
        else:
            target = self._labelled.get(f"#{place}")
        _expect(isinstance(target, dict | bool), "a reference to a part of this schema")
        if id(target) not in self._names:
            self._names[id(target)] = str(len(self._names))
            self._waiting.append(target)
        return self._names[id(target)]

    @cached_property
    def _labelled(self) -> dict[str, Any]:
        """The subschemas that have an `$id` or an `$anchor`, keyed by that label."""
        found = {}
        waiting: list[Any] = [self._source]
        while waiting:
            part = waiting.pop()
            if isinstance(part, dict):
                for keyword, prefix in (("$id", ""), ("$anchor", "#")):
                    if isinstance(label := part.get(keyword), str):
                        found[prefix + label] = found[prefix + label.rpartition("/")[2]] = part
                waiting += part.values()
            elif isinstance(part, list):
                waiting += part
        return found

    def _only_names(self, names: Node, node: Node) -> Node:
        """Rewrites `propertyNames` as an object with no additional properties. Raises ValueError if it cannot."""
        listed: dict[str, Node] = {}
        patterns = []
        for nodes in self.alternatives([names]):
            values, bounds = common_values(nodes), string_bounds(nodes)
            if "string" not in common_types(nodes):
                continue
            if values is None and not bounds:
                return {}
            if len(bounds) + (values is not None) + ("patternProperties" in node) > 1:
                raise ValueError("a name may have only one of a list, a pattern, a format and a length")
            listed |= {value: {} for value in values or () if isinstance(value, str)}
            patterns += bounds
        matching: dict[str, Any] = {"patternProperties": {f"^(?:{'|'.join(patterns)})$": {}}} if patterns else {}
        return {"properties": listed, **matching, "additionalProperties": NOTHING}


def common_types(nodes: list[Node]) -> set[str]:
    """Returns the JSON types that all nodes allow. An integer counts as a number."""
    types = set(_TYPES) - {"integer"}
    for node in nodes:
        types &= {"number" if name == "integer" else name for name in node.get("type", _TYPES)}
    return types


def common_values(nodes: list[Node]) -> list[Any] | None:
    """Returns the values that every `enum` and `const` allows, or None if no node has either keyword."""
    lists = [listed_values({key: node[key]}) for node in nodes for key in ("const", "enum") if key in node]
    if not lists:
        return None
    others = [set(map(_identity, each)) for each in lists[1:]]
    return [value for value in lists[0] if all(_identity(value) in each for each in others)]


def string_bounds(nodes: list[Node]) -> list[str]:
    """Returns the regexes for the nodes' patterns, formats and lengths. A string must match them all."""
    bounds = [node["pattern"][1:-1] for node in nodes if "pattern" in node]
    bounds += [f"(?:{FORMATS[node['format']]})" for node in nodes if "format" in node]
    least = max((node.get("minLength", 0) for node in nodes), default=0)
    most = min((node["maxLength"] for node in nodes if "maxLength" in node), default=None)
    if most is not None and least > most:
        return [r"[^\s\S]"]
    if least > 0 or most is not None:
        bounds.append(f"(?s:.{{{least},{'' if most is None else most}}})")
    return bounds


def _identity(value: Any) -> Any:
    return value if type(value) in (int, float) else json.dumps(value, sort_keys=True)


def _is_exact(value: Any) -> bool:
    if isinstance(value, dict | list):
        return all(map(_is_exact, value.values() if isinstance(value, dict) else value))
    return not isinstance(value, int) or (abs(value) <= _LARGEST and float(value) == value)


def _has_no_effect(keyword: str, value: Any) -> bool:
    if keyword in ("uniqueItems", "not"):
        return value is False
    return keyword.startswith(("dependen", "unevaluated")) and value in ({}, True)


def _expect(holds: bool, what: str) -> None:
    if not holds:
        raise ValueError(f"it is not {what}")
