"""The exceptions that reach an operator or a client without a traceback."""

from typing import Literal

# The kinds of cause for a failed sequence. A "grammar" fault's message completes "... cannot be enforced:".
Fault = Literal["request", "grammar", "busy", "engine"]


class StartupError(Exception):
    """The server cannot start. The message is one line with the cause and the remedy."""


class TooLittleMemory(StartupError):
    """The weights, or the pool, do not fit the device."""


class KernelFault(StartupError):
    """A kernel crashed during startup. The crash is recorded on disk, so a new process starts without that kernel."""


class RequestError(Exception):
    """An error that ends one request, and affects no other."""

    def __init__(self, fault: Fault, message: str) -> None:
        super().__init__(message)
        self.fault = fault
