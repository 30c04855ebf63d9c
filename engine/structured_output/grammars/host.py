"""The process that indexes the vocabulary once, forks a worker for each grammar, and enforces the workers' limits.

It has one thread and runs no grammar, so it is safe to fork and can always kill a worker. Workers inherit the index.
"""

import contextlib
import ctypes
import gc
import os
import resource
import signal
import socket
import sys
import time
import traceback
from dataclasses import dataclass
from multiprocessing.connection import wait
from pathlib import Path

import psutil
from llguidance import LLTokenizer

from pagemill.engine.ipc import wire
from pagemill.engine.ipc.messages import Fault
from pagemill.engine.structured_output.grammars import limits, worker
from pagemill.engine.structured_output.grammars.index import index_vocabulary
from pagemill.engine.structured_output.grammars.protocol import Compile, Connect, Ended, Heartbeat, Promote, ToHost

TICK = 0.1


@dataclass
class Job:
    """One grammar, which is queued, compiling or compiled."""

    key: int  # The engine numbers grammars in order, so a lower key is older.
    source: str
    priority: int
    long: bool = False  # True once the compilation has taken more than SHORT_SECONDS.
    process: psutil.Process | None = None  # This is the worker, or None while the grammar is queued.
    channel: socket.socket | None = None  # The host keeps the engine's end of this until the grammar has compiled.
    inherited_bytes: int = 0
    seconds: float = 0.0  # The grammar has been compiling for this long.

    def order(self) -> tuple[int, int]:
        return self.priority, self.key

    def grown_bytes(self) -> int:
        try:
            return max(self.process.memory_info().rss - self.inherited_bytes, 0) if self.process else 0
        except psutil.NoSuchProcess:
            return 0


