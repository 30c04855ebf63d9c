"""One HTML file that holds the plots, the findings and the figures behind them."""

import base64
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

import jinja2
import msgspec

from pagemill.benchmarks.plots import number, render
from pagemill.benchmarks.results import Experiment, Result, write_whole
from pagemill.benchmarks.wall import findings
from pagemill.benchmarks.wall.lab import Pace

QUESTIONS = {
    "load": ("How many requests a second can it take?", findings.load),
    "steps": ("What does a step cost?", findings.steps),
    "long-prompt": ("Does a long prompt stall the other streams?", findings.long_prompt),
    "seats": ("Do more seats help?", findings.seats),
    "pool": ("What happens when the pool is too small?", findings.pool),
    "quantization": ("Do smaller weights help?", findings.quantization),
    "speculation": ("Do drafts help under load?", findings.speculation),
    "prefix": ("What does the prefix cache save in chats?", findings.prefix),
}


@dataclass(frozen=True)
class Section:
    question: str
    sentence: str
    image: str | None  # an SVG in base64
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
    """Keeps its sections, so that writing it after every experiment draws each plot once."""

    def __init__(self, result: Result) -> None:
        self._result = result
        self._sections: dict[str, Section] = {}
        for name in result.experiments.keys() & QUESTIONS:
            self.update(name)

    def update(self, name: str) -> str:
        """Takes in an experiment's result, and returns what it found."""
        (question, find), experiment = QUESTIONS[name], self._result.experiments[name]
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
        pace = msgspec.convert(setup["pace"], Pace)
        alone, flood = (
            point.measures["bytes_moved"] / point.summary.seconds / setup["engine"]["bandwidth"]
            for point in (pace.alone, pace.flood)
        )
        html = template.render(
            result=self._result,
            pace=pace,
            share={"alone": alone, "flood": flood},
            sections={name: self._sections[name] for name in QUESTIONS if name in self._sections},
            missing=[name for name in QUESTIONS if name not in self._sections],
            **{name: setup[name] for name in ("engine", "workloads")},
        )
        write_whole(path, html.encode(errors="replace"))
