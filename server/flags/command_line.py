"""Flags, in every spelling that vLLM's parser takes. argparse only prints the help: it stops at the first mistake."""

import argparse
import os
import re
import sys
import typing
from typing import Any, Literal

from pagemill.server.flags import vllm
from pagemill.server.flags.names import FIELDS, TAKES, advice, flag_of, listed, negated, set_inside
from pagemill.server.flags.remarks import Given, Remarks

FLAG = re.compile(r"(?P<flag>--[A-Za-z][\w-]*|--|-[A-Za-z]{1,4})(\.(?P<path>[\w.+-]+))?(=(?P<value>.*))?", re.S)


def from_flags(argv: list[str], remarks: Remarks) -> Given:
    if "--help" in argv or "-h" in argv:
        print(help_text(), end="")
        sys.exit(0)
    loose: list[str] = []
    flags: list[tuple[re.Match[str], list[str]]] = []  # each with the words that follow it
    for word in argv:
        if flag := FLAG.fullmatch(re.sub(r"^-O(?=\d$)", "-O=", word)):
            flags.append((flag, []))
        else:
            (flags[-1][1] if flags else loose).append(word)
    given: Given = {}
    for flag, words in flags:
        loose += words if flag[0] == "--" else _take(given, flag, words, remarks)
    if {"true", "false"} & {word.lower() for word in loose}:
        remarks.mistakes.append("A switch takes no true or false. Write --NAME or --no-NAME.")
    elif len(loose) + ("model" in given) > 1:
        remarks.mistakes.append(
            "More than one model was named. Name one, and put quotes round a value that has spaces."
        )
    elif loose:
        given["model"] = (loose[0], "MODEL")
    return given


def _take(given: Given, flag: re.Match[str], words: list[str], remarks: Remarks) -> list[str]:
    """Gives the words that were not the flag's."""
    if not (name := _name_of(flag["flag"], remarks)):
        return []
    place, attached = flag_of(name), flag["value"] is not None
    if negated(name) or TAKES[name] == "nothing":
        given[negated(name) or name] = (not negated(name), place)
        if attached or flag["path"]:
            remarks.mistakes.append(f"{place} is a switch, and takes no value. Write --NAME or --no-NAME.")
        return words
    count = 0 if attached else len(words) if TAKES[name] == "list" else 1
    values = [flag["value"]] if attached else words[:count]
    if not values:
        remarks.mistakes.append(f"{place} needs a value.")
    elif flag["path"]:
        set_inside(given, name, flag["path"], values[0], place)
    elif TAKES[name] == "list":
        earlier = given.get(name, ([], ""))[0]
        given[name] = (listed([*([earlier] if isinstance(earlier, str) else earlier), *values]), place)
    else:
        given[name] = (values[0], place)
    return words[count:]


def _name_of(flag: str, remarks: Remarks) -> str | None:
    name = vllm.SHORT_FLAGS.get(flag) or flag.removeprefix("--").replace("-", "_")
    if name in TAKES or negated(name):
        return name
    if len(longer := [each for each in TAKES if each.startswith(name)]) == 1:
        remarks.notices.append(f"{flag} is read as {flag_of(longer[0])}.")
        return longer[0]
    remarks.mistakes.append(f"{flag} is not a flag. {advice(flag, map(flag_of, TAKES))}")
    return None


def refuse_swallowed_model(flags: Given, remarks: Remarks) -> None:
    """A list takes every word after its flag. The model would become a key or a name, and the default be served."""
    for words, flag in flags.values():
        last = words[-1] if isinstance(words, list) and len(words) > 1 else ""
        if last and (os.path.isdir(last) or re.fullmatch(r"[\w.-]+/[\w.-]+", last)):
            remarks.mistakes.append(f"The last word after {flag} looks like a model. Name the model before the flags.")


def help_text() -> str:
    parser = argparse.ArgumentParser(
        usage="pagemill serve [MODEL] [flags]",
        description="Every flag is also a key of the config file and a variable, such as PAGEMILL_MAX_MODEL_LEN.",
        epilog="vLLM's other flags are translated, ignored with a notice, or refused if answers or safety need them.",
    )
    parser.add_argument("MODEL", nargs="?", help=FIELDS["model"].description)
    parser.add_argument("--config", metavar="FILE", help="read settings from this YAML or TOML file")
    for name, field in FIELDS.items():
        shape: dict[str, Any] = {"metavar": _metavar(field.annotation), "nargs": "+" if TAKES[name] == "list" else None}
        if TAKES[name] == "nothing":
            shape = {"action": argparse.BooleanOptionalAction}
        text = f"{field.description} (default: {field.default})" if field.default else field.description
        parser.add_argument(flag_of(name), help=argparse.SUPPRESS if name == "model" else text, **shape)
    return parser.format_help()


def _metavar(annotation: Any) -> str:
    for kind in (annotation, *typing.get_args(annotation)):
        if typing.get_origin(kind) is Literal:
            return "{" + ",".join(typing.get_args(kind)) + "}"
    return "VALUE"