class Host:
    def __init__(self, engine: socket.socket, vocabulary: LLTokenizer | None, max_workers: int) -> None:
        self._engine, self._vocabulary, self._max_workers = engine, vocabulary, max_workers
        self._jobs: dict[int, Job] = {}
        self._starts = 0

    def run(self) -> None:
        """Serves the engine's commands until the engine closes its socket."""
        frames, checked, heartbeat_due = wire.Frames(ToHost), time.monotonic(), 0.0
        while True:
            if time.monotonic() >= heartbeat_due:
                # This blocks only if the engine has been idle for a long time.
                self._engine.sendall(wire.frame(Heartbeat()))
                heartbeat_due = time.monotonic() + limits.HEARTBEAT_SECONDS
            timeout = TICK if self._jobs else limits.HEARTBEAT_SECONDS
            readable = wait([self._engine, *(job.channel for job in self._jobs.values() if job.channel)], timeout)
            for compiled in [job for job in self._jobs.values() if job.channel in readable]:
                self._hand_over(compiled)
            if self._engine in readable:
                if not (data := self._engine.recv(2**20)):
                    return
                for command in frames.feed(data):
                    self._handle(command)
            if (now := time.monotonic()) - checked >= TICK:
                self._reap()
                self._limit_time(min(now - checked, 2 * TICK))  # Time that the machine slept does not count.
                self._limit_memory()
                checked = now
            while job := self._next_job():
                self._start(job)

    def _handle(self, command: ToHost) -> None:
        if isinstance(command, Compile):
            self._jobs[command.key] = Job(command.key, command.source, command.priority)
        elif job := self._jobs.get(command.key):
            if isinstance(command, Promote):
                job.priority = command.priority
            else:
                self._drop(job)

    def _next_job(self) -> Job | None:
        """Returns the first job by priority and age, among those for which a compilation slot and a worker are free."""
        running = [job.long for job in self._compiling()]
        short_free, long_free = running.count(False) < limits.SHORT_SLOTS, running.count(True) < limits.LONG_SLOTS
        jobs = [job for job in self._jobs.values() if not job.process and (long_free if job.long else short_free)]
        workers = self._workers()
        if len(workers) >= self._max_workers + limits.PRIORITY_WORKERS:
            return None
        if len(workers) >= self._max_workers:
            lowest = max(job.priority for job in workers)
            jobs = [job for job in jobs if job.priority < lowest]
        if (self._starts + 1) % limits.OLDEST_EVERY == 0:
            return min(jobs, key=lambda job: job.key, default=None)
        return min(jobs, key=Job.order, default=None)

    def _start(self, job: Job) -> None:
        self._starts += 1
        if self._vocabulary is None:
            return self._end(job, "grammar", "this model has no tokenizer.")
        try:
            self._fork(job, self._vocabulary)
        except OSError as error:
            self._end(job, "busy", f"The server cannot start a process for the grammar ({error.strerror}).")

    def _fork(self, job: Job, vocabulary: LLTokenizer) -> None:
        job.inherited_bytes = psutil.Process().memory_info().rss
        job.channel, theirs = socket.socketpair()
        with theirs:
            if not (pid := os.fork()):
                try:
                    for channel in (self._engine, *(each.channel for each in self._jobs.values() if each.channel)):
                        channel.close()
                    worker.run(theirs, vocabulary, job.source)
                except Exception:
                    traceback.print_exc()
                finally:
                    os._exit(1)
        job.process = psutil.Process(pid)

    def _workers(self) -> list[Job]:
        return [job for job in self._jobs.values() if job.process]

    def _compiling(self) -> list[Job]:
        return [job for job in self._jobs.values() if job.channel]

    def _hand_over(self, job: Job) -> None:
        assert job.channel
        with job.channel:
            socket.send_fds(self._engine, [wire.frame(Connect(job.key))], [job.channel.fileno()])
        job.channel, job.source = None, ""

    def _limit_time(self, elapsed: float) -> None:
        for job in self._compiling():
            job.seconds += elapsed
            if job.seconds > limits.COMPILE_SECONDS:
                self._end(job, "grammar", f"it takes more than {limits.COMPILE_SECONDS:g} s to compile.")
            elif job.seconds >= limits.SHORT_SECONDS and not job.long:
                self._make_long(job)

    def _make_long(self, job: Job) -> None:
        """Handles a compilation that has run for longer than SHORT_SECONDS.

        A slow compilation continues if a slot for long ones is free. Otherwise it is killed and queued again.
        """
        running = sum(each.long for each in self._compiling())
        waiting = [each for each in self._jobs.values() if each.long and not each.process]
        job.long = True
        if waiting or running >= limits.LONG_SLOTS:
            self._drop(job)
            queued = self._jobs[job.key] = Job(job.key, job.source, job.priority, long=True)
            if len(waiting) >= limits.LONG_QUEUE:
                message = f"The server is busy: at most {limits.LONG_QUEUE} slow grammars wait to be compiled."
                self._end(max([*waiting, queued], key=Job.order), "busy", message)

    def _limit_memory(self) -> None:
        for job in self._compiling():
            if job.grown_bytes() > limits.COMPILE_BYTES:
                self._end(job, "grammar", f"it takes more than {limits.COMPILE_BYTES >> 20:,} MiB to compile.")
        while sum(job.grown_bytes() for job in self._workers()) > limits.TOTAL_BYTES:
            largest = max(self._workers(), key=Job.grown_bytes)
            self._end(largest, "grammar", f"all grammars share {limits.TOTAL_BYTES >> 20:,} MiB, and it took the most.")

    def _reap(self) -> None:
        """Collects the workers that have ended, and reports those that the host did not kill."""
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                for job in self._workers():
                    if job.process and job.process.pid == ended[0]:
                        job.process = None  # Its id may belong to another process from now on.
                        self._end(job, *_explain(os.waitstatus_to_exitcode(ended[1])))

    def _end(self, job: Job, fault: Fault, message: str) -> None:
        self._drop(job)
        self._engine.sendall(wire.frame(Ended(job.key, fault, message)))

    def _drop(self, job: Job) -> None:
        del self._jobs[job.key]
        if job.process:
            os.kill(job.process.pid, signal.SIGKILL)
        if job.channel:
            job.channel.close()


def _explain(status: int) -> tuple[Fault, str]:
    if -status in (signal.SIGSEGV, signal.SIGBUS):
        return "grammar", f"it is nested too deeply for a stack of {limits.STACK_BYTES >> 20} MiB."
    if -status == signal.SIGABRT:  # Rust aborts when an allocation fails.
        return "grammar", "it takes more memory than there is."
    return "engine", f"The grammar's process ended with status {status}. Send the request again."


def main() -> None:
    folder, size, max_workers, descriptor = sys.argv[1:]
    engine = socket.socket(fileno=int(descriptor))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    vocabulary = index_vocabulary(Path(folder), int(size))
    gc.freeze()  # A garbage collection in a worker would copy every page that holds an inherited object.
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        # Parsing the tokenizer leaves as much freed memory as the index takes, and every page makes a fork slower.
        trim(0)
    try:
        with contextlib.suppress(ConnectionError):
            Host(engine, vocabulary, int(max_workers)).run()
    except Exception:
        traceback.print_exc()
    os.killpg(os.getpid(), signal.SIGKILL)  # The host's process group holds only itself and its workers.


if __name__ == "__main__":
    main()
