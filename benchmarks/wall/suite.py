"""Runs the experiments in order, and saves the results and the report after each."""

import os
import platform
import re
import time
from argparse import Namespace
from contextlib import closing
from importlib.metadata import version
from pathlib import Path

import msgspec
import psutil
from rich.console import Console

from pagemill.benchmarks import results
from pagemill.benchmarks.errors import BenchError
from pagemill.benchmarks.results import Experiment, Result
from pagemill.benchmarks.wall.lab import Baseline, Lab
from pagemill.benchmarks.wall.report import EXPERIMENTS, Report
from pagemill.benchmarks.wall.settings import Table, read_workloads


def run_wall(flags: Namespace, console: Console) -> Result:
    if any(flag.replace("_", "-").startswith("--api-key") for flag in flags.serve_flags):
        raise BenchError("The experiments' servers listen on loopback and take no --api-key.")
    workloads = read_workloads(flags.quick, flags.workloads)
    result = _resume(flags, workloads)
    finished = {name for name, experiment in result.experiments.items() if not experiment.error}
    wanted = flags.only or EXPERIMENTS.keys() - finished
    names = [name for name in EXPERIMENTS if name in wanted]
    if kept := [name for name in result.experiments if name not in names]:
        console.print(f"Keeping from an earlier run: {', '.join(kept)}")
    # Saving now makes an unwritable folder fail before the experiments run.
    results.save(result, flags.out / "results.json")
    report = Report(result)
    lab = Lab(flags.model, flags.serve_flags, workloads, lambda text: console.print(f"  {text}", style="dim"))
    with closing(lab):
        if "pace" not in result.setup:
            console.print("Measuring this machine's baseline", style="bold")
            result.setup |= {"pace": msgspec.to_builtins(lab.measure_baseline()), "engine": lab.info}
        lab.scale_to(msgspec.convert(result.setup["pace"], Baseline))
        for index, name in enumerate(names, 1):
            console.print(f"{index}/{len(names)} {name}", style="bold")
            began = time.monotonic()
            result.experiments[name] = _run(name, lab)
            results.save(result, flags.out / "results.json")
            console.print(f"{report.update(name)} ({time.monotonic() - began:.0f} s)")
            report.write(flags.out / "report.html")
    report.write(flags.out / "report.html")
    console.print(f"Wrote {flags.out / 'report.html'} and {flags.out / 'results.json'}")
    return result


def _run(name: str, lab: Lab) -> Experiment:
    """Runs one experiment. A failure is recorded with the points so far, so that the other experiments still run."""
    workload, points = lab.workloads[name], []
    try:
        for point in EXPERIMENTS[name].run(lab, workload):
            points.append(point)
            if point.summary.failed == point.summary.requests:
                raise BenchError(f"Every request failed: {next(iter(point.summary.errors))}")
        if not points:
            raise BenchError("None of its sizes fits this server.")
    except BenchError as error:
        lab.close()
        return Experiment(workload, points, str(error))
    return Experiment(workload, points)


def _resume(flags: Namespace, workloads: dict[str, Table]) -> Result:
    memory = round(psutil.virtual_memory().total / 2**30)
    setup = {
        "pagemill": version("pagemill"),
        "host": f"{_processor()}, {os.cpu_count()} logical cores, {memory} GiB",
        "serve_flags": flags.serve_flags,
        "quick": flags.quick,
        "workloads": workloads,
    }
    if (flags.out / "results.json").exists():
        earlier = results.load(flags.out)
        differing = [name for name in setup if earlier.setup.get(name) != setup[name]]
        if earlier.model != flags.model:
            differing.append("model")
        if not differing:
            return earlier
        if earlier.experiments:
            raise BenchError(f"{flags.out} holds a run that differs in: {', '.join(differing)}. Choose another --out.")
    return Result(results.VERSION, " ".join(["pagemill", flags.model, *flags.serve_flags]), flags.model, setup=setup)


def _processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.+)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return named[1] if named else f"{platform.system()} {platform.machine()}"
