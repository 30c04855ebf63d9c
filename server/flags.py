"""Settings from their three sources: flags win over PAGEMILL_* variables, which win over the config file."""

import argparse
import difflib
import os
import re
import tomllib
import typing
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, NoReturn

from pydantic import ValidationError

from pagemill.engine.checkpoint.encoding import decoded
from pagemill.engine.errors import StartupError
from pagemill.server.settings import Settings

PREFIX = "PAGEMILL_"
FIELDS = Settings.model_fields
VLLM_ONLY = {  # accepted so that vLLM's command lines keep working: whether it takes a value, and why it is not needed
    "reasoning_parser": (True, "thoughts are always split from the answer"),
    "tool_call_parser": (True, "the format of tool calls is read from the chat template"),
    "enable_auto_tool_choice": (False, "tools are always on"),
    "language_model_only": (False, "input is always text only"),
    "trust_remote_code": (False, "a checkpoint's code is never run"),
    "tensor_parallel_size": (True, "an engine uses one device"),
}
KNOWN = [*FIELDS, *VLLM_ONLY]
VLLM_NAMES = {  # for what is a setting here under another name
    "--data-parallel-size": "--replicas",
    "--speculative-config": "--speculation",
    "--profiler-config": "--profile-dir",
}

Given = dict[str, tuple[Any, str]]  # a setting's value, and where the operator wrote it


def read_settings(argv: list[str], environ: Mapping[str, str]) -> tuple[Settings, list[str]]:
    """Also gives notices for the operator. No message quotes a value, since it may be a key."""
    flags = _from_flags(argv)
    config = flags.pop("config", (environ.get(PREFIX + "CONFIG"), ""))[0]
    variables, notices = _from_variables(environ)
    stored = _from_file(Path(config).expanduser()) if config else {}
    if config and not stored:
        notices.append(f"The config file {config} holds no settings.")
    given = stored | variables | flags
    if "model" not in given:
        _refuse_swallowed_model(flags)
    if environ.get("VLLM_API_KEY") and "api_key" not in given:
        notices.append(f"VLLM_API_KEY is not read, so this server asks for no key. Set {PREFIX}API_KEY.")
    for name in [name for name in given if name in VLLM_ONLY]:
        value, place = given.pop(name)
        if name == "tensor_parallel_size" and str(value) != "1":
            raise StartupError(f"{place} must be 1, since an engine uses one device. For more GPUs, use --replicas.")
        notices.append(f"{place} is not needed: {VLLM_ONLY[name][1]}.")
    try:
        return Settings(**{name: value for name, (value, _) in given.items()}), notices
    except ValidationError as error:
        problem = error.errors()[0]
        text = re.sub(r"^(Value error,|Input|String) ", "", problem["msg"])
        raise StartupError(f"{given[str(problem['loc'][0])][1]} {text}.") from None


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise StartupError(f"{message}. See pagemill serve --help.")


