"""Converts a schema's `pattern` and `format` into regexes in Rust's syntax that match a whole string."""

import re

ANY_TEXT = "(?s:.*)"
# Groups in a pattern may nest this deeply.
_MAX_DEPTH = 64

_DAY = r"(?:0[1-9]|1[0-2])-(?:0[1-9]|[12][0-9])|(?:0[13-9]|1[0-2])-30|(?:0[13578]|1[02])-31"
_DATE = rf"[0-9]{{4}}-(?:{_DAY})"
_CLOCK = r"(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](?:\.[0-9]{{1,9}})?(?:Z|[-+]{_CLOCK})"
_HOURS = r"T(?:\d+H(?:\d+M(?:\d+S)?)?|\d+M(?:\d+S)?|\d+S)"
_LABEL = r"[a-zA-Z0-9](?:[-a-zA-Z0-9]{0,61}[a-zA-Z0-9])?"
_ATOM = r"[-\w!#$%&'*+/=?^`{|}~]+"
_OCTET = r"(?:25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_HEX = "[0-9a-fA-F]"
_IN_URI = rf"(?:[-\w.~!$&'()*+,;=:@/?]|%{_HEX}{{2}})*"


def _hextets(most: int, least: int = 1) -> str:
    return f"(?:{_HEX}{{1,4}}(?::{_HEX}{{1,4}}){{{least - 1},{most - 1}}})" if most else "(?:)"


# llguidance enforces these formats inside JSON. The regexes here serve for unquoted values and property names.
FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": rf"P(?:(?:\d+Y(?:\d+M(?:\d+D)?)?|\d+M(?:\d+D)?|\d+D)(?:{_HOURS})?|{_HOURS}|\d+W)",
    "email": rf"{_ATOM}(?:\.{_ATOM})*@{_LABEL}(?:\.{_LABEL})*",
    "hostname": rf"{_LABEL}(?:\.{_LABEL})*",
    "ipv4": rf"{_OCTET}(?:\.{_OCTET}){{3}}",
    "ipv6": "|".join([_hextets(8, 8), *(f"{_hextets(left)}?::{_hextets(7 - left)}?" for left in range(8))]),
    "uuid": rf"{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "uri": rf"[a-zA-Z][-+.a-zA-Z0-9]*:{_IN_URI}(?:#{_IN_URI})?",
}

_ESCAPE = (
    r"\\(?:[dDwWsSnrtfv]|0(?!\d)|x[0-9a-fA-F]{2}|u(?![dD][89a-fA-F])[0-9a-fA-F]{4}"
    r"|[pPux]\{[\w=]+\}|[pP][A-Z]|[^0-9a-zA-Z])"
)
_IN_CLASS = re.compile(rf"\[:[a-z]+:\]|{_ESCAPE}|[^\\]")
_FLAGS = re.compile(r"(?:\(\?([isu]+)\))?")
_TOKEN = re.compile(
    r"(?P<open>\((?:\?P?<\w+>|\?(?P<flags>[isu]*):|(?!\?)))"
    r"|(?P<repeat>[*+?]|\{(?:\d{1,9}(?:,\d{0,9})?|,\d{1,9})\})\??"
    r"|(?P<start>\^|\\A)|(?P<end>\$|\\[zZ])"
    # A class may start with `]`, as in Python, if another comes to close it.
    rf"|\[(?P<negated>\^?+)(?P<members>(?:\](?=[^\[\]]*\]))?(?:(?!\])(?:{_IN_CLASS.pattern}))*+)\]"
    rf"|{_ESCAPE}|[^\\\[(]"
)


class _Group:
    def __init__(self, flags: str = "") -> None:
        self.flags = flags
        self.options: list[list[_Group | str]] = [[]]
        # This is true if the group contains an anchor at any depth.
        self.anchored = False

    def extend_to(self, anchor: str) -> None:
        """Removes this anchor from each alternative, and pads those that lack it so that any text matches there."""
        side = 0 if anchor == "^" else -1
        for items in self.options:
            edge = items[side] if items else None
            if edge == anchor:
                del items[side]
            elif isinstance(edge, _Group) and edge.anchored:
                edge.extend_to(anchor)
            else:
                items.insert(len(items) if side else 0, ANY_TEXT)

    def __str__(self) -> str:
        if any(item in ("^", "$") for items in self.options for item in items):
            raise ValueError("an anchor stands in the middle")
        return f"(?{self.flags}:{'|'.join(''.join(map(str, items)) for items in self.options)})"


def whole_match(pattern: str) -> str:
    """Converts a search pattern into a full-match regex. Raises ValueError for syntax that llguidance lacks."""
    flags = _FLAGS.match(pattern)
    assert flags
    groups, position, repeatable = [_Group(flags[1] or "")], flags.end(), False
    while position < len(pattern):
        token = _TOKEN.match(pattern, position)
        if token is None or len(groups) > _MAX_DEPTH or (token["repeat"] and not repeatable):
            raise ValueError(f"it has {pattern[position : position + 4]!r}")
        position, items = token.end(), groups[-1].options[-1]
        repeatable = token.lastgroup in (None, "members") and token[0] != "|"
        if token["open"]:
            items.append(group := _Group(token["flags"] or ""))
            groups.append(group)
        elif token[0] == ")" and len(groups) > 1:
            inner = groups.pop()
            groups[-1].anchored |= inner.anchored
        elif token[0] == "|":
            groups[-1].options.append([])
        elif token["repeat"]:
            items[-1] = f"{items[-1]}{token['repeat'].replace('{,', '{0,')}"
        elif token["start"] or token["end"]:
            items.append("^" if token["start"] else "$")
            groups[-1].anchored = True
        else:
            items.append(_atom(token))
    if len(groups) > 1:
        raise ValueError("a group is not closed")
    groups[0].extend_to("^")
    groups[0].extend_to("$")
    return str(groups[0])


def _atom(token: re.Match[str]) -> str:
    if token["members"] is None:
        return _character(token[0], "{}])")
    members = "".join(_character(member, "[]&~") for member in _IN_CLASS.findall(token["members"]))
    # In JavaScript, [^] matches any character and [] matches none.
    if not members:
        return r"[\s\S]" if token["negated"] else r"[^\s\S]"
    return f"[{token['negated']}{members}]"


def _character(text: str, operators: str) -> str:
    """Escapes one character for Rust. The `operators` are literal in JavaScript, but special in Rust."""
    if text == r"\0":
        return r"\x00"
    if text[0] == "\\" and (text[1] in "<>" or not text.isascii()):
        return text[1]
    return "\\" + text if len(text) == 1 and text in operators else text
