"""Starts an engine's process, whose own side is `engine/process.py`, or that of one of its ranks."""

import ctypes
import os
import signal
import socket
import subprocess
import sys
import threading

COMMAND = [sys.executable, "-P", "-m", "pagemill.engine.process"]  # -P keeps the working directory off the path
PR_SET_PDEATHSIG = 1


class EngineProcess:
    """The server's end. The child imports torch at once, and then waits for `wire.Start`.

    The channel is a socket pair: it has no name, so no other process can connect to it. On Linux the child dies with
    the thread that made it.
    """

    def __init__(self, program: list[str] | None = None) -> None:
        self.channel, theirs = socket.socketpair()
        with theirs:
            command = [*(program or COMMAND), str(theirs.fileno())]
            self.child = subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[theirs.fileno()])

    def close(self) -> int:
        """Kills the child, waits until the device's memory is free again, and gives the exit status."""
        self.child.kill()
        assert self.child.stdin
        self.child.stdin.close()
        return self.child.wait()


def end_with_parent() -> None:
    """For the child: end with the parent, even in the middle of a step, and never before it."""
    for number in (signal.SIGINT, signal.SIGTERM):  # Ctrl-C reaches the whole group, while streams have yet to finish
        signal.signal(number, lambda *_: None)
    if sys.platform == "linux":  # this works even if the process is stopped, or stuck while holding the GIL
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
