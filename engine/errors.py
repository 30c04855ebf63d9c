"""The exceptions that reach an operator or a client without a traceback."""

from typing import Literal

# Why a sequence failed. The message of a "grammar" fault continues the words "... cannot be enforced:".
Fault = Literal["request", "grammar", "busy", "engine"]


class StartupError(Exception):
    """The server cannot start. The message is one line with the cause and the remedy."""


class TooLittleMemory(StartupError):
    """The weights, or the pool, do not fit the device."""


class KernelFault(StartupError):
    """A kernel crashed the start. That is on record, so a new process will start without the kernel."""


class RequestError(Exception):
    """Ends one request, and no other."""

    def __init__(self, fault: Fault, message: str) -> None:
        super().__init__(message)
        self.fault = fault
