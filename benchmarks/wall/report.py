"""The list of experiments, and the self-contained HTML report of their plots, findings and figures."""

import base64
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

import jinja2
import msgspec

from pagemill.benchmarks.plots import render
from pagemill.benchmarks.results import Experiment, Point, Result, write_atomic
from pagemill.benchmarks.units import number
from pagemill.benchmarks.wall import experiments, findings
from pagemill.benchmarks.wall.lab import Baseline, Lab
from pagemill.benchmarks.wall.settings import Table


class Definition(NamedTuple):
    run: Callable[[Lab, Table], Iterator[Point]]
    find: Callable[[list[Point], Table], findings.Finding]
    question: str


# The experiments run in this order. Each key is also a name for --only, a table of the workloads and a result's key.
EXPERIMENTS = {
    "load": Definition(experiments.load, findings.load, "What request rate can it sustain?"),
    "steps": Definition(experiments.steps, findings.steps, "What does a step cost?"),
    "long-prompt": Definition(experiments.long_prompt, findings.long_prompt, "Does a long prompt stall other streams?"),
    "seats": Definition(experiments.slots, findings.slots, "Do more slots help?"),
    "pool": Definition(experiments.pool, findings.pool, "What happens when the pool is too small?"),
    "quantization": Definition(experiments.quantization, findings.quantization, "Do smaller weights help?"),
    "speculation": Definition(experiments.speculation, findings.speculation, "Does speculation help under load?"),
    "prefix": Definition(experiments.prefix, findings.prefix, "What does the prefix cache save in chats?"),
}


@dataclass(frozen=True)
class Section:
    question: str
    sentence: str
    # The plot is an SVG in base64.
    image: str | None
    experiment: Experiment

    @property
    def notes(self) -> list[str]:
        notes = []
        for point in self.experiment.points:
            run = f"{point.variant} {point.load}".strip()
            notes += [f"{run}: {count} failed: {error}" for error, count in point.summary.errors.items()]
            notes += [f"{run}: {warning}" for warning in point.summary.warnings]
        return notes


class Report:
    """Caches its sections, so that rewriting the report after every experiment draws each plot only once."""

    def __init__(self, result: Result) -> None:
        self._result = result
        self._sections: dict[str, Section] = {}
        for name in result.experiments.keys() & EXPERIMENTS:
            self.update(name)

    def update(self, name: str) -> str:
        """Adds an experiment's section, and returns its finding as text."""
        _, find, question = EXPERIMENTS[name]
        experiment = self._result.experiments[name]
        if experiment.error:
            section = Section(question, f"Not finished. {experiment.error}", None, experiment)
        else:
            finding = find(experiment.points, self._result.setup)
            image = base64.b64encode(render(finding.figure, "svg")).decode()
            section = Section(question, finding.sentence, image, experiment)
        self._sections[name] = section
        return "\n".join([section.sentence, *section.notes])

    def write(self, path: Path) -> None:
        environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
        environment.filters |= {"number": number, "ms": lambda seconds: number(seconds * 1000)}
        template = environment.from_string(files(__package__).joinpath("report.html").read_text("utf-8"))
        setup = self._result.setup
        baseline = msgspec.convert(setup["pace"], Baseline)
        alone, offline = (
            point.measures["bytes_moved"] / point.summary.seconds / setup["engine"]["bandwidth"]
            for point in (baseline.alone, baseline.offline)
        )
        html = template.render(
            result=self._result,
            baseline=baseline,
            share={"alone": alone, "offline": offline},
            sections={name: self._sections[name] for name in EXPERIMENTS if name in self._sections},
            missing=[name for name in EXPERIMENTS if name not in self._sections],
            **{name: setup[name] for name in ("engine", "workloads")},
        )
        write_atomic(path, html.encode(errors="replace"))
