"""The loop: plan a step, launch it, and meanwhile commit the one before."""

import gc
import time
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import cast

import torch

from pagemill.engine import sizing
from pagemill.engine.arrivals import Arrivals
from pagemill.engine.errors import RequestError
from pagemill.engine.executor import Executor
from pagemill.engine.ipc.messages import EngineStats, Output, Request
from pagemill.engine.lora import LoraManager
from pagemill.engine.masking import Masking
from pagemill.engine.options import EngineOptions
from pagemill.engine.profiler import Profiler
from pagemill.engine.runner.inputs import LateRow
from pagemill.engine.runner.sampler import Samples
from pagemill.engine.sequence import EngineSequence
from pagemill.engine.start import startup, warmup
from pagemill.engine.step_input import extras_of, step_input
from pagemill.engine.structured_output.manager import StructuredOutputManager
from pagemill.engine.transfer import Stopwatch
from pagemill.scheduler.plan import Plan, Row
from pagemill.scheduler.scheduler import Scheduler
from pagemill.scheduler.sequence import Sequence

BAD_LOGITS = "The model's logits were not finite numbers. If the server runs in float16, try bfloat16."
IDLE_SECONDS = 0.005
Late = tuple[list[EngineSequence], Samples, Stopwatch]  # rows whose masks came after their step


