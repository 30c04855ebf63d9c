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
    key: int  # The engine numbers grammars in order, so a lower key is older.
    source: str
    priority: int
    long: bool = False  # True once the compilation has taken more than SHORT_SECONDS.

    def order(self) -> tuple[int, int]:
        return self.priority, self.key


@dataclass
class Child:
    job: Job
    process: psutil.Process
    inherited_bytes: int
    channel: socket.socket | None  # The host keeps the engine's end of this socket until the grammar has compiled.
    seconds: float = 0.0  # The grammar has been compiling for this long.

    @property
    def grown_bytes(self) -> int:
        try:
            return max(self.process.memory_info().rss - self.inherited_bytes, 0)
        except psutil.NoSuchProcess:
            return 0


class Host:
    def __init__(self, engine: socket.socket, vocabulary: LLTokenizer | None, max_workers: int) -> None:
        self._engine, self._vocabulary, self._max_workers = engine, vocabulary, max_workers
        self._queued: dict[int, Job] = {}
        self._starts = 0
        self._children: dict[int, Child] = {}  # This maps each grammar's key to its worker, oldest first.
        self._unreaped: dict[int, int] = {}  # This maps each worker's process id to its grammar's key.

    def run(self) -> None:
        """Serves the engine's commands until the engine closes its socket."""
        frames, checked, heartbeat_due = wire.Frames(ToHost), time.monotonic(), 0.0
        while True:
            if time.monotonic() >= heartbeat_due:
                # This blocks only if the engine has been idle for a long time.
                self._engine.sendall(wire.frame(Heartbeat()))
                heartbeat_due = time.monotonic() + limits.HEARTBEAT_SECONDS
            channels = [child.channel for child in self._children.values() if child.channel]
            readable = wait([self._engine, *channels], TICK if self._unreaped else limits.HEARTBEAT_SECONDS)
            for child in self._compiling():
                if child.channel in readable:
                    self._hand_over(child)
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
        key = command.key
        if isinstance(command, Compile):
            self._queued[key] = Job(key, command.source, command.priority)
        elif isinstance(command, Promote):
            job = self._children[key].job if key in self._children else self._queued.get(key)
            if job:
                job.priority = command.priority
        else:
            self._drop(key)

    def _next_job(self) -> Job | None:
        """Returns the first job by priority and age, among those for which a compilation slot and a worker are free."""
        running = [child.job.long for child in self._compiling()]
        short_free, long_free = running.count(False) < limits.SHORT_SLOTS, running.count(True) < limits.LONG_SLOTS
        jobs = [job for job in self._queued.values() if (long_free if job.long else short_free)]
        if len(self._children) >= self._max_workers + limits.PRIORITY_WORKERS:
            return None
        if len(self._children) >= self._max_workers:
            lowest = max(child.job.priority for child in self._children.values())
            jobs = [job for job in jobs if job.priority < lowest]
        if (self._starts + 1) % limits.OLDEST_EVERY == 0:
            return min(jobs, key=lambda job: job.key, default=None)
        return min(jobs, key=Job.order, default=None)

    def _start(self, job: Job) -> None:
        del self._queued[job.key]
        self._starts += 1
        if self._vocabulary is None:
            return self._end(job.key, "grammar", "this model has no tokenizer.")
        try:
            self._fork(job, self._vocabulary)
        except OSError as error:
            self._end(job.key, "busy", f"The server cannot start a process for the grammar ({error.strerror}).")

    def _fork(self, job: Job, vocabulary: LLTokenizer) -> None:
        ours, theirs = socket.socketpair()
        inherited = psutil.Process().memory_info().rss
        with theirs:
            if not (pid := os.fork()):
                try:
                    for channel in (ours, self._engine, *(child.channel for child in self._children.values())):
                        if channel:
                            channel.close()
                    worker.run(theirs, vocabulary, job.source)
                except Exception:
                    traceback.print_exc()
                finally:
                    os._exit(1)
        self._unreaped[pid] = job.key
        self._children[job.key] = Child(job, psutil.Process(pid), inherited, ours)

    def _compiling(self) -> list[Child]:
        return [child for child in self._children.values() if child.channel]

    def _hand_over(self, child: Child) -> None:
        assert child.channel
        with child.channel:
            socket.send_fds(self._engine, [wire.frame(Connect(child.job.key))], [child.channel.fileno()])
        child.channel = None
        child.job.source = ""

    def _limit_time(self, elapsed: float) -> None:
        for child in self._compiling():
            child.seconds += elapsed
            if child.seconds > limits.COMPILE_SECONDS:
                self._end(child.job.key, "grammar", f"it takes more than {limits.COMPILE_SECONDS:g} s to compile.")
            elif child.seconds >= limits.SHORT_SECONDS and not child.job.long:
                self._make_long(child.job)

    def _make_long(self, job: Job) -> None:
        """Handles a compilation that has run for longer than SHORT_SECONDS.

        A slow compilation continues if a slot for long ones is free. Otherwise it is killed and queued again.
        """
        running = sum(child.job.long for child in self._compiling())
        waiting = [each for each in self._queued.values() if each.long]
        job.long = True
        if waiting or running >= limits.LONG_SLOTS:
            self._drop(job.key)
            self._queued[job.key] = job
            if len(waiting) >= limits.LONG_QUEUE:
                message = f"The server is busy: at most {limits.LONG_QUEUE} slow grammars wait to be compiled."
                self._end(max([*waiting, job], key=Job.order).key, "busy", message)

    def _limit_memory(self) -> None:
        grown = {key: child.grown_bytes for key, child in self._children.items()}
        for key in [child.job.key for child in self._compiling()]:
            if grown[key] > limits.COMPILE_BYTES:
                del grown[key]
                self._end(key, "grammar", f"it takes more than {limits.COMPILE_BYTES >> 20:,} MiB to compile.")
        while sum(grown.values()) > limits.TOTAL_BYTES:
            largest = max(grown, key=grown.__getitem__)
            del grown[largest]
            self._end(largest, "grammar", f"all grammars share {limits.TOTAL_BYTES >> 20:,} MiB, and it took the most.")

    def _reap(self) -> None:
        while self._unreaped and (ended := os.waitpid(-1, os.WNOHANG))[0]:
            key, status = self._unreaped.pop(ended[0]), os.waitstatus_to_exitcode(ended[1])
            if key not in self._children or self._children[key].process.pid != ended[0]:  # The host killed this worker.
                continue
            if -status in (signal.SIGSEGV, signal.SIGBUS):
                self._end(key, "grammar", f"it is nested too deeply for a stack of {limits.STACK_BYTES >> 20} MiB.")
            elif -status == signal.SIGABRT:  # Rust aborts when an allocation fails.
                self._end(key, "grammar", "it takes more memory than there is.")
            else:
                self._end(key, "engine", f"The grammar's process ended with status {status}. Send the request again.")

    def _end(self, key: int, fault: Fault, message: str) -> None:
        self._drop(key)
        self._engine.sendall(wire.frame(Ended(key, fault, message)))

    def _drop(self, key: int) -> None:
        self._queued.pop(key, None)
        if child := self._children.pop(key, None):
            if child.process.pid in self._unreaped:  # A reaped worker's id may belong to another process by now.
                os.kill(child.process.pid, signal.SIGKILL)
            if child.channel:
                child.channel.close()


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
