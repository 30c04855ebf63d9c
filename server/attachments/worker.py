"""The process that reads one request's PDF, TIFF, AVIF and HEIC files.

Their decoders are large native libraries, so a bad file can crash one, hang it or make it exhaust memory.
"""

import os
import resource
import socket
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import PIL.AvifImagePlugin
import pillow_heif

from pagemill.engine.ipc import wire
from pagemill.engine.ipc.process import end_with_parent
from pagemill.server.attachments import pdf, raster
from pagemill.server.attachments.limits import WORKER_BYTES, Unusable
from pagemill.server.attachments.pages import Done, Job, Page, Pixels

FORMATS = ("TIFF", "AVIF", "HEIF")
NICENESS = 5  # The engine gets the CPU before any file does.
THREADS = 4  # Each thread's stack counts towards the limit on memory.


def main(channel: socket.socket) -> None:
    end_with_parent()
    _confine()
    PIL.AvifImagePlugin.DEFAULT_MAX_THREADS = THREADS
    pillow_heif.register_heif_opener(decode_threads=THREADS)
    jobs = wire.Frames(Job)
    while data := channel.recv(2**20):
        for job in jobs.feed(data):
            done = Done()
            try:
                for result in _results(job):
                    channel.sendall(wire.frame(result))
            except Unusable as error:
                done = Done(str(error))
            channel.sendall(wire.frame(done))


def _confine() -> None:
    os.nice(NICENESS)
    # The decoders' warnings may quote a file, which must not reach the server's log.
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # macOS supports neither of these. On Linux, this process is the first to be ended if memory runs out.
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_DATA, (WORKER_BYTES, WORKER_BYTES))
        Path("/proc/self/oom_score_adj").write_text("1000")


def _results(job: Job) -> Iterable[Page | Pixels]:
    if job.is_pdf:
        return pdf.render(job.content, job.pages) if job.pages else pdf.list_pages(job.content)
    return raster.render(job.content, FORMATS, job.pages) if job.pages else raster.list_pages(job.content, FORMATS)


if __name__ == "__main__":
    main(socket.socket(fileno=int(sys.argv[1])))
