"""The grammar of a call to one tool. Parameters may come in any order, and `parsing/tool_calls.py` reads the result."""

import re
from itertools import product
from typing import Any

from pagemill.server.chat.request import Function
from pagemill.server.chat.schemas.lark import Rules, any_of, literal, regex
from pagemill.server.chat.schemas.schema import (
    NOTHING,
    Node,
    Schema,
    Unenforceable,
    common_types,
    common_values,
    string_bounds,
)
from pagemill.server.chat.schemas.signatures import ANY, OTHERS, SPELLINGS, Signature, Types, type_of

# An llguidance parametric rule has 64 bits of state. Each of the first 63 records that one parameter was written, and
# the last covers the rest.
_BITS = 63
# These limit a tool's `patternProperties`, and the alternatives at the root of its schema.
_MAX_PATTERNS, _MAX_FORMS = 4, 256
# llguidance's lexer checks that a string can match by constructing one, so minLength must be small.
_MAX_MIN_LENGTH = 1000
_NAME = re.compile(r"(?!\s)[^<>\n]{1,256}(?<!\s)")
_OTHER_NAME = regex(r'[^<>"\\\s\x00-\x1f](?:[^<>"\\\x00-\x1f]{0,254}[^<>"\\\s\x00-\x1f])?')

# An unquoted value ends at the first closing tag outside any tool call that it quotes, as in `GuidedXmlCall`.
XML_TERMINALS = [
    r'CLOSE: "\n</parameter>\n"',
    r"QUOTE: /<function=[^<>\n]+>\n<parameter=/",
    "PLAIN: TEXT & ~(TEXT (QUOTE | CLOSE) TEXT)",
    'BARE: (PLAIN QUOTE (TEXT & ~(TEXT "</function>" TEXT)) "</function>")* PLAIN CLOSE',
    # The lexer cannot intersect BARE with a pattern or a length, so a constrained string may not quote a tool call.
    r'UNTAGGED: ~(TEXT ("\n</parameter>" | "\n<parameter=") TEXT)',
]
_WORDS = {None: ("null", "None"), True: ("true", "True"), False: ("false", "False")}
# These match unquoted text that the parser reads as another type than string, or that starts like such text.
_READ_AS = {kind: rf"\s*(?:{'|'.join(words)})\s*" for kind, words in SPELLINGS.items()} | {
    "number": r"\s*-?(?:0|[1-9]\d*)(?:\.\d+)?(?:[eE][-+]?\d+)?(?:\s*|\n(?s:.*))",
    "array": r'\s*\[\s*[-\d"\[\]{tfn](?s:.*)',
    "object": r'\s*\{\s*["}](?s:.*)',
}


