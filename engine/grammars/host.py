"""The process that indexes the vocabulary once, forks a worker for each grammar, and holds workers to their limits.

It has one thread and runs no grammar, so it is safe to fork and always free to kill. A worker inherits the index.
"""

import contextlib
import ctypes
import gc
import os
import resource
import select
import signal
import socket
import sys
import time
import traceback
from dataclasses import dataclass
from pathlib import Path

import psutil
from llguidance import LLTokenizer

from pagemill.engine.grammars import limits, worker
from pagemill.engine.grammars.index import index_vocabulary
from pagemill.engine.grammars.protocol import Compile, Connect, Ended, ToHost
from pagemill.engine.ipc import wire
from pagemill.engine.ipc.messages import Fault

TICK = 0.1


@dataclass
class Child:
    key: int
    process: psutil.Process
    inherited_bytes: int
    channel: socket.socket | None  # the engine's end, which is kept here while the grammar compiles
    seconds: float = 0.0  # that it has compiled for
    paused: bool = False

    @property
    def grown_bytes(self) -> int:
        try:
            return max(self.process.memory_info().rss - self.inherited_bytes, 0)
        except psutil.NoSuchProcess:
            return 0


class Host:
    def __init__(self, engine: socket.socket, vocabulary: LLTokenizer | None, most_workers: int) -> None:
        self._engine, self._vocabulary, self._most_workers = engine, vocabulary, most_workers
        self._queued: dict[int, str] = {}
        self._children: dict[int, Child] = {}  # by key, oldest first
        self._unreaped: dict[int, int] = {}  # process id -> key

    def run(self) -> None:
        """Until the engine is gone."""
        frames, checked = wire.Frames(ToHost), time.monotonic()
        while True:
            compiling = {child.channel: child for child in self._children.values() if child.channel}
            readable = select.select([self._engine, *compiling], [], [], TICK if self._unreaped else None)[0]
            for channel in readable:
                if channel is not self._engine:
                    self._hand_over(compiling[channel])
            if self._engine in readable:
                if not (data := self._engine.recv(2**20)):
                    return
                for command in frames.feed(data):
                    self._obey(command)
            if (now := time.monotonic()) - checked >= TICK:
                self._reap()
                self._limit_time(min(now - checked, 2 * TICK))  # a machine that slept has compiled nothing
                self._limit_memory()
                checked = now
            self._start_queued()

    def _obey(self, command: ToHost) -> None:
        if isinstance(command, Compile):
            self._queued[command.key] = command.source
        else:
            self._queued.pop(command.key, None)
            self._kill(command.key)

    def _start_queued(self) -> None:
        """Small grammars first: they are the likeliest to be quick."""
        while self._queued and len(self._children) < self._most_workers:
            if sum(child.seconds < limits.SHORT_SECONDS for child in self._compiling()) >= limits.SHORT_SLOTS:
                return
            key = min(self._queued, key=lambda key: len(self._queued[key]))
            source = self._queued.pop(key)
            if self._vocabulary is None:
                self._end(key, "grammar", "this model has no tokenizer.")
                continue
            try:
                self._fork(key, source, self._vocabulary)
            except OSError as error:
                self._end(key, "busy", f"The server cannot start a process for the grammar ({error.strerror}).")

    def _fork(self, key: int, source: str, vocabulary: LLTokenizer) -> None:
        ours, theirs = socket.socketpair()
        inherited = psutil.Process().memory_info().rss
        with theirs:
            if not (pid := os.fork()):
                try:
                    for channel in (ours, self._engine, *(child.channel for child in self._children.values())):
                        if channel:
                            channel.close()
                    worker.run(theirs, vocabulary, source)
                except Exception:
                    traceback.print_exc()
                finally:
                    os._exit(1)
        self._unreaped[pid] = key
        self._children[key] = Child(key, psutil.Process(pid), inherited, ours)

    def _compiling(self) -> list[Child]:
        return [child for child in self._children.values() if child.channel]

    def _hand_over(self, child: Child) -> None:
        assert child.channel
        with child.channel:
            socket.send_fds(self._engine, [wire.frame(Connect(child.key))], [child.channel.fileno()])
        child.channel = None
        self._pause(child, False)  # it may have finished just as it was paused

    def _limit_time(self, elapsed: float) -> None:
        for child in self._compiling():
            child.seconds += 0 if child.paused else elapsed
            if child.seconds > limits.COMPILE_SECONDS:
                self._end(child.key, "grammar", f"it takes more than {limits.COMPILE_SECONDS:g} s to compile.")
        long = [child for child in self._compiling() if child.seconds >= limits.SHORT_SECONDS]
        for place, child in enumerate(long):
            if place < limits.LONG_SLOTS + limits.LONG_QUEUE:
                self._pause(child, place >= limits.LONG_SLOTS)
            else:
                message = f"The server is busy: at most {limits.LONG_QUEUE} slow grammars wait to be compiled."
                self._end(child.key, "busy", message)

    def _limit_memory(self) -> None:
        grown = {key: child.grown_bytes for key, child in self._children.items()}
        for child in self._compiling():
            if grown[child.key] > limits.COMPILE_BYTES:
                del grown[child.key]
                self._end(child.key, "grammar", f"it takes more than {limits.COMPILE_BYTES >> 20:,} MiB to compile.")
        while sum(grown.values()) > limits.TOTAL_BYTES:
            del grown[largest := max(grown, key=grown.__getitem__)]
            self._end(largest, "grammar", f"all grammars share {limits.TOTAL_BYTES >> 20:,} MiB, and it took the most.")

    def _reap(self) -> None:
        while self._unreaped and (ended := os.waitpid(-1, os.WNOHANG))[0]:
            key, status = self._unreaped.pop(ended[0]), os.waitstatus_to_exitcode(ended[1])
            if key not in self._children:
                continue
            if -status in (signal.SIGSEGV, signal.SIGBUS):
                self._end(key, "grammar", f"it is nested too deeply for a stack of {limits.STACK_BYTES >> 20} MiB.")
            elif -status == signal.SIGABRT:  # as Rust ends when it is refused memory
                self._end(key, "grammar", "it takes more memory than there is.")
            else:
                self._end(key, "engine", f"The grammar's process ended with status {status}. Send the request again.")

    def _pause(self, child: Child, paused: bool) -> None:
        if child.paused != paused:
            child.paused = paused
            os.kill(child.process.pid, signal.SIGSTOP if paused else signal.SIGCONT)

    def _end(self, key: int, fault: Fault, message: str) -> None:
        self._kill(key)
        self._engine.sendall(wire.frame(Ended(key, fault, message)))

    def _kill(self, key: int) -> None:
        if child := self._children.pop(key, None):
            if child.process.pid in self._unreaped:  # or the id may be another process's by now
                os.kill(child.process.pid, signal.SIGKILL)
            if child.channel:
                child.channel.close()


def main() -> None:
    descriptor, folder, size, most_workers = sys.argv[1:]
    engine = socket.socket(fileno=int(descriptor))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    vocabulary = index_vocabulary(Path(folder), int(size))
    gc.freeze()  # a collection in a worker would copy every page that holds an inherited object
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)  # parsing the tokenizer leaves as much freed memory as the index takes, and a fork costs by the page
    try:
        with contextlib.suppress(ConnectionError):
            Host(engine, vocabulary, int(most_workers)).run()
    except Exception:
        traceback.print_exc()
    os.killpg(os.getpid(), signal.SIGKILL)  # the host leads a group of its own, which holds only its workers


if __name__ == "__main__":
    main()
