"""Settings from their sources: flags win over PAGEMILL_* variables, those over the config file, and that over VLLM_*.

A new flag is a field of `Settings`. If `vllm.py` lists it as one that is not offered, delete it there.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from pagemill.engine.errors import StartupError
from pagemill.server.flags import vllm
from pagemill.server.flags.command_line import from_flags, help_text, refuse_swallowed_model
from pagemill.server.flags.config_file import from_file
from pagemill.server.flags.names import FIELDS, TAKES, flag_of
from pagemill.server.flags.remarks import Given, Remarks
from pagemill.server.flags.variables import from_variables, from_vllm_variables
from pagemill.server.settings import Settings

__all__ = ["flag_of", "help_text", "read_settings", "settings_of"]


def read_settings(argv: list[str], environ: Mapping[str, str]) -> tuple[Settings, list[str]]:
    """Also gives notices for the operator. One StartupError names every mistake."""
    remarks = Remarks()
    flags = from_flags(argv, remarks)
    given = _over_file(_merged(from_variables(environ, remarks), flags), remarks)
    if "model" not in given:
        refuse_swallowed_model(flags, remarks)
    return _settle(_merged(from_vllm_variables(environ, remarks), given), remarks)


def settings_of(options: Mapping[str, Any]) -> tuple[Settings, list[str]]:
    """The same from Python's keyword arguments. The environment is not read."""
    if unknown := options.keys() - TAKES.keys():
        raise TypeError(f"Unexpected keyword argument {', '.join(map(repr, sorted(unknown)))}.")
    remarks = Remarks()
    given = {name: (str(value) if isinstance(value, Path) else value, name) for name, value in options.items()}
    return _settle(_over_file(given, remarks), remarks)


def _over_file(given: Given, remarks: Remarks) -> Given:
    path = given.pop("config", (None, ""))[0]
    return _merged(from_file(Path(path).expanduser(), remarks), given) if path else given


def _merged(weaker: Given, stronger: Given) -> Given:
    """The stronger come last, so that they also win where two names lead to one setting."""
    return {name: entry for name, entry in weaker.items() if name not in stronger} | stronger


def _settle(given: Given, remarks: Remarks) -> tuple[Settings, list[str]]:
    own: Given = {}
    for name, (value, place) in given.items():
        own |= {name: (value, place)} if name in FIELDS else vllm.translate(name, value, place, remarks)
    try:
        settings = Settings(**{name: value for name, (value, _) in own.items()})
    except ValidationError as error:
        for name, message in {str(each["loc"][0]): each["msg"] for each in error.errors()}.items():
            remarks.mistakes.append(f"{own[name][1]} {re.sub(r'^(Value error,|Input|String) ', '', message)}.")
    if mistakes := list(dict.fromkeys(remarks.mistakes)):
        heading = [f"The settings have {len(mistakes)} mistakes:"] if len(mistakes) > 1 else []
        raise StartupError("\n  ".join(heading + mistakes))
    return settings, remarks.all_notices()