class _Call:
    """The logic that the XML and JSON formats share: which parameters may be written, and which are required."""

    # These strings go before and after a parameter's name.
    KEY: tuple[str, str]
    SEPARATOR = ""

    def __init__(self, tool: Function, signature: Signature, rules: Rules) -> None:
        self._tool, self._signature, self._rules = tool, signature, rules
        self._schema = Schema(tool.parameters, tool.strict, rules.spend)
        # This is true if the schema's root has several alternatives.
        self._forked = False

    def _value(self, nodes: list[Node], types: Types) -> str | None:
        """Returns a value's grammar, or None if no value fits. `types` are those that the parser expects."""
        raise NotImplementedError

    def _key(self, name: str) -> str | None:
        raise NotImplementedError

    def _arguments(self) -> str:
        forms = [nodes for nodes in self._schema.alternatives([self._schema.root]) if "object" in common_types(nodes)]
        if len(forms) > _MAX_FORMS:
            raise Unenforceable("anyOf", f"it gives the parameters more than {_MAX_FORMS} forms")
        self._forked = len(forms) > 1
        options = [option for nodes in forms if (option := self._object(nodes))]
        if not options:
            raise Unenforceable("required" if forms else "type", "no arguments can fit")
        return f"({' | '.join(options)})"

    def _object(self, nodes: list[Node]) -> str | None:
        if (values := common_values(nodes)) is not None:
            if values:
                raise Unenforceable("enum or const", "it stands for all the parameters")
            return None
        needed = {name: None for node in nodes for name in node.get("required", ())}
        names = needed | {name: None for node in nodes for name in node.get("properties", ())}
        members = {name: member for name in names if (member := self._member(name, nodes))}
        if self._tool.strict and not members.keys() >= needed.keys():
            return None
        others = self._member(None, nodes, list(names)) if self._is_open(nodes) else None
        tracked, extra = list(members)[:_BITS], list(members)[_BITS:]
        # A parameter that has no bit in the rule's state is not tracked: a required one goes at the end, and an
        # optional one may repeat.
        last = [f"{literal(self.SEPARATOR)} {members[name]}" for name in extra if name in needed]
        free = [members[name] for name in extra if name not in needed]
        if others:
            free.append(others)

        count = sum(name in needed for name in tracked)
        complete = f"is_ones([0:{count}])" if count else "true"
        room = "true"
        least = max(node.get("minProperties", 0) for node in nodes)
        most = min((node["maxProperties"] for node in nodes if "maxProperties" in node), default=None)
        if (least > 1 and free) or (most is not None and (free or last)):
            raise Unenforceable("minProperties or maxProperties", "the parameters are not all named")
        if least > len(members) + len(free) or (most is not None and most < max(least, count)):
            return None
        if least > count:
            complete = f"and({complete}, bit_count_ge(_, {least}))"
        if most is not None and most < len(tracked):
            room = f"bit_count_lt([{count}:64], {most - count})"

        rules = self._rules
        gap = ""
        if self.SEPARATOR:
            gap = rules.parametric(['"" %if is_zeros(_)', f"{literal(self.SEPARATOR)} %if not(is_zeros(_))"]) + "::_ "
        options = [f'"" %if {complete}', *(f"{gap}{member} SELF::set_bit({_BITS})" for member in free)]
        for bit, name in enumerate(tracked):
            allowed = f"bit_clear({bit})" if name in needed else f"and(bit_clear({bit}), {room})"
            options.append(f"{gap}{members[name]} SELF::set_bit({bit}) %if {allowed}")
        return " ".join([f"{rules.parametric(options)}::0x0", *last]) if members or free else '""'

    def _is_open(self, nodes: list[Node]) -> bool:
        """Returns whether unlisted parameters are allowed.

        JSON Schema allows them by default, but a tool that lists its parameters expects no others.
        """
        if any("additionalProperties" in node or "patternProperties" in node for node in nodes):
            return True
        return bool(self._tool.parameters) and not any("properties" in node for node in nodes)

    def _member(self, name: str | None, nodes: list[Node], named: list[str] | None = None) -> str | None:
        """Returns the rule for one parameter and its value. If `name` is None, it matches any name not in `named`."""
        self._rules.spend(len(nodes))
        keys = [_OTHER_NAME if name is None else self._key(name)]
        if keys == [None]:
            return None
        if named:
            keys.append(f"~({any_of(named)})")
        patterns = list({pattern: None for node in nodes for pattern in node.get("patternProperties", ())})
        if len(patterns) > _MAX_PATTERNS:
            raise Unenforceable("patternProperties", f"it has more than {_MAX_PATTERNS} patterns")
        types = self._signature.get(name or OTHERS) or self._signature.get(OTHERS, ANY)
        options = []
        # The server never runs a client's regex, so the grammar covers each subset of patterns that a name may match.
        for hits in product((True, False), repeat=len(patterns)):
            matched = dict(zip(patterns, hits, strict=True))
            fitting = [each for node in nodes for each in _schemas_of(name, node, matched)]
            if NOTHING not in fitting and (value := self._value(fitting, types)):
                tests = [("" if hit else "~") + regex(pattern[1:-1]) for pattern, hit in matched.items()]
                key = f"{literal(self.KEY[0])} ({' & '.join(map(str, keys + tests))}) {literal(self.KEY[1])}"
                options.append(f"{self._rules.terminal(key)} {value}")
        return self._rules.rule(" | ".join(options)) if options else None

    def _json(self, nodes: list[Node], types: list[str]) -> str:
        schema = self._schema.standalone({"allOf": [*nodes, {"type": types}]})
        return self._rules.json(schema, None if self._tool.strict else {"type": types})


