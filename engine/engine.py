"""The engine's step loop: schedule a step, launch it, and commit the previous step while this one runs."""

import gc
import time
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Literal

import torch

from pagemill.engine import sizing
from pagemill.engine.arrivals import Arrivals
from pagemill.engine.errors import RequestError
from pagemill.engine.executor import Executor
from pagemill.engine.ipc.messages import Output, Request
from pagemill.engine.lora import LoraManager
from pagemill.engine.options import EngineOptions
from pagemill.engine.runner.inputs import LateRow
from pagemill.engine.runner.runner import Launched
from pagemill.engine.runner.sampler import Samples
from pagemill.engine.sequence import EngineSequence
from pagemill.engine.start import startup, warmup
from pagemill.engine.step_input import extras_of, step_input
from pagemill.engine.structured_output.manager import StructuredOutputManager
from pagemill.engine.transfer import Stopwatch
from pagemill.scheduler.plan import EngineStats, Plan, Row
from pagemill.scheduler.scheduler import Scheduler
from pagemill.scheduler.sequence import Sequence, Status

BAD_LOGITS = "The model's logits were not finite numbers. If the server runs in float16, try bfloat16."
IDLE_SECONDS = 0.005
COPY_POLL_SECONDS = 0.002
FINISH_REASONS: dict[Status, Literal["stop", "length"]] = {
    Status.FINISHED_STOPPED: "stop",
    Status.FINISHED_LENGTH: "length",
}
LateRows = tuple[list[Sequence], Samples, Stopwatch]  # The bitmasks of these rows missed their step.


