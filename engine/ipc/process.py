"""Starts an engine's process, whose own side is `engine/process.py`."""

import socket
import subprocess
import sys

COMMAND = [sys.executable, "-P", "-m", "pagemill.engine.process"]  # -P keeps the working directory off the path


class EngineProcess:
    """The server's end. The child imports torch at once, and then waits for `wire.Start`.

    The channel is a socket pair: it has no name, so no other process can connect to it. On Linux the child dies with
    the thread that made it.
    """

    def __init__(self) -> None:
        self.channel, theirs = socket.socketpair()
        with theirs:
            command = [*COMMAND, str(theirs.fileno())]
            self.child = subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[theirs.fileno()])

    def close(self) -> int:
        """Kills the child, waits until the device's memory is free again, and gives the exit status."""
        self.child.kill()
        assert self.child.stdin
        self.child.stdin.close()
        return self.child.wait()