class JsonCallGrammar(_Call):
    KEY, SEPARATOR = ('"', '": '), ", "

    def body(self) -> str:
        try:
            arguments = f'"{{" {self._arguments()} "}}"'
        # llguidance may still enforce the schema, with the parameters in their declared order.
        except Unenforceable:
            arguments = self._json([self._schema.root], ["object"])
        return literal(f'{{"name": "{self._tool.name}", "arguments": ') + f' {arguments} "}}"'

    def _key(self, name: str) -> str:
        return literal(literal(name)[1:-1])

    def _value(self, nodes: list[Node], types: Types) -> str:
        return self._json(nodes, sorted(ANY))


class XmlCallGrammar(_Call):
    KEY = "<parameter=", ">\n"

    def body(self) -> str:
        try:
            arguments = self._arguments()
        except Unenforceable:
            if self._tool.strict:
                raise
            arguments = f"{self._member(None, [])}*"
        return literal(f"<function={self._tool.name}>\n") + f' {arguments} "</function>"'

    def _key(self, name: str) -> str | None:
        return literal(name) if _NAME.fullmatch(name) else None

    def _value(self, nodes: list[Node], types: Types) -> str | None:
        """Returns the grammar of a value and its closing tag. Strings are unquoted, and other types are JSON."""
        rules, strict = self._rules, self._tool.strict
        # These are the terminals of the allowed strings, where "" stands for any string.
        strings: list[str] = []
        words: set[str] = set()
        as_json: set[str] = set()
        for parts in self._schema.alternatives(nodes):
            if all(part.keys() <= {"$ref", "anyOf", "allOf"} for part in parts):
                return rules.rule("BARE", "[lazy]")
            values = common_values(parts)
            allowed = common_types(parts) & types & (ANY if values is None else set(map(type_of, values)))
            if "string" in allowed:
                strings.append(self._string(parts, values))
            for value, spellings in _WORDS.items():
                if type_of(value) in allowed and (values is None or any(each is value for each in values)):
                    words.update(spellings)
            as_json |= allowed - {"string", *SPELLINGS}
        if not (strings or words or as_json):
            return None if strict else rules.rule("BARE", "[lazy]")

        # A string must not parse as a value that the schema refuses, nor hide another alternative from the lexer.
        mistaken = types - {"string"} - {kind for kind in SPELLINGS if words.issuperset(SPELLINGS[kind])}
        unlike = [regex(_READ_AS[kind]) for kind in sorted(mistaken) if strict or self._forked]
        if "" in strings and not unlike:
            return rules.rule("BARE", "[lazy]")
        texts = [f"({any_of(sorted(words))}) CLOSE"] if words else []
        if "" in strings:
            texts.append(f"BARE & ~(({' | '.join(unlike)}) CLOSE)")
        elif strings:
            texts.append(f"(({' | '.join(strings)}){''.join(f' & ~{each}' for each in unlike)}) CLOSE")
        # Each terminal includes the closing tag, so the lexer can follow several alternatives to the same end.
        options = [rules.rule(rules.terminal(" | ".join(texts)), "[lazy]")] if texts else []
        if as_json:
            options.append(f"{self._json(nodes, sorted(as_json))} CLOSE")
        return f"({' | '.join(options)})"

    def _string(self, nodes: list[Node], values: list[Any] | None) -> str:
        tests = [f"({any_of(each for each in values if isinstance(each, str))})"] if values else []
        if self._tool.strict:
            if any(node.get("minLength", 0) > _MAX_MIN_LENGTH for node in nodes):
                raise Unenforceable("minLength", f"it is above {_MAX_MIN_LENGTH:,}")
            tests += map(regex, string_bounds(nodes))
        return " & ".join(tests if values or not tests else [*tests, "UNTAGGED"])


def _schemas_of(name: str | None, node: Node, matched: dict[str, bool]) -> list[Node]:
    """Returns the schemas that `node` applies to a property, given which patterns its name has `matched`."""
    found = [each for pattern, each in node.get("patternProperties", {}).items() if matched[pattern]]
    if name in node.get("properties", ()):
        found.append(node["properties"][name])
    return found or [node.get("additionalProperties", {})]