class Engine:
    """Not thread-safe. Without an `executor`, it starts the one that `options` describes."""

    def __init__(self, options: EngineOptions, executor: Executor | None = None) -> None:
        self.executor = executor or startup.start_executor(options)
        self.runner, self.info = self.executor.runner, self.executor.info
        self.scheduler = Scheduler(self.executor.limits)
        self.overlaps = self.runner.device.type != "cpu"  # a CPU has done a step by the time that it is launched
        self.guides = StructuredOutputManager(
            options.tokenizer or options.folder, self.info.vocab_size, self.runner.token_count, self.info.max_num_seqs
        )
        lora_slots = self.executor.lora_slots
        self.adapters = LoraManager(lora_slots, options.adapters) if lora_slots else None
        self._arrivals = Arrivals(self.info, self.guides, self.adapters, options.seed, self.runner.model.config.vision)
        self._masking = Masking(self.guides, self.scheduler.cost, self._fail)
        self._sequences: dict[int, EngineSequence] = {}
        self._in_flight: tuple[Plan, Samples, Stopwatch] | None = None
        self._outputs: list[Output] = []
        self._stats = EngineStats()
        self._state_bytes, self._token_bytes = sizing.sequence_bytes(self.runner.pool.layout)
        self._profiler = Profiler()
        for load, seconds in warmup.timed_steps(self.executor):
            self.scheduler.cost.observe(load, seconds)

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.busy or self._in_flight or self._arrivals or self.guides.sending)

    def index_vocabulary(self) -> None:
        """Starts on it in another process, and returns at once. Otherwise the first grammar waits for it."""
        self.guides.grammars()

    def add(self, request: Request) -> None:
        """A request that cannot be served ends with an error from a later `step`."""
        self._sequences.update((sequence.id, sequence) for sequence in self._arrivals.add(request))

    def abort(self, ids: Iterable[int]) -> None:
        """No output follows for these sequences. Ones that have ended are passed over."""
        for id in ids:
            if sequence := self._sequences.pop(id, None):
                if sequence.queued:
                    self.scheduler.abort(sequence)
                sequence.finish = "abort"
                self._arrivals.leave(sequence)
        self.guides.flush()

    def step(self) -> list[Output]:
        self._admit()
        late = self._sample_late_rows()
        plan = self.scheduler.plan()
        for sequence in cast(list[EngineSequence], plan.admitted):
            sequence.seated_at = sequence.seated_at or time.monotonic()
        launched = self.executor.forward(step_input(plan)) if plan else None
        self._commit(late)  # the step before: the device has this one to go on with, and masks need its tokens
        if launched:
            samples = self.executor.sample(launched, self._masking.gather(plan, launched, self.overlaps))
            self._in_flight = plan, samples, launched.stopwatch
            if not self.overlaps:
                self._commit()
        elif not self._outputs:
            self._wait_for_grammars()
        outputs, self._outputs = self._outputs, []
        return outputs

    def stats(self) -> EngineStats:
        self.scheduler.report(self._stats)
        if self.adapters is not None:
            self._stats.waiting += self.adapters.held
            self._stats.adapter_stall_seconds = self.adapters.stalled_seconds
        return replace(self._stats)

    def close(self) -> None:
        """Gives back its memory and ends the processes that it started, even if somebody still refers to it."""
        if hasattr(self, "executor"):  # The engine may have been closed before.
            self.executor.close()
        vars(self).clear()
        gc.collect()
        torch.cuda.empty_cache()

    def start_profile(self) -> None:
        self._profiler.start()

    def stop_profile(self, folder: str | Path) -> Path:
        return self._profiler.stop(folder)

    def _admit(self) -> None:
        if not self._arrivals:
            return
        ready, outputs = self._arrivals.take()
        for sequences in ready:
            for sequence in sequences:
                sequence.queued = True
            self.scheduler.add(cast(list[Sequence], sequences))
        for output in outputs:
            self._emit(output)

    def _sample_late_rows(self) -> Late | None:
        if not self._masking.late or not (arrived := self._masking.arrived()):
            return None
        rows = [LateRow(each.slot, len(each.tokens) - 1, masks, extras_of(each)) for each, masks in arrived.items()]
        return list(arrived), *self.runner.sample_late(rows)

    def _wait_for_grammars(self) -> None:
        if self._arrivals or self._masking.late or self.guides.sending:
            self._stats.grammar_waits += 1
            self.guides.poll(IDLE_SECONDS)

    def _commit(self, late: Late | None = None) -> None:
        if self._in_flight:
            (plan, samples, stopwatch), self._in_flight = self._in_flight, None
            seconds, rows = self.executor.wait(stopwatch), plan.decode + plan.prefill
            self._count(rows, seconds)
            for index, scored in samples.prompt_logprobs().items():
                if not rows[index].sequence.finish:
                    self._emit(Output(rows[index].sequence.id, [], prompt_logprobs=scored))
            scored_rows = {rows[index].sequence: index for index in samples.scores}
            for done, tokens in self.scheduler.commit(plan, samples.tokens(), seconds):
                self._deliver(cast(EngineSequence, done), tokens, samples, scored_rows.get(done))
        if late:
            sequences, samples, stopwatch = late
            stopwatch.wait()
            for index, (sequence, tokens) in enumerate(zip(sequences, samples.tokens())):
                if self.scheduler.commit_late(sequence, tokens):
                    self._stats.late_masks += 1
                    self._deliver(sequence, tokens, samples, index)
        self.guides.flush()  # the next masks are computed beside the next forward pass

    def _deliver(self, sequence: EngineSequence, tokens: list[int], samples: Samples, row: int | None) -> None:
        if sequence.finish == "error":
            return self._emit(Output(sequence.id, [], "error", error=BAD_LOGITS, fault="engine"))
        logprobs = samples.logprobs(row, len(tokens)) if row in samples.scores else None
        output = Output(sequence.id, tokens, sequence.finish, sequence.cached_tokens, logprobs)  # type: ignore[arg-type]
        if len(sequence.tokens) - len(tokens) == sequence.prompt_length:
            output.prefill_seconds = time.monotonic() - sequence.seated_at
        self._emit(output)
        if sequence.guide:
            sequence.advance_guide(tokens)

    def _count(self, rows: list[Row], seconds: float) -> None:
        tokens = sum(row.count for row in rows)
        context = sum(row.start for row in rows) + tokens
        self._stats.steps += 1
        self._stats.step_seconds += seconds
        self._stats.bytes_moved += (
            bool(rows) * self.runner.model.bytes_read(tokens)
            + len(rows) * self._state_bytes
            + context * self._token_bytes
        )

    def _fail(self, sequence: EngineSequence, error: RequestError) -> None:
        self.abort([sequence.id])
        self._emit(Output(sequence.id, [], "error", error=str(error), fault=error.fault))

    def _emit(self, output: Output) -> None:
        self._outputs.append(output)
        if output.finish and (sequence := self._sequences.pop(output.id, None)):
            self._arrivals.leave(sequence)
