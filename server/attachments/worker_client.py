"""The server's side of a request's worker process. A crash or a hang there fails only the file that caused it."""

import time
from typing import Any

from pagemill.engine.ipc import wire
from pagemill.engine.ipc.process import PYTHON_MODULE, ChildProcess
from pagemill.server.attachments import limits
from pagemill.server.attachments.hosts import WORKERS, check_thread
from pagemill.server.attachments.limits import Unusable
from pagemill.server.attachments.pages import Done, Job, Page, Pixels

COMMAND = [*PYTHON_MODULE, "pagemill.server.attachments.worker"]


class WorkerClient:
    """Starts the process for the first job, and again after a job that has ended it."""

    def __init__(self) -> None:
        self._process: ChildProcess | None = None
        self._deadline = time.monotonic() + limits.WORKER_SECONDS_IN_ALL

    def run(self, job: Job) -> list[Any]:
        """Returns the job's pages or pixels."""
        check_thread(WORKERS)
        try:
            return self._results(job)
        except TimeoutError:
            self.close()
            seconds = f"{limits.PAGE_SECONDS:g} s for a page, or {limits.WORKER_SECONDS_IN_ALL:g} s for a request"
            raise Unusable(f"reading it takes more than {seconds}") from None
        except (ConnectionError, EOFError):
            self.close()
            raise Unusable(f"it is damaged, or reading it takes more than {limits.WORKER_BYTES >> 30} GiB") from None

    def close(self) -> None:
        if self._process:
            self._process.close()
            self._process.channel.close()
        self._process = None

    def _results(self, job: Job) -> list[Page | Pixels]:
        seconds = self._seconds_for_page()
        self._process = self._process or ChildProcess(COMMAND, own_group=True)
        channel, frames = self._process.channel, wire.Frames(Page | Pixels | Done)
        channel.settimeout(seconds)
        channel.sendall(wire.frame(job))
        results: list[Page | Pixels] = []
        while data := channel.recv(2**20):
            for result in frames.feed(data):
                if not isinstance(result, Done):
                    results.append(result)
                elif result.error:
                    raise Unusable(result.error)
                else:
                    return results
            channel.settimeout(self._seconds_for_page())
        raise EOFError

    def _seconds_for_page(self) -> float:
        if (left := self._deadline - time.monotonic()) <= 0:
            raise TimeoutError
        return min(limits.PAGE_SECONDS, left)
