"""The command-line parser: argparse, extended with the spellings that vLLM accepts.

argparse exits at its first error and quotes the value, which may be an API key. So the words are normalised until it
cannot fail, and the errors are collected in `Remarks`. `Settings` validates the values later.
"""

import argparse
import os
import re
import typing
from typing import Any, Literal

from pagemill.server.flags import vllm
from pagemill.server.flags.names import FIELDS, TAKES, advice, flag_of, listed, negated, set_inside
from pagemill.server.flags.remarks import Given, Remarks

FLAG = re.compile(r"(?P<flag>--[A-Za-z][\w-]*|--|-[A-Za-z]{1,4})(?P<path>\.[\w.+-]+)?(=(?P<value>.*))?", re.S)
# Every value gets this prefix, so that argparse does not mistake one that starts with a dash for a flag.
VALUE = " "
# These hidden flags replace rejected ones. The first discards the arguments after it, and the second takes none.
DISCARD, SEPARATOR = "--_discard", "--_separator"


def from_flags(argv: list[str], remarks: Remarks) -> Given:
    if "--help" in argv or "-h" in argv:
        _parser(for_help=True).parse_args(["--help"])
    parser = _parser()
    parsed, positional = parser.parse_known_args([_normalize(word, parser, remarks) for word in argv])
    given: Given = {}
    for key, found in vars(parsed).items():
        name, _, path = key.partition(".")
        if name not in TAKES:
            continue
        place = flag_of(name)
        if TAKES[name] == "nothing":
            given[name] = (found, place if found else flag_of(f"no_{name}"))
        elif None in found or [] in found:
            remarks.mistakes.append(f"{place} needs a value.")
        elif path:
            for value in found:
                set_inside(given, name, path, value, place)
        elif TAKES[name] == "list":
            given[name] = (listed([word for words in found for word in words]), place)
        else:
            given[name] = (found[-1], place)

    models = [word.removeprefix(VALUE) for word in positional]
    if {"true", "false"} & {word.lower() for word in models}:
        remarks.mistakes.append("A switch takes no true or false. Write --NAME or --no-NAME.")
    elif len(models) > 1 or (models and "model" in given):
        remarks.mistakes.append("More than one model was named. Name one, and quote any value that has spaces.")
    elif models:
        given["model"] = (models[0], "MODEL")
    return given


def _parser(for_help: bool = False) -> argparse.ArgumentParser:
    """Builds the argparse parser.

    Values are optional except in the help, so that `from_flags` can report a missing one with the other errors.
    """
    parser = argparse.ArgumentParser(
        usage="pagemill serve [MODEL] [flags]",
        description=f"MODEL is {FIELDS['model'].description}. "
        "Every flag is also a key of the config file and a variable, such as PAGEMILL_MAX_MODEL_LEN.",
        epilog="vLLM's other flags are translated, ignored with a notice, or refused if answers or safety need them.",
        argument_default=argparse.SUPPRESS,
        conflict_handler="resolve",
    )
    parser.register("type", None, lambda word: word.removeprefix(VALUE))
    nargs = {"value": None, "list": "+"} if for_help else {"value": "?", "list": "*"}
    for name, takes in TAKES.items():
        text, metavar = _help(name)
        if takes == "nothing":
            parser.add_argument(flag_of(name), action=argparse.BooleanOptionalAction, help=text)
        else:
            parser.add_argument(flag_of(name), action="append", nargs=nargs[takes], metavar=metavar, help=text)
    parser.add_argument(DISCARD, nargs="*", help=argparse.SUPPRESS)
    parser.add_argument(SEPARATOR, action="store_true", help=argparse.SUPPRESS)
    return parser


def _help(name: str) -> tuple[str, str]:
    """Returns a flag's help text and the placeholder for its value. The flags that only vLLM has are hidden."""
    if name == "config":
        return "read settings from this YAML or TOML file", "FILE"
    if name not in FIELDS or name == "model":
        return argparse.SUPPRESS, "VALUE"
    field = FIELDS[name]
    text = f"{field.description} (default: {field.default})" if field.default else str(field.description)
    kind: Any
    for kind in (field.annotation, *typing.get_args(field.annotation)):
        if typing.get_origin(kind) is Literal:
            return text, "{" + ",".join(typing.get_args(kind)) + "}"
    return text, "VALUE"


def _normalize(word: str, parser: argparse.ArgumentParser, remarks: Remarks) -> str:
    """Rewrites one argument in the form that the parser knows. A dotted flag is added to the parser when it is met."""
    match = FLAG.fullmatch(re.sub(r"^-O(?=\d$)", "-O=", word))
    if not match:
        return VALUE + word
    if word == "--":
        return SEPARATOR
    name = _full_name(match["flag"], remarks)
    if not name:
        return DISCARD
    flag, path, value = flag_of(name), match["path"], match["value"]
    if (negated(name) or TAKES[name] == "nothing") and (path or value is not None):
        remarks.mistakes.append(f"{flag} is a switch, and takes no value. Write --NAME or --no-NAME.")
        return SEPARATOR
    if path:
        flag += path
        parser.add_argument(flag, dest=name + path, action="append", nargs="?")
    return flag if value is None else f"{flag}={VALUE}{value}"


def _full_name(flag: str, remarks: Remarks) -> str | None:
    """Resolves short flags, underscores and unambiguous abbreviations to the name of a setting."""
    name = vllm.SHORT_FLAGS.get(flag) or flag.removeprefix("--").replace("-", "_")
    if name in TAKES or negated(name):
        return name
    candidates = [each for each in TAKES if each.startswith(name)]
    if len(candidates) == 1:
        remarks.notices.append(f"{flag} is read as {flag_of(candidates[0])}.")
        return candidates[0]
    remarks.mistakes.append(f"{flag} is not a flag. {advice(flag, map(flag_of, TAKES))}")
    return None


def refuse_swallowed_model(flags: Given, remarks: Remarks) -> None:
    """Catches a model that was named after a list flag, which takes every word that follows it.

    The model would become an API key or a served name, and the default model would be served instead.
    """
    for words, flag in flags.values():
        last = words[-1] if isinstance(words, list) and len(words) > 1 else ""
        if last and (os.path.isdir(last) or re.fullmatch(r"[\w.-]+/[\w.-]+(:[\w.-]+)?|.*\.gguf", last)):
            remarks.mistakes.append(f"The last word after {flag} looks like a model. Name the model before the flags.")
