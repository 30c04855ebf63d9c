"""A client's JSON schema, rewritten in the keywords that a grammar can enforce."""

import json
import math
import re
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

from pagemill.server.chat.schemas.patterns import FORMATS, whole_match
from pagemill.server.chat.schemas.signatures import listed_values, resolve

Node = dict[str, Any]  # a rewritten schema. Its `$ref`s are keys of `Schema.definitions`, after `_DEFINED`.
NOTHING: Node = {"enum": []}

MAX_ALTERNATIVES = 4096
_DEFINED = "#/$defs/"
_TYPES = ("string", "number", "integer", "boolean", "null", "object", "array")
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
_LONG = ("enum", "const", "required", "pattern")  # which are read again for each alternative
_BOUNDS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}  # and which way is outwards
# llguidance holds a bound as a float, and spells its digits through an int64.
_EXACT, _LARGEST, _SMALLEST = 2**53, 2**63 - 1024, 1e-50
_UNENFORCEABLE = {"not", "if", "contains", "uniqueItems", "$dynamicRef", "$recursiveRef"}
_UNENFORCEABLE |= {"dependencies", "dependentRequired", "dependentSchemas", "unevaluatedItems", "unevaluatedProperties"}


class Unenforceable(Exception):
    def __init__(self, keyword: str, cause: object = "") -> None:
        super().__init__(f"the keyword {keyword} cannot be enforced" + (f", as {cause}" if str(cause) else ""))


