"""Replaces a kernel or tile when a candidate measures faster. Winners are cached beside the compiled kernels."""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from statistics import geometric_mean
from typing import Any

import torch
from triton.compiler.errors import CompilationError
from triton.runtime.errors import OutOfResources

from pagemill.engine.model import Model
from pagemill.engine.runner.graphs import capture_briefly
from pagemill.engine.transfer import Stopwatch
from pagemill.engine.tuning.cache import TuningCache
from pagemill.engine.tuning.candidates import Change, TuningCase, Workload, described, measured, rounds_for
from pagemill.engine.tuning.selftest.compiling import compile_ahead, distinct, recorded_under_watch
from pagemill.engine.tuning.watchdog import cause, raise_if_sticky, watched
from pagemill.kernels.layout import Capacity, Layout
from pagemill.kernels.triton import TritonKernels
from pagemill.kernels.triton.launch import Launch
from pagemill.kernels.triton.long_context import Unsupported
from pagemill.kernels.triton.tuning import Tuning, cuda_driver_version

# After this many seconds of timing, the remaining cases are left until the next startup.
START_SECONDS = 4.5
# A candidate wins if it takes less than this share of the current kernel's time.
MARGIN = 0.98
NO_WINNER = "none"


@dataclass
class Result:
    case: TuningCase
    winner: Change | None = None
    # This is the best candidate's speedup, or 0 if none ran.
    speedup: float = 0
    failures: list[str] = field(default_factory=list)
    final: bool = True  # False if something failed that may work at the next start. Such a result is not cached.