class Engine:
    """Takes token ids in and gives token ids out. It is not thread-safe, and starts an executor unless given one."""

    def __init__(self, options: EngineOptions, executor: Executor | None = None) -> None:
        self.executor = executor or startup.start_executor(options)
        self.runner, self.info = self.executor.runner, self.executor.info
        self.scheduler = Scheduler(self.executor.limits, self.executor.offloader)
        self.overlaps = self.runner.device.type != "cpu"  # On a CPU, a step has finished when its launch returns.
        self.structured_output = StructuredOutputManager(
            options.tokenizer or options.folder, self.info.vocab_size, self.runner.token_count, self.info.max_num_seqs
        )
        lora_slots = self.executor.lora_slots
        self.adapters = LoraManager(lora_slots, options) if lora_slots else None
        self._arrivals = Arrivals(
            self.info, self.structured_output, self.adapters, options.seed, self.runner.model.config.vision
        )
        self._sequences: dict[int, EngineSequence] = {}
        self._in_flight: tuple[Plan, Samples, Stopwatch] | None = None
        self._outputs: list[Output] = []
        self._stats = self.scheduler.stats
        self._state_bytes, self._token_bytes = sizing.sequence_bytes(self.runner.pool.layout)
        self._profile: torch.profiler.profile | None = None
        for load, seconds in warmup.timed_steps(self.executor):
            self.scheduler.cost.observe(load, seconds)

    @property
    def busy(self) -> bool:
        if self.scheduler.busy or self._in_flight or self.scheduler.pending_transfers:
            return True
        return bool(self._arrivals or self.structured_output.sending)

    def index_vocabulary(self) -> None:
        """Starts indexing the vocabulary in another process, so that the first grammar need not wait for that."""
        self.structured_output.grammars()

    def add(self, request: Request) -> None:
        """Queues a request. If it cannot be served, a later `step` returns an error for it."""
        self._sequences.update((sequence.id, sequence) for sequence in self._arrivals.add(request))

    def abort(self, ids: Iterable[int]) -> None:
        """Ends these sequences without any further output. The ids of sequences that have already ended are ignored."""
        for id in ids:
            self._remove(id, "abort")
        self.structured_output.flush()

    def step(self) -> list[Output]:
        self._admit()
        late = self._sample_late_rows()
        plan = self.scheduler.schedule()
        launched = self._launch(plan) if plan else None
        # The previous step is committed while the device runs this one, and the bitmasks depend on its tokens.
        self._commit(late)
        if launched:
            bitmasks = self.structured_output.bitmasks(plan, launched, self.scheduler, self.overlaps, self._fail)
            self._in_flight = plan, self.executor.sample(launched, bitmasks), launched.stopwatch
            if not self.overlaps:
                self._commit()
        elif not self._outputs:
            self._wait_for_background_work()
        outputs, self._outputs = self._outputs, []
        return outputs

    def stats(self) -> EngineStats:
        self.scheduler.update_gauges()
        if self.adapters is not None:
            self._stats.waiting += self.adapters.held
            self._stats.adapter_stall_seconds = self.adapters.stalled_seconds
        if self.executor.offloader:
            self.executor.offloader.update_stats(self._stats)
        return replace(self._stats, accepted_by_position=list(self._stats.accepted_by_position))

    def close(self) -> None:
        """Frees the engine's memory and ends its child processes, even if references to the engine remain."""
        if hasattr(self, "executor"):  # The engine may have been closed before.
            self.executor.close()
        vars(self).clear()
        gc.collect()
        torch.cuda.empty_cache()

    def start_profile(self) -> None:
        if self._profile is None:
            self._profile = torch.profiler.profile(activities=torch.profiler.supported_activities())
            self._profile.start()

    def stop_profile(self, folder: str | Path) -> Path:
        """Writes a trace that Perfetto can open into `folder`, and returns its path."""
        if self._profile is None:
            raise RuntimeError("No profile is being taken. Call /start_profile first.")
        profile, self._profile = self._profile, None
        profile.stop()
        Path(folder).mkdir(parents=True, exist_ok=True)
        path = Path(folder) / f"pagemill-{time.time_ns() // 1_000_000}.trace.json.gz"
        profile.export_chrome_trace(str(path))
        return path

    def _admit(self) -> None:
        if not self._arrivals:
            return
        ready, outputs = self._arrivals.take()
        for choices in ready:
            self.scheduler.add(choices)
        for output in outputs:
            self._emit(output)

    def _launch(self, plan: Plan) -> Launched:
        for sequence in plan.admitted:
            if not sequence.was_preempted:
                self._sequences[sequence.id].admitted_at = time.monotonic()
        return self.executor.forward(step_input(plan, self._sequences, self.structured_output.states))

    def _sample_late_rows(self) -> LateRows | None:
        arrived = self.structured_output.late_bitmasks(self._fail) if self.structured_output.late else {}
        if not arrived:
            return None
        rows = [
            LateRow(sequence.slot, len(sequence.tokens) - 1, masks, extras_of(self._sequences[sequence.id]))
            for sequence, masks in arrived.items()
        ]
        return list(arrived), *self.runner.sample_late(rows)

    def _wait_for_background_work(self) -> None:
        if self._arrivals or self.structured_output.late or self.structured_output.sending:
            self._stats.grammar_waits += 1
            self.structured_output.poll(IDLE_SECONDS)
        elif self.scheduler.pending_transfers:
            time.sleep(COPY_POLL_SECONDS)

    def _commit(self, late: LateRows | None = None) -> None:
        if self._in_flight:
            plan, samples, stopwatch = self._in_flight
            self._in_flight = None
            seconds, rows = self.executor.wait(stopwatch), plan.decode + plan.prefill
            self._count(rows, seconds)
            for index, scored in samples.prompt_logprobs().items():
                if not rows[index].sequence.finished:
                    self._emit(Output(rows[index].sequence.id, [], prompt_logprobs=scored))
            scored_rows = {rows[index].sequence: index for index in samples.scores}
            for done, tokens in self.scheduler.commit(plan, samples.tokens(), seconds):
                self._deliver(done, tokens, samples, scored_rows.get(done))
        if late:
            sequences, samples, stopwatch = late
            stopwatch.wait()
            for index, (sequence, tokens) in enumerate(zip(sequences, samples.tokens())):
                if self.scheduler.commit_late(sequence, tokens):
                    self._stats.late_masks += 1
                    self._deliver(sequence, tokens, samples, index)
        self.structured_output.flush()  # The workers compute the next bitmasks during the next forward pass.

    def _deliver(self, sequence: Sequence, tokens: list[int], samples: Samples, row: int | None) -> None:
        if sequence.status is Status.FINISHED_ERROR:
            return self._emit(Output(sequence.id, [], "error", error=BAD_LOGITS, fault="engine"))
        logprobs = samples.logprobs(row, len(tokens)) if row is not None and row in samples.scores else None
        output = Output(sequence.id, tokens, FINISH_REASONS.get(sequence.status), sequence.num_cached_tokens, logprobs)
        if len(sequence.tokens) - len(tokens) == sequence.prompt_length:
            output.prefill_seconds = time.monotonic() - self._sequences[sequence.id].admitted_at
        self._emit(output)
        if sequence.id in self.structured_output.states:
            self.structured_output.advance(sequence.id, tokens)

    def _count(self, rows: list[Row], seconds: float) -> None:
        tokens = sum(row.count for row in rows)
        context = sum(row.start for row in rows) + tokens
        self._stats.steps += 1
        self._stats.step_seconds += seconds
        if rows:
            self._stats.bytes_moved += self.runner.model.bytes_read(tokens)
            self._stats.bytes_moved += len(rows) * self._state_bytes + context * self._token_bytes

    def _fail(self, id: int, error: RequestError) -> None:
        self._emit(Output(id, [], "error", error=str(error), fault=error.fault))

    def _emit(self, output: Output) -> None:
        self._outputs.append(output)
        if output.finish:
            self._remove(output.id, output.finish)

    def _remove(self, id: int, reason: str) -> None:
        """Releases whatever a sequence still holds, whether it had reached the scheduler or not."""
        record = self._sequences.pop(id, None)
        if record is None:
            return
        record.finish = reason
        if record.scheduled:
            self.scheduler.abort(record.scheduled)
        self.structured_output.remove(id)
        if self.adapters is not None:
            self.adapters.leave(record)
