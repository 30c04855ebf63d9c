"""The experiments' workloads: the file that ships, then its quick values, then the user's."""

import tomllib
from importlib.resources import files
from pathlib import Path
from typing import Any

from pagemill.benchmarks.errors import BenchError
from pagemill.engine.checkpoint.encoding import decoded

Table = dict[str, Any]


def read_workloads(quick: bool, path: Path | None) -> dict[str, Table]:
    workloads = tomllib.loads(files(__package__).joinpath("workloads.toml").read_text("utf-8"))
    shorter = workloads.pop("quick")
    layers = [shorter] if quick else []
    try:
        if path:
            own = tomllib.loads(decoded(path.read_bytes()))
            own_quick = own.pop("quick", {})
            layers += [own, own_quick] if quick else [own]
        for layer in layers:
            _lay_over(workloads, layer)
        if workloads["request"]["output_tokens"] < 2:
            raise ValueError("request.output_tokens should be at least 2, so that there is a gap to measure.")
    except (OSError, ValueError) as error:
        raise BenchError(f"{path}: {getattr(error, 'strerror', None) or error}") from error
    return workloads


def _lay_over(base: Table, layer: Any, within: str = "") -> None:
    if not isinstance(layer, dict):
        raise ValueError(f"{within.rstrip('.') or 'quick'} should be a table.")
    for name, value in layer.items():
        if name not in base:
            raise ValueError(f"{within}{name} is not a setting. There are: {', '.join(base)}.")
        if isinstance(base[name], dict):
            _lay_over(base[name], value, f"{name}.")
        elif _fits(value, base[name], zero=name.endswith("_ms")):
            base[name] = sorted(set(value)) if isinstance(value, list) and not isinstance(value[0], str) else value
        else:
            raise ValueError(f"{within}{name} should be like {str(base[name])[:60]}, with numbers above 0.")


def _fits(value: Any, model: Any, zero: bool) -> bool:
    if isinstance(model, list):
        return isinstance(value, list) and bool(value) and all(_fits(each, model[0], zero) for each in value)
    if isinstance(model, str):
        return isinstance(value, str)
    return type(value) in (int, type(model)) and (0 < value <= 1_000_000 or (zero and value == 0))
