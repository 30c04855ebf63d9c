"""Runs checks in a process of their own.

A bad address in a kernel causes a sticky CUDA error, and a kernel may hang. Either way a new process goes on with the
next check, so that one run shows every fault.
"""

import sys
import traceback
from collections.abc import Iterator
from multiprocessing.connection import Connection

import torch

from pagemill.engine.check.context import Check, CheckContext
from pagemill.engine.check.findings import Finding
from pagemill.engine.errors import TooLittleMemory
from pagemill.engine.ipc.process import PYTHON_MODULE, ChildProcess, end_with_parent
from pagemill.engine.tuning.watchdog import cause

# A check counts as hung after this many seconds of silence. The longest is a start that compiles every kernel.
PATIENCE = 480.0


def run_isolated(
    context: CheckContext, checks: list[Check], patience: float = PATIENCE
) -> Iterator[tuple[Check, Finding]]:
    left = list(checks)
    while left:
        process = ChildProcess([*PYTHON_MODULE, "pagemill.engine.check.worker"])
        ours = Connection(process.channel.detach())
        try:
            ours.send((context, left))
            while left:
                if not ours.poll(patience):
                    yield left.pop(0), Finding("the check itself", "FAILED", note=f"silent for {patience:.0f} seconds")
                    break
                message = ours.recv()
                if isinstance(message, Finding):
                    yield left[0], message
                else:
                    left.pop(0)
                    if not message:
                        break
        except (EOFError, ConnectionError):
            yield left.pop(0), Finding("the check itself", "FAILED", note=f"its process ended ({process.close()})")
        finally:
            process.close()


def run_checks(parent: Connection) -> None:
    """Sends each check's findings, and then whether this process can run the next check."""
    context, checks = parent.recv()
    if context.device.type == "cuda":
        # torch's idle threads spin, which would slow the launches that are timed.
        torch.set_num_threads(1)
    for check in checks:
        try:
            for finding in check(context):
                parent.send(finding)
            if context.device.type == "cuda":
                torch.cuda.synchronize()
                torch.cuda.empty_cache()
        except Exception as error:
            if isinstance(error, TooLittleMemory | torch.OutOfMemoryError):
                parent.send(Finding("the check itself", "skipped", note=cause(error)))
            else:
                traceback.print_exc()
                parent.send(Finding("the check itself", "FAILED", note=cause(error)))
            parent.send(False)
            return
        parent.send(True)


if __name__ == "__main__":
    end_with_parent()
    run_checks(Connection(int(sys.argv[1])))