class Schema:
    """What cannot be enforced raises `Unenforceable` if `strict`, and is left out if not. `spend` is told of work."""

    def __init__(self, source: dict[str, Any], strict: bool, spend: Callable[[int], None]) -> None:
        self.strict = strict
        self.definitions: dict[str, Node] = {}
        self._source, self._spend = source, spend
        self._names: dict[int, str] = {}  # of the definitions, by the `id` of their sources
        self._waiting: list[Any] = []  # a chain of references may be far longer than the stack is deep
        self._with_names: list[Node] = []
        self.root = self._node(source)
        while self._waiting:
            target = self._waiting.pop()
            self.definitions[self._names[id(target)]] = self._node(target)
        for node, names in [(node, node.pop("propertyNames")) for node in self._with_names]:
            try:
                node.setdefault("allOf", []).append(self._only_names(names, node))
            except (ValueError, Unenforceable) as error:
                self._pass_over("propertyNames", error)

    def standalone(self, node: Node) -> Node:
        """With the definitions that it leads to."""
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
        """A value fits all `nodes` if it fits the plain keywords of every node in one of these lists."""
        found: list[list[Node]] = []
        paths: list[tuple[dict[int, Node], list[Node]]] = [({}, list(nodes)[::-1])]
        while paths:
            met, waiting = paths.pop()
            while waiting:
                self._spend(1)
                if id(node := waiting.pop()) in met:
                    continue
                met[id(node)] = node
                waiting += node.get("allOf", [])[::-1]
                if "$ref" in node:
                    waiting.append(self.definitions[node["$ref"].removeprefix(_DEFINED)])
                if "anyOf" in node:
                    self._spend(len(node["anyOf"]) * (len(met) + len(waiting)))
                    paths += [(dict(met), [*waiting, option]) for option in node["anyOf"][::-1]]
                    break
            else:
                found.append(list(met.values()))
                self._spend(sum(1 + len(repr(list(map(each.get, _LONG)))) // 8 for each in met.values()))
            if len(found) > MAX_ALTERNATIVES:
                raise Unenforceable("anyOf", f"it leads to more than {MAX_ALTERNATIVES:,} alternatives")
        return found

    def _pass_over(self, keyword: str, cause: object) -> None:
        if self.strict:
            raise Unenforceable(keyword, cause)

    def _node(self, source: Any) -> Node:
        if isinstance(source, bool):
            return {} if source else NOTHING
        if not isinstance(source, dict):
            raise ValueError("a schema must be an object or a boolean")
        self._spend(1 + len(source))
        if source.get("not") in ({}, True):  # zod's `never`
            return NOTHING
        node: Node = {}
        dropped = set()
        for keyword, value in source.items():
            try:
                if value is not None or keyword == "const":
                    node |= self._keyword(keyword, value, source)
            except ValueError as error:
                self._pass_over(keyword, error)
                dropped.add(keyword)
        if dropped & {"properties", "patternProperties"}:
            node.pop("additionalProperties", None)
        if "oneOf" in node:
            node.setdefault("allOf", []).append({"anyOf": node.pop("oneOf")})
        if "propertyNames" in node:
            self._with_names.append(node)
        if node.get("minimum", 0) >= _EXACT or node.get("maximum", 0) <= -_EXACT:  # such a range needs both its ends
            node = {"minimum": -_LARGEST, "maximum": _LARGEST} | node
        return {"anyOf": [node, {"type": ["null"]}]} if source.get("nullable") is True else node

    def _keyword(self, keyword: str, value: Any, source: dict[str, Any]) -> Node:
        """Raises ValueError."""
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
            case "items" if isinstance(value, list):  # a tuple, before draft 2020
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
            case "format":  # one that is not known is an annotation
                return {keyword: value} if isinstance(value, str) and value in FORMATS else {}
            case "multipleOf":
                _expect(type(value) in (int, float) and value > 0, "a positive number")
                return {keyword: value}
            case _ if keyword in _COUNTS:
                _expect(type(value) in (int, float) and value >= 0 and value == int(value), "a count")
                return {} if keyword.startswith("max") and value >= 2**31 - 1 else {keyword: int(value)}
            case _ if keyword in _BOUNDS:
                return self._bound(keyword, value, source)
            case _ if keyword in _UNENFORCEABLE and not _asks_nothing(keyword, value):
                raise ValueError
        return {}

    def _pattern(self, pattern: Any) -> str:
        _expect(isinstance(pattern, str), "a string")
        self._spend(len(pattern))
        return f"^{whole_match(pattern)}$"

    def _bound(self, keyword: str, value: Any, source: dict[str, Any]) -> Node:
        """A bound that llguidance cannot hold moves inwards, so that what is written always fits."""
        outwards = _BOUNDS[keyword]
        inclusive = "maximum" if outwards > 0 else "minimum"
        if isinstance(value, bool) and keyword != inclusive:  # draft 4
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
        """The parts that have an `$id` or an `$anchor`."""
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
        """`propertyNames`, as a closed object. Raises ValueError."""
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
    """An integer counts as a number."""
    types = set(_TYPES) - {"integer"}
    for node in nodes:
        types &= {"number" if name == "integer" else name for name in node.get("type", _TYPES)}
    return types


def common_values(nodes: list[Node]) -> list[Any] | None:
    """Those that every `enum` and `const` allows, if there is one."""
    lists = [listed_values({key: node[key]}) for node in nodes for key in ("const", "enum") if key in node]
    if not lists:
        return None
    others = [set(map(_identity, each)) for each in lists[1:]]
    return [value for value in lists[0] if all(_identity(value) in each for each in others)]


def string_bounds(nodes: list[Node]) -> list[str]:
    """Regexes that a string must all match."""
    bounds = [node["pattern"][1:-1] for node in nodes if "pattern" in node]
    bounds += [f"(?:{FORMATS[node['format']]})" for node in nodes if "format" in node]
    least = max((node.get("minLength", 0) for node in nodes), default=0)
    most = min((node["maxLength"] for node in nodes if "maxLength" in node), default=None)
    if most is not None and least > most:
        return [r"[^\s\S]"]
    return bounds + [f"(?s:.{{{least},{'' if most is None else most}}})"] * (least > 0 or most is not None)


def _identity(value: Any) -> Any:
    return value if type(value) in (int, float) else json.dumps(value, sort_keys=True)


def _is_exact(value: Any) -> bool:
    if isinstance(value, dict | list):
        return all(map(_is_exact, value.values() if isinstance(value, dict) else value))
    return not isinstance(value, int) or (abs(value) <= _LARGEST and float(value) == value)


def _asks_nothing(keyword: str, value: Any) -> bool:
    if keyword in ("uniqueItems", "not"):
        return value is False
    return keyword.startswith(("dependen", "unevaluated")) and value in ({}, True)


def _expect(holds: bool, what: str) -> None:
    if not holds:
        raise ValueError(f"it is not {what}")
