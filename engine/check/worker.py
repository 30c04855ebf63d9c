"""Runs checks in a process of their own.

A bad address in a kernel causes a sticky CUDA error, and a kernel may hang. Either way a new process goes on with the
next check, so that one run shows every fault.
"""

import multiprocessing
import traceback
from collections.abc import Iterator
from multiprocessing.connection import Connection

import torch

from pagemill.engine.check.context import Check, CheckContext
from pagemill.engine.check.findings import Finding
from pagemill.engine.errors import TooLittleMemory
from pagemill.engine.tuning.watchdog import cause

# A check counts as hung after this many seconds of silence. The longest is a start that compiles every kernel.
PATIENCE = 480.0


def run_isolated(
    context: CheckContext, checks: list[Check], patience: float = PATIENCE
) -> Iterator[tuple[Check, Finding]]:
    spawn, left = multiprocessing.get_context("spawn"), list(checks)
    while left:
        ours, theirs = spawn.Pipe(duplex=False)
        process = spawn.Process(target=_work, args=(context, list(left), theirs), daemon=True)
        process.start()
        theirs.close()
        try:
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
        except EOFError:
            process.join(10)
            yield left.pop(0), Finding("the check itself", "FAILED", note=f"its process ended ({process.exitcode})")
        finally:
            process.kill()
            process.join()


def _work(context: CheckContext, checks: list[Check], parent: Connection) -> None:
    """Sends each check's findings, and then whether this process can run the next check."""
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
