"""Keeps one engine process alive: starts it, watches it, and replaces it when it dies or stalls."""

import asyncio
import logging
import os
import signal
import time
from dataclasses import replace
from typing import Protocol

from pagemill.engine.checkpoint.identity import weights_identity
from pagemill.engine.errors import StartupError
from pagemill.engine.ipc import wire
from pagemill.engine.ipc.messages import EngineInfo
from pagemill.engine.ipc.process import EngineProcess, cause_of
from pagemill.engine.options import Adapter, EngineOptions
from pagemill.server.errors import ApiError

log = logging.getLogger("pagemill")

# The supervisor gives up after this many deaths in DEATH_WINDOW seconds. A request that crashes the engine causes two,
# since it is retried once.
MAX_DEATHS = 5
DEATH_WINDOW = 600.0
TICK = 0.5
# A first start that exits with one of these is retried, since the next start avoids the kernel that crashed or hung.
RETRIED_STATUSES = (os.EX_TEMPFAIL, -signal.SIGSEGV, -signal.SIGABRT)


class Listener(Protocol):
    @property
    def busy(self) -> bool: ...
    def on_step(self, step: wire.StepReport) -> None: ...
    def on_lost(self) -> None: ...
    def cut_off(self) -> None: ...


class Supervisor:
    info: EngineInfo
    # The task ends only by raising StartupError, when the supervisor gives up.
    task: asyncio.Task[None]

    def __init__(self, options: EngineOptions, stall_timeout: float, listener: Listener) -> None:
        self.options, self._stall_timeout, self._listener = options, stall_timeout, listener
        self.checkpoint = weights_identity(options)  # Every engine must load these same weights.
        # The writer is None unless an engine is ready.
        self._writer: asyncio.StreamWriter | None = None
        # Commands are buffered here while an engine is starting.
        self._held: list[bytes] = []
        # The engine is killed if it makes no progress for this many more seconds.
        self._seconds_left = 0.0
        self._profiled: asyncio.Future[wire.Profiled] | None = None
        # The adapter loads in progress are keyed by the adapter's id.
        self._loading: dict[int, asyncio.Future[ApiError | None]] = {}
        self._started = asyncio.Event()
        self.profiling = False

    @property
    def ready(self) -> bool:
        return self._writer is not None

    async def start(self, process: EngineProcess | None) -> None:
        self.task = asyncio.create_task(self._supervise(process or EngineProcess()))
        self.task.add_done_callback(lambda _: self._started.set())
        await self._started.wait()
        if self.task.done():
            self.task.result()

    async def stop(self) -> None:
        self.task.cancel()
        await asyncio.gather(self.task, return_exceptions=True)

    def send(self, command: wire.Command) -> None:
        if not self._writer:
            self._held.append(wire.frame(command))
        elif not self._writer.is_closing():
            self._writer.write(wire.frame(command))

    async def profile(self, folder: str | None) -> str | None:
        """Starts a trace if `folder` is None. Otherwise stops the trace, writes it there and returns its path."""
        if self._profiled or self.profiling == (folder is None):
            raise ApiError(409, "A trace is already running." if self.profiling else "No trace is running.")
        self._profiled = asyncio.get_running_loop().create_future()
        self.send(wire.Profile(folder))
        self.profiling = folder is None
        reply = await asyncio.shield(self._profiled)
        if reply.error:
            self.profiling = False
            raise ApiError(500, f"The profiler failed: {reply.error}")
        return reply.trace

    async def load_adapter(self, adapter: Adapter) -> None:
        """Loads an adapter into the current engine.

        After a restart, the new engine reloads and verifies the adapter when a request first names it.
        """
        loaded = self._loading[adapter.id] = asyncio.get_running_loop().create_future()
        self.send(wire.LoadAdapter(adapter))
        if error := await asyncio.shield(loaded):
            raise error

    def unload_adapter(self, adapter: Adapter) -> None:
        self.send(wire.UnloadAdapter(adapter.id))

    async def _supervise(self, process: EngineProcess) -> None:
        deaths: list[float] = []
        while True:
            cause = await self._run_engine(process)
            if not self._started.is_set() and process.child.returncode not in RETRIED_STATUSES:
                raise StartupError(cause)
            now = time.monotonic()
            deaths = [*(death for death in deaths if now - death < DEATH_WINDOW), now]
            if len(deaths) >= MAX_DEATHS:
                self._listener.cut_off()
                raise StartupError(f"Giving up after {len(deaths)} engines failed in a short time. {cause}")
            log.error("%s Starting a new one.", cause)
            process = EngineProcess()

    async def _run_engine(self, process: EngineProcess) -> str:
        """Handles one engine process's messages until it ends, and returns the reason that it ended."""
        cause, progress = None, 0
        watchdog = asyncio.create_task(self._watch(process))
        try:
            reader, writer = await asyncio.open_connection(sock=process.channel, limit=2**20)
            writer.write(wire.frame(wire.Start(self.options)))
            frames = wire.Frames(wire.Report)
            while data := await reader.read(2**20):
                for report in frames.feed(data):
                    if isinstance(report, wire.StepReport):
                        # Waiting for a grammar counts as progress, since grammar compilation has its own time limits.
                        done = report.stats.computed_tokens + report.stats.encoded_pieces + report.stats.copied_bytes
                        before, progress = progress, done + report.stats.grammar_waits
                        if report.outputs or progress != before or not self._listener.busy:
                            self._seconds_left = self._stall_timeout + report.stats.longest_step_seconds
                        self._listener.on_step(report)
                        if report.stats.adapter_stall_seconds > self._stall_timeout + report.stats.longest_step_seconds:
                            cause = f"The engine made no progress in loading an adapter for {self._stall_timeout:g} s."
                            process.child.kill()
                    elif isinstance(report, wire.Ready):
                        self._on_ready(report, writer)
                    elif isinstance(report, wire.Profiled):
                        self._answer_profile(report)
                    elif isinstance(report, wire.AdapterLoaded):
                        refusal = ApiError(400, report.error, "lora_path") if report.error else None
                        self._loading.pop(report.id).set_result(refusal)
                    else:
                        cause = report.message
            writer.close()
        except ConnectionError:
            # The engine died before it had read all commands.
            pass
        finally:
            stalled = watchdog.done()
            watchdog.cancel()
            process.child.kill()
            was_ready, self._writer, self.profiling = self.ready, None, False
            self._answer_profile(wire.Profiled(error="the engine was lost."))
            while self._loading:
                self._loading.popitem()[1].set_result(ApiError(503, "The engine was lost.", code="engine_lost"))
            if was_ready:
                self._listener.on_lost()
            status = await asyncio.to_thread(process.close)
        if stalled:
            return f"The engine made no progress for {self._stall_timeout:g} s beyond a step's expected time."
        return cause or cause_of(status)

    def _on_ready(self, report: wire.Ready, writer: asyncio.StreamWriter) -> None:
        if weights_identity(self.options) != self.checkpoint:
            writer.close()
            self._listener.cut_off()
            raise StartupError(f"The model in {self.options.folder} has changed since the start. Start pagemill again.")
        if self._started.is_set():
            log.warning("The new engine is ready.")
        info = self.info = report.info
        self._writer = writer
        # A restarted engine gets the same LoRA slots but starts with them empty, so a broken adapter cannot stop its
        # start.
        self.options = replace(self.options, adapters=(), max_loras=info.max_loras, max_lora_rank=info.max_lora_rank)
        # It also gets the same weights, whatever memory is free by then.
        if self.options.quantize_to_fit:
            given = (*self.options.given, "quantization")
            self.options = replace(self.options, quantization=info.quantization, quantize_to_fit=False, given=given)
        self._seconds_left = self._stall_timeout + report.stats.longest_step_seconds
        writer.writelines(self._held)
        self._held = []
        self._started.set()

    def _answer_profile(self, report: wire.Profiled) -> None:
        if self._profiled:
            self._profiled.set_result(report)
            self._profiled = None

    async def _watch(self, process: EngineProcess) -> None:
        """Kills a stalled engine.

        It counts ticks instead of reading a clock, so time in which this process was suspended is not a stall.
        """
        while True:
            await asyncio.sleep(TICK)
            if self.ready and (self._listener.busy or self._loading) and not self._profiled:
                self._seconds_left -= TICK
                if self._seconds_left < 0:
                    return process.child.kill()
