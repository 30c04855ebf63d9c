"""Response formats and enforced tool calls, as grammars in llguidance's form. The engine has them compiled."""

import json
from typing import Any

from llguidance import regex_to_lark

from pagemill.server.chat.parser import Tools
from pagemill.server.chat.request import ChatRequest, Function
from pagemill.server.chat.values import ANY, branches, listed_values, parameters, types_of
from pagemill.server.errors import ApiError
from pagemill.server.fields.base import MAX_GRAMMAR_BYTES
from pagemill.server.fields.sampling import Generation

Grammar = dict[str, Any]  # one entry of llguidance's list of grammars

# With fixed separators there is no free whitespace for a model to loop on.
_JSON_STYLE = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False, "coerce_one_of": True}
_WORDS = {"boolean": ["true", "false", "True", "False"], "null": ["null", "None"]}
_VALUE_END = r'"\n</parameter>\n"'


def answer_fields(body: Generation) -> tuple[str, ...]:
    """The field that `answer_grammar` reads, if there is one."""
    if body.response_format and body.response_format.type != "text":
        return ("response_format",)
    return (body.structured_field,) if body.structured_outputs else ()


def answer_grammar(body: Generation) -> Grammar | None:
    wanted, structured = body.response_format, body.structured_outputs
    if wanted and wanted.type != "text":
        if structured:
            raise ApiError(400, f"Give response_format or {body.structured_field}, not both.", body.structured_field)
        schema = wanted.json_schema.json_schema if wanted.json_schema else {"type": "object"}
        return _checked({"json_schema": _styled(schema)}, "response_format")
    if structured is None:
        return None
    grammar: Grammar
    if structured.regex is not None:
        grammar = {"lark_grammar": f"start: /{regex_to_lark(structured.regex, '') or '(?:)'}/"}
    elif structured.choice is not None:
        grammar = {"lark_grammar": f"start: CHOICE\nCHOICE: {_any_of(structured.choice)}"}
    elif structured.grammar is not None:
        grammar = {"lark_or_gbnf": structured.grammar}
    else:
        schema = {"type": "object"} if structured.json_schema is None else structured.json_schema
        grammar = {"json_schema": _styled(schema)}
    return _checked(grammar, body.structured_field)


def calls_grammar(chat: ChatRequest, tools: Tools, answer: Grammar | None) -> str:
    """Calls to `tools`. Unless one is required, the reply may instead be the `answer`, or else any text."""
    required = chat.tool_choice == "required"
    functions = {tool.name: tool for tool in chat.tools}
    rules, call_rule = _Rules(), _xml_call if tools.form == "xml" else _json_call
    bodies = [rules.add(call_rule(functions[name], rules)) for name in tools.schemas]
    calls = r'call ("\n" "<tool_call>" call)*' if tools.parallel else "call"
    if required:
        start = f'"<tool_call>" {calls}'
    elif answer:
        start = f'@answer | "<tool_call>" {calls}'
    else:
        start = f"TEXT | lead {calls}"
    lines = [f"start: {start}", "TEXT: /(?s:.*)/", 'lead[lazy]: TEXT "<tool_call>"', f"text[lazy]: TEXT {_VALUE_END}"]
    lines += [rf'call: "\n" ({" | ".join(bodies)}) "\n</tool_call>"', *rules.lines]
    others = [{"name": "answer", **answer}] if answer and not required else []
    return _sized(serialised({"lark_grammar": "\n".join(lines)}, *others), "tools")


def serialised(*grammars: Grammar) -> str:
    return json.dumps({"grammars": grammars}, ensure_ascii=False)


class _Rules:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._size = 0

    def add(self, body: str, prefix: str = "rule", options: str = "") -> str:
        """Gives the new rule's name. In Lark, a name in capitals is a terminal."""
        self._size += len(body)
        if self._size > MAX_GRAMMAR_BYTES:
            raise _too_large("tools")
        name = f"{prefix}_{len(self.lines)}"
        self.lines.append(f"{name}{options}: {body}")
        return name


def _json_call(tool: Function, rules: _Rules) -> str:
    schema = {"type": "object", **(tool.parameters or {"additionalProperties": False})}
    return _literal(f'{{"name": "{tool.name}", "arguments": ') + f' {_embedded(schema, tool)} "}}"'