class Autotuner:
    def __init__(self, model: Model, layout: Layout, limits: Capacity, tuning: Tuning) -> None:
        self.device = model.device
        self.cache = TuningCache(self.device, model.dtype)
        self.tuning = tuning
        self.log: list[str] = []
        # This many seconds were spent on timing, not counting compilation.
        self._spent = 0.0
        formats = sorted({matrix.kind for matrix in model.matrices})
        self._driver = cuda_driver_version(self.device)
        # This entry of the cache is written if a choice that is in use, rather than a candidate, crashes or hangs.
        self.crash_entry = f"crash of {model.config}, {formats}, driver {self._driver}"
        self._rounds: list[list[TuningCase]] = []
        # Nothing is tuned in deterministic mode, which fixes every tile, or in float32, which has no tensor cores.
        if not tuning.deterministic and model.dtype.itemsize == 2:
            self.tuning = measured(tuning, model)
            self._rounds = rounds_for(model, layout, limits, self.tuning)

    def at_start(self, seconds: float = START_SECONDS) -> Tuning:
        """Takes the cached winners, and times the other cases while time is left."""
        for cases in self._rounds:
            left = [case for case in cases if not self.cache.get(case.name) and self._spent < seconds]
            self._compile((case, case.candidates[: case.at_start]) for case in left)
            for case in cases:
                if case in left and self._spent < seconds:
                    self._tune(case, case.candidates[: case.at_start])
                else:
                    self._take_cached_winner(case)
        return self.tuning

    def widely(self) -> Iterator[Result]:
        """Times every case again, with all its candidates."""
        for cases in self._rounds:
            for case in cases:
                self._compile([(case, case.candidates)])
                if result := self._tune(case, case.candidates):
                    yield result

    def _take_cached_winner(self, case: TuningCase) -> None:
        winner = self.cache.get(case.name)
        for change in case.candidates:
            if repr(change) == winner:
                self.tuning = self.tuning.changed(change)
                self.log.append(f"{case.title}: {described(change)} won at an earlier start")

    def _crash_entry_of(self, change: Change) -> str:
        """Returns the name of a candidate's crash record.

        It covers all shapes, and all values of a threshold, or each of them would crash one more startup.
        """
        if not change:
            return self.crash_entry
        if all(isinstance(value, int) for value in change.values()):
            return f"{self.crash_entry}, in {', '.join(change)}"
        return f"{self.crash_entry}, in {described(change)}"

    def _new(self, candidates: list[Change]) -> list[Change]:
        return [change for change in candidates if self.tuning.changed(change) != self.tuning]

    def _kernels(self, change: Change) -> TritonKernels:
        return TritonKernels(self.device, tuning=self.tuning.changed(change))

    def _compile(self, entries: Iterable[tuple[TuningCase, list[Change]]]) -> None:
        if self.device.type != "cuda":
            return
        launches: list[Launch] = []
        for case, candidates in entries:
            changes = self._new(candidates)
            # The long-context case, which is not in a graph, is skipped, because recording its launches would really
            # call cuDNN.
            if not changes or not case.in_graph:
                continue
            with suppress(torch.OutOfMemoryError):  # The timing will meet the same error, and report it.
                for workload, change in product(case.workloads(), [{}, *changes]):
                    work, entry = partial(workload, self._kernels(change)), self._crash_entry_of(change)
                    if not self.cache.get(entry):
                        found = recorded_under_watch(work, self.device, _subject(case, change), self.cache.path(entry))
                        launches = distinct(launches + found)
        compile_ahead(launches, self.tuning.capability)

    def _tune(self, case: TuningCase, candidates: list[Change]) -> Result | None:
        changes = self._new(candidates)
        if not changes:
            return None
        began, result = time.perf_counter(), Result(case)
        try:
            seconds = partial(self._seconds, result, case.workloads())
            present = seconds({})
            times = [seconds(change) for change in changes]
            best = min(times)
            # The current kernel is timed again, since the card's clocks may have been low the first time.
            if best < MARGIN * present:
                present = min(present, seconds({}))
            if max(best, present) < math.inf:
                result.speedup = present / best
                if best < MARGIN * present:
                    result.winner = changes[times.index(best)]
        except torch.OutOfMemoryError:
            result.final = False
            result.failures.append("the GPU had too little memory to time it")
        self._spent += time.perf_counter() - began

        if result.final:
            self.cache.put(case.name, repr(result.winner) if result.winner else NO_WINNER)
        self.log += [f"{case.title}: {failure}" for failure in result.failures]
        if result.winner:
            self.tuning = self.tuning.changed(result.winner)
            self.log.append(f"{case.title}: {described(result.winner)} won, {result.speedup:.2f} times as fast")
        return result

    def _seconds(self, result: Result, workloads: list[Workload], change: Change) -> float:
        """Returns the geometric mean over the workloads. If the kernel does not run, adds the reason to `result`."""
        case, kernels, name = result.case, self._kernels(change), described(change) or "the present choice"
        entry, subject = self._crash_entry_of(change), _subject(case, change)
        if self.cache.get(entry):
            result.failures.append(f"{name} is left out, since it crashed or hung at an earlier start")
            if not change:
                result.final = False
            return math.inf
        with watched(subject, self.cache.path(entry)):
            try:
                return geometric_mean([self.time(partial(work, kernels), case.in_graph) for work in workloads])
            except torch.OutOfMemoryError:
                raise
            # Triton's compiler, its launcher, cuDNN and the driver raise different types of exception.
            except Exception as failure:
                raise_if_sticky(self.device, subject, failure)
                result.failures.append(f"{name} could not run ({cause(failure)})")
                if not isinstance(failure, OutOfResources | CompilationError | Unsupported):
                    result.final = False
                return math.inf

    def time(self, work: Callable[[], Any], in_graph: bool) -> float:
        """Returns the fastest of a few runs. All are queued before the first wait, to leave out launch overhead."""
        began = time.perf_counter()
        try:
            work()  # This builds each kernel's launcher, or cuDNN's plan.
        finally:
            self._spent -= time.perf_counter() - began
        run = capture_briefly(self.device, work) if in_graph else work
        stopwatches = []
        for _ in range(5 if self.device.type == "cuda" else 1):
            stopwatches.append(Stopwatch(self.device))
            run()
            stopwatches[-1].stop()
        return min(stopwatch.wait() for stopwatch in stopwatches)


def _subject(case: TuningCase, change: Change) -> str:
    return f"the timing of {described(change) or 'the present choice'} for {case.title}"
