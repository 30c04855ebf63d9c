"""Builds `Settings` from flags, PAGEMILL_* variables, the config file and VLLM_* variables, in that precedence.

To add a flag, add a field to `Settings`. If `vllm.py` lists the flag as ignored or refused, delete it there.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from pagemill.engine.errors import StartupError
from pagemill.server.flags import vllm
from pagemill.server.flags.command_line import from_flags, refuse_swallowed_model
from pagemill.server.flags.config_file import from_file
from pagemill.server.flags.names import FIELDS, TAKES, flag_of
from pagemill.server.flags.remarks import Given, Remarks
from pagemill.server.flags.variables import from_variables, from_vllm_variables
from pagemill.server.settings import Settings

__all__ = ["flag_of", "read_settings", "settings_of"]


def read_settings(argv: list[str], environ: Mapping[str, str]) -> tuple[Settings, list[str]]:
    """Returns the settings and notices for the operator, or raises one StartupError that lists every mistake."""
    remarks = Remarks()
    flags = from_flags(argv, remarks)
    given = _over_file(_merged(from_variables(environ, remarks), flags), remarks)
    if "model" not in given:
        refuse_swallowed_model(flags, remarks)
    return _validate(_merged(from_vllm_variables(environ, remarks), given), remarks)


def settings_of(options: Mapping[str, Any]) -> tuple[Settings, list[str]]:
    """Builds the settings from Python keyword arguments. Environment variables are not read."""
    if unknown := options.keys() - TAKES.keys():
        raise TypeError(f"Unexpected keyword argument {', '.join(map(repr, sorted(unknown)))}.")
    remarks = Remarks()
    given = {name: (str(value) if isinstance(value, Path) else value, name) for name, value in options.items()}
    return _validate(_over_file(given, remarks), remarks)


def _over_file(given: Given, remarks: Remarks) -> Given:
    path = given.pop("config", (None, ""))[0]
    return _merged(from_file(Path(path).expanduser(), remarks), given) if path else given


def _merged(weaker: Given, stronger: Given) -> Given:
    """Puts the entries of `stronger` last, so that they also win where two names translate to one setting."""
    return {name: entry for name, entry in weaker.items() if name not in stronger} | stronger


def _validate(given: Given, remarks: Remarks) -> tuple[Settings, list[str]]:
    own: Given = {}
    for name, (value, place) in given.items():
        if name in FIELDS:
            own[name] = (value, place)
        else:
            own |= vllm.translate(name, value, place, remarks)
    try:
        settings = Settings(**{name: value for name, (value, _) in own.items()})
    except ValidationError as error:
        for name, message in {str(each["loc"][0]): each["msg"] for each in error.errors()}.items():
            remarks.mistakes.append(f"{own[name][1]} {re.sub(r'^(Value error,|Input|String) ', '', message)}.")
    if mistakes := list(dict.fromkeys(remarks.mistakes)):
        heading = [f"The settings have {len(mistakes)} mistakes:"] if len(mistakes) > 1 else []
        raise StartupError("\n  ".join(heading + mistakes))
    _notice_other_dtypes(settings, own, remarks)
    return settings, remarks.all_notices()


def _notice_other_dtypes(settings: Settings, given: Given, remarks: Remarks) -> None:
    """vLLM takes any 16-bit type for KV and for the state. Here some of those stand for another type."""
    kv, state = (str(given.get(name, ("", ""))[0]).lower() for name in ("kv_cache_dtype", "mamba_ssm_cache_dtype"))
    if kv in ("bfloat16", "float16") and kv != settings.dtype.replace("auto", "bfloat16"):
        remarks.ignore(given["kv_cache_dtype"][1], "keys and values are kept in the type of --dtype, or in fp8")
    if state == "bfloat16":
        remarks.notices.append(
            "DeltaNet's state is kept in float16, which has the size of bfloat16 and more precision."
        )