def _xml_call(tool: Function, rules: _Rules) -> str:
    root = tool.parameters
    required = [branch.get("required") for branch in branches(root, root, ("allOf",))]
    needed = {name for names in required if isinstance(names, list) for name in names if isinstance(name, str)}
    parts = [_literal(f"<function={tool.name}>\n")]
    for name, schema in parameters(root).items():
        opening = _literal(f"<parameter={name}>\n")
        parts.append(rules.add(f"{opening} {_xml_value(schema, tool, rules)}") + ("" if name in needed else "?"))
    return " ".join([*parts, '"</function>"'])


def _xml_value(schema: Any, tool: Function, rules: _Rules) -> str:
    """A value and its closing tag. Strings are bare, and all else is JSON."""
    root = tool.parameters
    types, found = types_of(schema, root), branches(schema, root)
    values = [value for each in found for value in listed_values(each)]
    strings = [value for value in values if isinstance(value, str)]
    free = [each for each in found if "type" in each and not listed_values(each) and "string" in types_of(each, {})]
    # A branch that takes any string widens a list of values, unless that branch or the list is the parameter itself.
    if "string" in types and (not strings or (free and free[0] is not schema and not listed_values(schema))):
        bounds = _string_bounds(free[0]) if tool.strict and len(free) == 1 and types <= {"string", "null"} else None
        if not bounds:
            return "text"
        terminal = rules.add(" | ".join([f"({bounds})", *map(_literal, _WORDS["null"] * ("null" in types))]), "STRING")
        return rules.add(f"{terminal} {_VALUE_END}", options="[lazy]")
    words = strings + _WORDS["null"] * ("null" in types)
    if "boolean" in types:
        truths = [str(value).lower() for value in values if isinstance(value, bool)] or ["true", "false"]
        words += [word for word in _WORDS["boolean"] if word.lower() in truths]
    options = [rules.add(_any_of(words), "WORD")] if words else []
    if others := sorted(types & (ANY - {"string", *_WORDS})):
        narrowed = {"allOf": [_rebased(schema), {"type": others}]}
        defined = {"$defs": {"root": _rebased(root)}} if "$ref" in json.dumps(schema) else {}
        options.append(_embedded(narrowed | defined, tool))
    return f"({' | '.join(options)}) {_VALUE_END}"


def _string_bounds(schema: dict[str, Any]) -> str:
    bounds = []
    if "minLength" in schema or "maxLength" in schema:
        least, most = (schema.get(key) if type(schema.get(key)) is int else "" for key in ("minLength", "maxLength"))
        bounds.append(f"/(?s:.{{{least or 0},{most}}})/")
    if isinstance(pattern := schema.get("pattern"), str):  # a schema's pattern may match anywhere, unless anchored
        before, after = ("" if anchored else "(?s:.*)" for anchored in (pattern[:1] == "^", pattern[-1:] == "$"))
        bounds.append(f"/{before}(?:{regex_to_lark(pattern.removeprefix('^').removesuffix('$'), 'dw')}){after}/")
    return " & ".join(bounds)


def _rebased(schema: Any) -> Any:
    """A parameter's schema becomes a root of its own, so its references must lead to where the old root is put."""
    if isinstance(schema, list):
        return [_rebased(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    rebased = {key: _rebased(value) for key, value in schema.items() if key not in ("$id", "$schema")}
    if isinstance(reference := schema.get("$ref"), str) and reference.startswith("#"):
        rebased["$ref"] = "#/$defs/root" + reference[1:]
    return rebased


def _embedded(schema: dict[str, Any], tool: Function) -> str:
    return "%json " + json.dumps(_styled(schema, lenient=not tool.strict), ensure_ascii=False)


def _styled(schema: dict[str, Any], lenient: bool = False) -> dict[str, Any]:
    """`lenient` passes over the keywords that cannot be enforced."""
    return schema | {"x-guidance": _JSON_STYLE | {"lenient": lenient}}


def _any_of(texts: list[str]) -> str:
    return " | ".join(map(_literal, texts))


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def _checked(grammar: Grammar, field: str) -> Grammar:
    _sized(serialised(grammar), field)
    return grammar


def _sized(grammar: str, field: str) -> str:
    if len(grammar) > MAX_GRAMMAR_BYTES:
        raise _too_large(field)
    return grammar


def _too_large(field: str) -> ApiError:
    return ApiError(400, f"{field} makes a grammar of more than {MAX_GRAMMAR_BYTES:,} characters.", field)
