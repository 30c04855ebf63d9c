"""Starts and ends pagemill's child processes: the engine, its other ranks, the grammar host and other workers."""

import contextlib
import ctypes
import os
import signal
import socket
import subprocess
import sys
import threading

PYTHON_MODULE = (sys.executable, "-P", "-m")  # The flag -P keeps the working directory off the import path.
COMMAND = [*PYTHON_MODULE, "pagemill.engine.process"]
PR_SET_PDEATHSIG = 1


class ChildProcess:
    """Runs `command`, with the child's end of `channel` as a descriptor in its last argument.

    The channel is a socket pair, which has no name, so no other process can connect to it. With `own_group`, Ctrl-C
    does not reach the child, and `close` also kills the processes that it has forked.
    """

    def __init__(self, command: list[str], own_group: bool = False) -> None:
        self._own_group, self._parent = own_group, os.getpid()
        self.channel, theirs = socket.socketpair()
        with theirs:
            descriptor = theirs.fileno()
            self.child = subprocess.Popen(
                [*command, str(descriptor)], stdin=subprocess.PIPE, pass_fds=[descriptor], start_new_session=own_group
            )

    def close(self) -> int:
        """Kills the child, waits until it has freed its device memory, and returns its exit status."""
        if os.getpid() != self._parent:  # A fork of a program that uses `LLM` must leave that program's children alone.
            return 0
        if self._own_group:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.child.pid, signal.SIGKILL)
        self.child.kill()
        assert self.child.stdin
        self.child.stdin.close()
        return self.child.wait()


class EngineProcess(ChildProcess):
    """The child runs `engine/process.py`. It imports torch at once, and then waits for `wire.Start`."""

    def __init__(self) -> None:
        super().__init__(COMMAND)


def end_with_parent() -> None:
    """A child calls this to end with its parent, even in the middle of a step, and never before it.

    On Linux, the child then dies with the thread that started it.
    """
    # Ctrl-C reaches the whole process group, but the server still needs the child to finish its streams.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    if sys.platform == "linux":  # This works even if the process is stopped, or stuck while holding the GIL.
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)

    def wait_for_end_of_input() -> None:
        os.read(0, 1)
        os._exit(0)

    threading.Thread(target=wait_for_end_of_input, daemon=True).start()


def cause_of(status: int, who: str = "The engine") -> str:
    if status == -signal.SIGKILL:
        return f"{who} was killed, perhaps for want of memory (see --kv-cache-memory-bytes and --quantization)."
    if status < 0:
        return f"{who} died of signal {-status} ({signal.strsignal(-status)})."
    return f"{who} exited with status {status}; its own message is above."
