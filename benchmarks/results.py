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
    """One run of an experiment. With neither `rate` nor `concurrency`, all its requests were sent at once."""

    summary: Summary
    rate: float | None = None
    concurrency: int | None = None
    # This names the experiment's setting that the run used.
    variant: str = ""
    # These are the experiment's own measurements, in addition to the summary.
    measures: dict[str, float] = field(default_factory=dict)

    @property
    def load(self) -> str:
        if self.rate:
            return f"{self.rate:.3g}/s"
        return f"{self.concurrency} at a time" if self.concurrency else "all at once"


@dataclass(frozen=True)
class Experiment:
    workload: dict[str, Any]
    points: list[Point]
    # This is set if the experiment could not be finished.
    error: str | None = None


@dataclass
class Result:
    version: int
    label: str
    model: str
    created: str = field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="seconds"))
    setup: dict[str, Any] = field(default_factory=dict)
    # A plain load test is stored as the experiment "load".
    experiments: dict[str, Experiment] = field(default_factory=dict)


def save(result: Result, path: Path) -> None:
    write_atomic(path, msgspec.json.format(msgspec.json.encode(result)) + b"\n")


def write_atomic(path: Path, data: bytes) -> None:
    """Writes atomically, so an interrupt leaves either the old file or the new one."""
    try:
        # A special file such as /dev/stdout must not be replaced.
        if path.exists() and not path.is_file():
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
    """Reads a result file, or the one in a folder that `pagemill bench wall` wrote."""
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
