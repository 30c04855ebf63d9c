"""The loop: plan a step, launch it, and meanwhile commit the one before."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import cast

import numpy as np

from pagemill.engine import sizing, startup, warmup
from pagemill.engine.arrivals import Arrivals
from pagemill.engine.job import Job, job_of
from pagemill.engine.messages import EngineInfo, EngineStats, Output, Request
from pagemill.engine.options import EngineOptions
from pagemill.engine.profiler import Profiler
from pagemill.engine.runner import Launched, Runner
from pagemill.engine.sampler import Samples
from pagemill.scheduler.plan import Plan
from pagemill.scheduler.scheduler import Scheduler
from pagemill.scheduler.sequence import Sequence

BAD_LOGITS = "The model's logits were not finite numbers. If the server runs in float16, try bfloat16."
IDLE_SECONDS = 0.005


class Engine:
    """Not thread-safe. `started` is a runner that the caller has made, in place of the one that `options` describes."""

    def __init__(self, options: EngineOptions, started: tuple[Runner, EngineInfo] | None = None) -> None:
        self.runner, self.info = started or startup.start(options)
        self.scheduler = Scheduler(self.runner.limits)
        self.overlaps = self.runner.device.type != "cpu"  # a CPU has done a step by the time that it is launched
        self._arrivals = Arrivals(options.folder, self.info)
        self._jobs: dict[int, Job] = {}
        self._in_flight: tuple[Launched, Samples] | None = None
        self._outputs: list[Output] = []
        self._stats = EngineStats()
        self._state_bytes, self._token_bytes = sizing.sequence_bytes(self.runner.pool.layout)
        self._profiler = Profiler()
        for plan, seconds in warmup.timed_plans(self.runner):
            self.scheduler.cost.observe(plan, seconds)

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.busy or self._in_flight or self._arrivals)

    def add(self, request: Request) -> None:
        """A request that cannot be served ends with an error from a later `step`."""
        self._jobs.update((job.id, job) for job in self._arrivals.add(request))

    def abort(self, ids: Iterable[int]) -> None:
        """No output follows for these sequences. Ones that have ended are passed over."""
        for id in ids:
            if job := self._jobs.pop(id, None):
                if job.queued:
                    self.scheduler.abort(job)
                job.finish = "abort"

    def step(self) -> list[Output]:
        self._admit()
        plan = self.scheduler.plan()
        launched = self.runner.forward(plan) if plan else None
        self._commit()  # the step before: the device has this one to go on with, and masks need its tokens
        if launched:
            self._in_flight = launched, self.runner.sample(launched, self._masks(plan))
            if not self.overlaps:
                self._commit()
        outputs, self._outputs = self._outputs, []
        return outputs

    def stats(self) -> EngineStats:
        self.scheduler.report(self._stats)
        return replace(self._stats)

    def start_profile(self) -> None:
        self._profiler.start()

    def stop_profile(self, folder: str | Path) -> Path:
        return self._profiler.stop(folder)

    def _admit(self) -> None:
        if not self._arrivals:
            return
        if not self.scheduler.busy and not self._in_flight:
            self._arrivals.wait(IDLE_SECONDS)
        ready, refused = self._arrivals.take()
        for jobs in ready:
            for job in jobs:
                job.queued = True
            self.scheduler.add(cast(list[Sequence], jobs))
        for output in refused:
            self._emit(output)

    def _masks(self, plan: Plan) -> dict[Job, np.ndarray]:
        masks = {}
        for row in plan.generation + plan.prompts:
            job = job_of(row)
            if job.guide and row.samples and not job.finish:
                try:
                    if (mask := job.guide.mask()) is not None:
                        masks[job] = mask
                except ValueError as error:
                    self._fail(job, str(error))
        return masks

    def _commit(self) -> None:
        if self._in_flight is None:
            return
        (launched, samples), self._in_flight = self._in_flight, None
        seconds = launched.stopwatch.wait()
        self._count(launched.plan, seconds)
        for job, scored in samples.prompt_logprobs().items():
            if not job.finish:
                self._emit(Output(job.id, [], prompt_logprobs=scored))
        for job, tokens in cast(
            list[tuple[Job, list[int]]], self.scheduler.commit(launched.plan, samples.tokens(), seconds)
        ):
            if job.finish == "error":
                self._emit(Output(job.id, [], "error", error=BAD_LOGITS))
                continue
            logprobs = None if job.plain else samples.logprobs(job, len(tokens))
            self._emit(Output(job.id, tokens, job.finish, job.cached_tokens, logprobs))  # type: ignore[arg-type]
            if job.guide and not job.finish:
                try:
                    job.advance_guide(tokens)
                except ValueError as error:
                    self._fail(job, str(error))

    def _count(self, plan: Plan, seconds: float) -> None:
        rows = plan.generation + plan.prompts
        context = sum(row.start + row.count for row in rows)
        self._stats.steps += 1
        self._stats.step_seconds += seconds
        self._stats.bytes_moved += (
            self.runner.model.step_bytes + len(rows) * self._state_bytes + context * self._token_bytes
        )

    def _fail(self, job: Job, message: str) -> None:
        self.abort([job.id])
        self._emit(Output(job.id, [], "error", error=message))

    def _emit(self, output: Output) -> None:
        self._outputs.append(output)
        if output.finish:
            self._jobs.pop(output.id, None)
