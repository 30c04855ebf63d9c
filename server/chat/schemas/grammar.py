"""Builds the llguidance grammars for response formats and enforced tool calls. The engine compiles them."""

from typing import Any

from llguidance import regex_to_lark

from pagemill.server.chat.request import ChatRequest
from pagemill.server.chat.schemas.arguments import XML_TERMINALS, JsonCallGrammar, XmlCallGrammar
from pagemill.server.chat.schemas.lark import Grammar, Rules, any_of, check_size, json_grammar
from pagemill.server.chat.schemas.schema import Schema, Unenforceable
from pagemill.server.chat.schemas.signatures import Tools
from pagemill.server.errors import ApiError
from pagemill.server.fields.base import to_json
from pagemill.server.fields.sampling import Generation


def answer_fields(body: Generation) -> tuple[str, ...]:
    """Returns the name of the field that `answer_grammar` reads, if the body has one."""
    if body.response_format and body.response_format.type != "text":
        return ("response_format",)
    return (body.structured_field,) if body.structured_outputs else ()


def answer_grammar(body: Generation) -> Grammar | None:
    wanted, structured = body.response_format, body.structured_outputs
    if wanted and wanted.type != "text":
        if structured:
            raise ApiError(400, f"Give response_format or {body.structured_field}, not both.", body.structured_field)
        return _json_answer(wanted.json_schema.json_schema if wanted.json_schema else None, "response_format")
    if structured is None:
        return None
    if structured.regex is not None:
        grammar = {"lark_grammar": f"start: /{regex_to_lark(structured.regex, '') or '(?:)'}/"}
    elif structured.choice is not None:
        grammar = {"lark_grammar": f"start: CHOICE\nCHOICE: {any_of(structured.choice)}"}
    elif structured.grammar is not None:
        grammar = {"lark_or_gbnf": structured.grammar}
    else:
        return _json_answer(structured.json_schema, body.structured_field)
    return _checked(grammar, body.structured_field)


def calls_grammar(chat: ChatRequest, tools: Tools, answer: Grammar | None) -> str:
    """Returns the grammar of calls to `tools`. Unless a call is required, it also allows `answer`, or else any text."""
    required = chat.tool_choice == "required"
    functions = {tool.name: tool for tool in chat.tools}
    rules, form = Rules("tools"), XmlCallGrammar if tools.form == "xml" else JsonCallGrammar
    bodies = []
    for name, signature in tools.schemas.items():
        try:
            bodies.append(rules.rule(form(functions[name], signature, rules).body()))
        except Unenforceable as error:
            raise ApiError(400, f"tools: in the strict tool {name}, {error}.", "tools") from None
    calls = r'call ("\n" "<tool_call>" call)*' if tools.parallel else "call"
    if required:
        start = f'"<tool_call>" {calls}'
    elif answer:
        start = f'@answer | "<tool_call>" {calls}'
    else:
        start = f"TEXT | lead {calls}"
    lines = [f"start: {start}", "TEXT: /(?s:.*)/", 'lead[lazy]: TEXT "<tool_call>"', *XML_TERMINALS]
    lines += [rf'call: "\n" ({" | ".join(bodies)}) "\n</tool_call>"', *rules.lines]
    others = [{"name": "answer", **answer}] if answer and not required else []
    grammar = serialised({"lark_grammar": "\n".join(lines)}, *rules.grammars, *others)
    check_size(len(grammar), "tools")
    return grammar


def serialised(*grammars: Grammar) -> str:
    return to_json({"grammars": grammars})


def _json_answer(source: dict[str, Any] | None, field: str) -> Grammar:
    source = _checked({"type": "object"} if source is None else source, field)
    try:
        schema = Schema(source, True, Rules(field).spend)
    except Unenforceable as error:
        raise ApiError(400, f"{field}: {error}.", field) from None
    return _checked(json_grammar(schema.standalone(schema.root)), field)


def _checked(grammar: Grammar, field: str) -> Grammar:
    check_size(len(serialised(grammar)), field)
    return grammar
