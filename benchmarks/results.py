"""The JSON that `pagemill bench` and `pagemill bench wall` write."""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import msgspec

from pagemill.benchmarks.errors import BenchError
from pagemill.benchmarks.summary import Summary
from pagemill.engine.checkpoint.encoding import decoded

VERSION = 1


@dataclass(frozen=True)
class Point:
    """One run. With neither `rate` nor `concurrency`, its requests were due at once."""

    summary: Summary
    rate: float | None = None
    concurrency: int | None = None
    variant: str = ""  # which of an experiment's settings it ran under
    measures: dict[str, float] = field(default_factory=dict)  # what the experiment measured besides

    @property
    def load(self) -> str:
        if self.rate:
            return f"{self.rate:.3g}/s"
        return f"{self.concurrency} at a time" if self.concurrency else "all at once"


@dataclass(frozen=True)
class Experiment:
    workload: dict[str, Any]
    points: list[Point]
    error: str | None = None  # why it could not be finished


@dataclass
class Result:
    version: int
    label: str
    model: str
    created: str = field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="seconds"))
    setup: dict[str, Any] = field(default_factory=dict)
    experiments: dict[str, Experiment] = field(default_factory=dict)  # a load test is the experiment "load"


def save(result: Result, path: Path) -> None:
    write_whole(path, msgspec.json.format(msgspec.json.encode(result)) + b"\n")


def write_whole(path: Path, data: bytes) -> None:
    """An interrupt leaves the old file or the new one."""
    try:
        if path.exists() and not path.is_file():  # such as /dev/stdout, which must not be replaced
            path.write_bytes(data)
            return
        path = path.resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f".{path.name}.partial")
        partial.write_bytes(data)
        partial.replace(path)
    except OSError as error:
        raise BenchError(f"Cannot write {path}: {error.strerror}") from error


def load(path: Path) -> Result:
    """A result file, or the folder that `wall` wrote."""
    path = path / "results.json" if path.is_dir() else path
    try:
        raw = msgspec.json.decode(decoded(path.read_bytes()), type=dict)
        if raw.get("version", VERSION) != VERSION:
            raise BenchError(f"{path} has version {raw['version']!r}, and this pagemill reads version {VERSION}.")
        return msgspec.convert(raw, Result)
    except OSError as error:
        raise BenchError(f"Cannot read {path}: {error.strerror}") from error
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise BenchError(f"{path} is not a result of `pagemill bench`: {error}") from error
