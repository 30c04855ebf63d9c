"""Reads the experiments' workloads: the packaged defaults, overridden by the --quick values and the user's file."""

import tomllib
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any

import msgspec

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
            _override(workloads, layer)
        if workloads["request"]["output_tokens"] < 2:
            raise ValueError("request.output_tokens should be at least 2, so that TPOT can be measured.")
    except (OSError, ValueError) as error:
        raise BenchError(f"{path}: {getattr(error, 'strerror', None) or error}") from error
    return workloads


def _override(base: Table, layer: Any, within: str = "") -> None:
    if not isinstance(layer, dict):
        raise ValueError(f"{within.rstrip('.') or 'quick'} should be a table.")
    for name, value in layer.items():
        if name not in base:
            raise ValueError(f"{within}{name} is not a setting. There are: {', '.join(base)}.")
        if isinstance(base[name], dict):
            _override(base[name], value, f"{name}.")
            continue
        try:
            msgspec.convert(value, _type_of(base[name], may_be_zero=name.endswith("_ms")))
        except msgspec.ValidationError as error:
            raise ValueError(f"{within}{name} should be like {str(base[name])[:60]}. {error}.") from error
        base[name] = sorted(set(value)) if isinstance(value, list) and not isinstance(value[0], str) else value


def _type_of(shipped: Any, may_be_zero: bool) -> Any:
    if isinstance(shipped, list):
        return Annotated[list[_type_of(shipped[0], may_be_zero)], msgspec.Meta(min_length=1)]  # type: ignore[misc]
    bounds = msgspec.Meta(ge=0, le=1_000_000) if may_be_zero else msgspec.Meta(gt=0, le=1_000_000)
    return str if isinstance(shipped, str) else Annotated[type(shipped), bounds]
