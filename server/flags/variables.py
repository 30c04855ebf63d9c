"""Reads settings from environment variables."""

import difflib
import re
from collections.abc import Mapping

from pagemill.server.flags.names import TAKES
from pagemill.server.flags.remarks import Given, Remarks

PREFIX = "PAGEMILL_"
VLLM_VARIABLES = {
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "allow_runtime_lora_updating",
    "VLLM_BATCH_INVARIANT": "deterministic",
    "VLLM_LOGGING_LEVEL": "log_level",
    "VLLM_SERVER_DEV_MODE": "server_dev_mode",
    "VLLM_TORCH_PROFILER_DIR": "profile_dir",
}


def from_variables(environ: Mapping[str, str], remarks: Remarks) -> Given:
    names = {PREFIX + name.upper(): name for name in TAKES}
    given: Given = {}
    for variable, value in _starting_with(PREFIX, environ).items():
        if variable in names:
            # An empty variable means "not set", but an empty API key must never leave the server open.
            if value or names[variable] == "api_key":
                given[names[variable]] = (value, variable)
        elif close := difflib.get_close_matches(variable.removeprefix(PREFIX).lower(), TAKES, 1, 0.85):
            remarks.notices.append(f"{variable} is not a setting. Did you mean {PREFIX}{close[0].upper()}?")
    return given


def from_vllm_variables(environ: Mapping[str, str], remarks: Remarks) -> Given:
    given: Given = {}
    for variable, value in _starting_with("VLLM_", environ).items():
        if not value:
            remarks.ignore(variable, "an empty variable counts as not set")
        elif variable == "VLLM_API_KEY":
            # The whole value is one API key, even if it contains spaces.
            given["api_key"] = ([value], variable)
        elif variable in VLLM_VARIABLES:
            given[VLLM_VARIABLES[variable]] = (value, variable)
        elif variable == "VLLM_USE_MODELSCOPE":
            remarks.ignore(variable, "a model's name is looked up on the Hugging Face hub, or at HF_ENDPOINT")
        else:
            remarks.ignore(variable, "only vLLM reads that")
    return given


def _starting_with(prefix: str, environ: Mapping[str, str]) -> dict[str, str]:
    """Leaves out the variables that Kubernetes sets for a Service of that name, such as PAGEMILL_PORT=tcp://..."""
    return {
        variable: value
        for variable, value in environ.items()
        if variable.startswith(prefix)
        and not value.startswith("tcp://")
        and not re.search(r"_SERVICE_(HOST|PORT)|_PORT_\d", variable)
    }
