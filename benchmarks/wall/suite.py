"""Runs the experiments in order, and saves the results and the report after each."""

import os
import platform
import re
import time
from contextlib import closing
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import msgspec
import psutil
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from pagemill.benchmarks import results
from pagemill.benchmarks.errors import BenchError
from pagemill.benchmarks.results import Experiment, Result
from pagemill.benchmarks.wall import experiments
from pagemill.benchmarks.wall.lab import Lab, Pace
from pagemill.benchmarks.wall.report import Report
from pagemill.benchmarks.wall.settings import Table, read_workloads

EXPERIMENTS = {
    "load": experiments.load,
    "steps": experiments.steps,
    "long-prompt": experiments.long_prompt,
    "seats": experiments.seats,
    "pool": experiments.pool,
    "quantization": experiments.quantization,
    "speculation": experiments.speculation,
    "prefix": experiments.prefix,
}


@dataclass(frozen=True)
class Wall:
    """Fields are named as the flags are."""

    model: str
    out: Path
    quick: bool
    only: list[str] | None  # these run again even if they had finished
    workloads: Path | None
    serve_flags: list[str]


def run_wall(wall: Wall, console: Console) -> Result:
    if any(flag.replace("_", "-").startswith("--api-key") for flag in wall.serve_flags):
        raise BenchError("The experiments' servers listen on loopback and take no --api-key.")
    workloads = read_workloads(wall.quick, wall.workloads)
    result = _resume(wall, workloads)
    finished = {name for name, experiment in result.experiments.items() if not experiment.error}
    names = [name for name in EXPERIMENTS if (name in wall.only if wall.only else name not in finished)]
    if kept := [name for name in result.experiments if name not in names]:
        console.print(f"Keeping from an earlier run: {', '.join(kept)}")
    results.save(result, wall.out / "results.json")  # a folder that cannot be written fails now
    report = Report(result)
    columns = (BarColumn(20), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False))
    with Progress(*columns, console=console, transient=True, refresh_per_second=1) as bar:
        task = bar.add_task("", total=len(names))

        def say(text: str) -> None:
            bar.update(task, description=text)
            if not console.is_terminal:
                console.print(f"  {text}", style="dim")

        with closing(Lab(wall.model, wall.serve_flags, workloads, say)) as lab:
            if "pace" not in result.setup:
                console.print("Finding this machine's pace", style="bold")
                result.setup |= {"pace": msgspec.to_builtins(lab.find_pace()), "engine": lab.info}
            lab.scale_to(msgspec.convert(result.setup["pace"], Pace))
            for index, name in enumerate(names, 1):
                console.print(f"{index}/{len(names)} {name}", style="bold")
                began = time.monotonic()
                result.experiments[name] = _run(name, lab)
                results.save(result, wall.out / "results.json")
                console.print(f"{report.update(name)} ({time.monotonic() - began:.0f} s)")
                report.write(wall.out / "report.html")
                bar.advance(task)
    report.write(wall.out / "report.html")
    console.print(f"Wrote {wall.out / 'report.html'} and {wall.out / 'results.json'}")
    return result


def _run(name: str, lab: Lab) -> Experiment:
    """An experiment that fails keeps its points and its reason, and the others go on."""
    workload, points = lab.workloads[name], []
    try:
        for point in EXPERIMENTS[name](lab, workload):
            points.append(point)
            if point.summary.failed == point.summary.requests:
                raise BenchError(f"Every request failed: {next(iter(point.summary.errors))}")
        if not points:
            raise BenchError("None of its sizes fits this server.")
    except BenchError as error:
        lab.close()
        return Experiment(workload, points, str(error))
    return Experiment(workload, points)


def _resume(wall: Wall, workloads: dict[str, Table]) -> Result:
    memory = round(psutil.virtual_memory().total / 2**30)
    setup = {
        "pagemill": _version(),
        "host": f"{_processor()}, {os.cpu_count()} logical cores, {memory} GiB",
        "serve_flags": wall.serve_flags,
        "quick": wall.quick,
        "workloads": workloads,
    }
    if (wall.out / "results.json").exists():
        earlier = results.load(wall.out)
        differing = [name for name in setup if earlier.setup.get(name) != setup[name]]
        differing += ["model"] * (earlier.model != wall.model)
        if not differing:
            return earlier
        if earlier.experiments:
            raise BenchError(f"{wall.out} holds a run that differs in: {', '.join(differing)}. Choose another --out.")
    return Result(results.VERSION, " ".join(["pagemill", wall.model, *wall.serve_flags]), wall.model, setup=setup)


def _processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.+)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return named[1] if named else f"{platform.system()} {platform.machine()}"


def _version() -> str:
    try:
        return version("pagemill")
    except PackageNotFoundError:
        return "not installed"
