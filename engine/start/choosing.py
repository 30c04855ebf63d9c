"""A kernel or a tile stays until another has measured faster. Winners are kept beside the compiled kernels."""

import hashlib
import math
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import product
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import torch
import triton
from triton.runtime.cache import get_cache_manager

from pagemill.engine.errors import StartupError
from pagemill.engine.models.decoder import Decoder
from pagemill.engine.runner.graphs import capture_on
from pagemill.engine.start.contests import Change, Contest, Workload, measured, rounds_for
from pagemill.engine.start.selftest.compiling import compile_ahead, distinct, recorded
from pagemill.engine.start.selftest.verify import cause, spoilt
from pagemill.engine.transfer import Stopwatch
from pagemill.kernels import interface
from pagemill.kernels.layout import Capacity, Layout
from pagemill.kernels.triton import TritonKernels
from pagemill.kernels.triton.launch import Launch
from pagemill.kernels.triton.tuning import Tuning

START_SECONDS = 4.5  # after which a start begins no further contest; the next start holds those that are left
MARGIN = 0.98  # of the present choice's time that a candidate has to come under
NO_WINNER = "none"


class Records:
    """Short texts in Triton's cache, which hold for one kind of card, one dtype and one version of everything."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        card = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
        self._cache = get_cache_manager(_digest(card, dtype, torch.__version__, triton.__version__, _sources()))

    def get(self, name: str) -> str | None:
        path = self._cache.get_file(_digest(name))
        return path and Path(path).read_text()

    def put(self, name: str, text: str) -> None:
        self._cache.put(text, _digest(name), binary=False)


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


@cache
def _sources() -> str:
    folders = Path(interface.__file__).parent, Path(__file__).parent
    return _digest(*(path.read_bytes() for folder in folders for path in sorted(folder.rglob("*.py"))))


@dataclass(frozen=True)
class Result:
    contest: Contest
    winner: Change | None
    speedup: float  # of the best candidate; 0 if none ran


@dataclass
class Chooser:
    model: Decoder
    layout: Layout
    limits: Capacity
    tuning: Tuning  # takes each winner
    spent: float = 0  # seconds of timing, which leave out compiling
    applied: list[str] = field(default_factory=list)  # the contests whose winners are in `tuning`

    def __post_init__(self) -> None:
        self.device = self.model.head.data.device
        self.records = Records(self.device, self.model.dtype)
        # torch hands out 32 streams in turn, so a new one for each timing would come round to one that has graphs.
        self._stream = torch.cuda.Stream() if self.device.type == "cuda" else None
        self._rounds: list[list[Contest]] = []
        # Deterministic bits rest on one tile for each kernel, and float32 does not run on the tensor cores.
        if not self.tuning.deterministic and self.model.dtype.itemsize == 2:
            self.tuning = measured(self.tuning, self.model)
            self._rounds = rounds_for(self.model, self.layout, self.limits, self.tuning)

    def at_start(self, seconds: float = START_SECONDS) -> Tuning:
        """Takes the winners that are on record, and holds the other contests while time is left."""
        for contests in self._rounds:
            left = [contest for contest in contests if not self.records.get(contest.name) and self.spent < seconds]
            self._compile((contest, contest.candidates[: contest.at_start]) for contest in left)
            for contest in contests:
                if contest in left and self.spent < seconds:
                    self._hold(contest, contest.candidates[: contest.at_start])
                self._apply(contest)
        return self.tuning

    def widely(self) -> Iterator[Result]:
        """Holds every contest again, with all its candidates."""
        for contest in (contest for contests in self._rounds for contest in contests):
            self._compile([(contest, contest.candidates)])
            if result := self._hold(contest, contest.candidates):
                yield result
            self._apply(contest)

    def forget_winners(self) -> None:
        for name in self.applied:
            self.records.put(name, NO_WINNER)

    def _apply(self, contest: Contest) -> None:
        winner = self.records.get(contest.name)
        for change in contest.candidates:
            if repr(change) == winner:
                self.tuning = self.tuning.changed(change)
                self.applied.append(contest.name)

    def _new(self, candidates: list[Change]) -> list[Change]:
        return [change for change in candidates if self.tuning.changed(change) != self.tuning]

    def _kernels(self, change: Change) -> TritonKernels:
        return TritonKernels(self.device, tuning=self.tuning.changed(change))

    def _compile(self, entries: Iterable[tuple[Contest, list[Change]]]) -> None:
        launches: list[Launch] = []
        for contest, candidates in entries if self.device.type == "cuda" else ():
            if contest.in_graph and (changes := self._new(candidates)):  # recording would really call cuDNN
                with suppress(Exception):  # the timing will meet it again
                    for workload, change in product(contest.workloads(), [{}, *changes]):
                        launches = distinct(launches + recorded(partial(workload, self._kernels(change))))
        compile_ahead(launches, self.tuning.capability)

    def _hold(self, contest: Contest, candidates: list[Change]) -> Result | None:
        if not (changes := self._new(candidates)):
            return None
        self.records.put(contest.name, NO_WINNER)  # this stands if a candidate ends the process, or hangs
        began = time.perf_counter()
        try:
            seconds = partial(self._seconds, contest, contest.workloads())
            present, times = seconds({}), [seconds(change) for change in changes]
            if min(times) < MARGIN * present:  # the first timing may have found the card's clocks low
                present = min(present, seconds({}))
        except torch.OutOfMemoryError:
            self.records.put(contest.name, "")  # a later start may have room
            return Result(contest, None, 0)
        winner = changes[times.index(min(times))] if min(times) < MARGIN * present < math.inf else None
        self.records.put(contest.name, repr(winner) if winner else NO_WINNER)
        self.spent += time.perf_counter() - began
        return Result(contest, winner, present / min(times) if min(times) < math.inf else 0)

    def _seconds(self, contest: Contest, workloads: list[Workload], change: Change) -> float:
        """The geometric mean over the workloads. Infinite if the kernel does not run on this card."""
        kernels = self._kernels(change)
        try:
            return geometric_mean([self.time(partial(workload, kernels), contest.in_graph) for workload in workloads])
        except torch.OutOfMemoryError:
            raise
        except Exception as failure:  # Triton's compiler, its launcher, cuDNN and the driver each have their own
            if spoilt(self.device):
                raise StartupError(
                    f"The GPU faulted while {change or 'a kernel'} was timed ({cause(failure)}). "
                    "Start again, which leaves it out, and please report this."
                ) from None
            return math.inf

    def time(self, work: Callable[[], Any], in_graph: bool) -> float:
        """The least of a few runs. All are queued before any is waited for: an idle GPU would time the launch too."""
        began = time.perf_counter()
        work()  # builds each kernel's launcher, or cuDNN's plan
        self.spent -= time.perf_counter() - began
        run = capture_on(self.device, self._stream)(work) if in_graph else work
        stopwatches = []
        for _ in range(5 if self.device.type == "cuda" else 1):
            stopwatches.append(Stopwatch(self.device))
            run()
            stopwatches[-1].stop()
        return min(stopwatch.wait() for stopwatch in stopwatches)
