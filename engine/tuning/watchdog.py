"""Records that a kernel crashed the process or hung, so that the next start can go without it.

A record is a file that is not empty. Nothing is written until a fault happens, so an interrupted start leaves none.
"""

import faulthandler
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

import torch

from pagemill.engine.errors import KernelFault, StartupError

# After this long a hang is recorded, in case the operator kills the process. The record is emptied if the work ends.
SUSPECT_SECONDS = 30.0
# After this much longer, the process exits.
HUNG_SECONDS = 90.0


class StickyError(StartupError):
    """After an illegal memory access, every later CUDA call in the process fails too."""


def raise_if_sticky(device: torch.device, subject: str, failure: Exception) -> None:
    try:
        torch.get_device_module(device).synchronize(device)
    except RuntimeError:
        raise StickyError(f"The GPU faulted in {subject} ({cause(failure)}).") from None


def cause(error: BaseException) -> str:
    """Returns an error's reason in one line, without Triton's source listing or torch's advice."""
    while error.__cause__:
        error = error.__cause__
    lines = (getattr(error, "error_message", None) or str(error)).strip().splitlines()
    return f"{type(error).__name__}: {lines[0] if lines else ''}"


@contextmanager
def watched(subject: str, record: Path | None) -> Iterator[None]:
    """Writes `record` if the block raises a `StickyError`, crashes or hangs.

    `record` is None for the plain kernels, where a new start would have nothing to leave out.
    """
    remedy = "The next start goes without it." if record else "To go on slowly, pass --kernels torch."
    done, suspected, had_faulthandler = threading.Event(), threading.Event(), faulthandler.is_enabled()

    def exit_if_hung(file: TextIO) -> None:
        if done.wait(SUSPECT_SECONDS):
            return
        suspected.set()
        print(f"The GPU hung in {subject}.", file=file, flush=True)
        if not done.wait(HUNG_SECONDS):
            print(f"The GPU hung in {subject}. {remedy}", file=sys.stderr, flush=True)
            os._exit(os.EX_TEMPFAIL if record else 1)

    with open(record or os.devnull, "a") as file:
        watcher = threading.Thread(target=exit_if_hung, args=(file,), daemon=True)
        watcher.start()
        if record:
            faulthandler.enable(file)
        try:
            yield
        except StickyError as error:
            suspected.clear()
            print(error, file=file)
            error_type = KernelFault if record else StartupError
            raise error_type(f"{error} {remedy}") from None
        finally:
            done.set()
            watcher.join()
            faulthandler.disable()
            if had_faulthandler and sys.__stderr__:
                faulthandler.enable(sys.__stderr__)
            if record and suspected.is_set():
                file.truncate(0)