def parser() -> argparse.ArgumentParser:
    made = _Parser(
        prog="pagemill serve",
        usage="pagemill serve [MODEL] [flags]",
        description=f"Every flag is also a key of the config file and a variable, such as {PREFIX}MAX_MODEL_LEN.",
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    made.add_argument("named_model", nargs="?", metavar="MODEL", help=FIELDS["model"].description)
    made.add_argument("--config", metavar="FILE.toml", help="read settings from this file")
    for name, field in FIELDS.items():
        shape: dict[str, Any] = {"metavar": _metavar(field.annotation)}
        if field.annotation is bool:
            shape = {"action": argparse.BooleanOptionalAction}
        elif typing.get_origin(field.annotation) is list:
            shape |= {"nargs": "+", "action": "extend"}
        text = f"{field.description} (default: {field.default})" if field.default else field.description
        made.add_argument(flag_of(name), help=argparse.SUPPRESS if name == "model" else text, **shape)
    for name, (takes_value, _) in VLLM_ONLY.items():
        aliases = ["-tp"] if name == "tensor_parallel_size" else []
        made.add_argument(
            flag_of(name), *aliases, action="store" if takes_value else "store_true", help=argparse.SUPPRESS
        )
    return made


def _metavar(annotation: Any) -> str:
    for kind in (annotation, *typing.get_args(annotation)):
        if typing.get_origin(kind) is Literal:
            return "{" + ",".join(typing.get_args(kind)) + "}"
    return "VALUE"


def _from_flags(argv: list[str]) -> Given:
    argv = [re.sub(r"^--[\w-]+(?==|$)", lambda flag: flag[0].replace("_", "-"), word) for word in argv]
    namespace, strays = parser().parse_known_args(argv)
    for stray in strays:
        if stray.startswith("-"):
            flag = stray.partition("=")[0]
            advice = f"Use {VLLM_NAMES[flag]}." if flag in VLLM_NAMES else _advice(flag, map(flag_of, KNOWN))
            raise StartupError(f"{flag} is not a flag. {advice}")
    given = {name: (value, flag_of(name)) for name, value in vars(namespace).items()}
    if {"true", "false"} & {word.lower() for word in [*strays, getattr(namespace, "named_model", "")]}:
        raise StartupError("A switch takes no true or false. Write --NAME or --no-NAME.")
    if strays or {"named_model", "model"} <= given.keys():
        raise StartupError("More than one model was named. Name one, and put quotes round a value that has spaces.")
    if "named_model" in given:
        given["model"] = given.pop("named_model")
    return given


def _refuse_swallowed_model(flags: Given) -> None:
    """A list takes every word after its flag. The model would become a key or a name, and the default be served."""
    for words, flag in flags.values():
        last = words[-1] if isinstance(words, list) and len(words) > 1 else ""
        if last and (os.path.isdir(last) or re.fullmatch(r"[\w.-]+/[\w.-]+", last)):
            raise StartupError(f"The last word after {flag} looks like a model. Name the model before the flags.")


def _from_variables(environ: Mapping[str, str]) -> tuple[Given, list[str]]:
    names = {PREFIX + name.upper(): name for name in KNOWN}
    given: Given = {}
    notices = []
    for variable, value in environ.items():
        # Kubernetes sets PAGEMILL_PORT=tcp://..., among others, for a Service of that name.
        if not variable.startswith(PREFIX) or value.startswith("tcp://"):
            continue
        if variable in names:
            # An empty variable means "not set", but an empty key must never leave the server open.
            if value or names[variable] == "api_key":
                given[names[variable]] = (value, variable)
        elif variable != PREFIX + "CONFIG" and (
            close := difflib.get_close_matches(variable.removeprefix(PREFIX).lower(), [*KNOWN, "config"], 1, 0.85)
        ):
            notices.append(f"{variable} is not a setting. Did you mean {PREFIX}{close[0].upper()}?")
    return given, notices


def _from_file(path: Path) -> Given:
    try:
        text = decoded(path.read_bytes())
        table = tomllib.loads(re.sub(r"\r\n?", "\n", text))
    except OSError as error:
        raise StartupError(f"The config file {path} cannot be read: {error.strerror}. Check --config.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise StartupError(f"{path} is not UTF-8 (at line {line}). Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        advice = "Replace its no-break spaces." if "\xa0" in text else 'Write lines such as dtype = "float16".'
        raise StartupError(f"{path} is not TOML: {error}. {advice}") from None
    given: Given = {}
    for key, value in table.items():
        name = key.replace("-", "_")
        if name not in KNOWN:
            nested = "Put the settings above any [table]." if isinstance(value, dict) else None
            raise StartupError(f"{key!r} in {path} is not a setting. {_advice(name, KNOWN, nested)}")
        if name in given:
            raise StartupError(f"{name} is set twice in {path}. Remove one.")
        given[name] = (value, f"{key} in {path}")
    return given


def _advice(word: str, known: Iterable[str], otherwise: str | None = None) -> str:
    close = difflib.get_close_matches(word.lower(), list(known), 1, 0.75)
    return f"Did you mean {close[0]}?" if close else otherwise or "See pagemill serve --help."
