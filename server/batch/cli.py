"""The command line of `pagemill run-batch`, and its main loop."""

import argparse
import asyncio
import contextlib
import gc
import os
import signal
import sys
from functools import partial
from pathlib import Path

import uvloop

from pagemill.engine.errors import StartupError
from pagemill.engine.ipc.process import EngineProcess
from pagemill.engine.progress import Progress
from pagemill.server.api.router import BODY_PATHS
from pagemill.server.app import create_app
from pagemill.server.batch.records import RecordFile, weights_of
from pagemill.server.batch.requests import RequestFile
from pagemill.server.batch.runner import Runner
from pagemill.server.flags import read_settings
from pagemill.server.logs import start_logging
from pagemill.server.logs.start import announce
from pagemill.server.settings import Settings
from pagemill.server.transport.middleware import guarded

# Two lines per slot are in flight, plus this many, so that the scheduler always has a queue to choose from.
SPARE_LINES = 32
NO_CLIENTS = {"api_key": [], "root_path": "", "disable_uvicorn_access_log": True}


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        "pagemill run-batch",
        "%(prog)s -i IN -o OUT --model MODEL [flags]",
        "Answers a file of requests in OpenAI's batch format. Run it again to go on after an interruption.",
        "The other flags are those of pagemill serve --help.",
        allow_abbrev=False,
    )
    for short, name, text in (("-i", "input", "one request to a line"), ("-o", "output", "one record for each")):
        parser.add_argument(short, f"--{name}-file", f"--{name}_file", type=Path, required=True, help=text)
    files, flags = parser.parse_known_args(argv)
    settings, notices = read_settings(flags, os.environ)
    if (settings.replicas or 1) > 1:
        raise StartupError("run-batch runs one engine. For more GPUs, split the file and start a run on each.")
    start_logging(settings, notices)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))

    model = os.path.realpath(settings.model) if settings.model and os.path.isdir(settings.model) else settings.model
    requests = RequestFile(files.input_file, model or "", settings.max_body_bytes)
    requests.check()
    try:
        if files.output_file.exists() and files.output_file.samefile(files.input_file):
            raise StartupError(f"-i and -o name the same file, {files.input_file}. Give -o another name.")
        with contextlib.closing(RecordFile(files.output_file, requests)) as records:
            if stopped_by := _run(settings, requests, records):
                print(f"{_summary(records)} Run the same command to go on.", file=sys.stderr)
                return 128 + stopped_by
            records.compact()
    except OSError as error:
        advice = "Fix that, and run the same command to go on."
        raise StartupError(f"{files.output_file} cannot be written: {error.strerror}. {advice}") from None
    print(_summary(records), file=sys.stderr)
    return 0


def _run(settings: Settings, requests: RequestFile, records: RecordFile) -> int | None:
    """Answers the pending lines. Returns the number of the signal that interrupted the run, if one did."""

    async def answer() -> int | None:
        await link.start(process)
        identify = partial(weights, link.info.dtype)
        records.check_weights(identify)
        announce(link.info, app.state.text, app.state.names.adapters)
        records.compact()
        gc.freeze()
        with Progress(records.total, "lines", records.done) as bar:
            runner = Runner(gate, lambda: link.engine.ready, records, bar.update, identify)
            work = asyncio.create_task(runner.run(requests, 2 * link.info.max_num_seqs + SPARE_LINES))
            signals: asyncio.Queue[int] = asyncio.Queue()
            for number in (signal.SIGINT, signal.SIGTERM):
                asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
            ends = {work, link.engine.task, asyncio.create_task(signals.get())}
            ended, _ = await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
            for task in ends:
                task.cancel()
            await asyncio.wait(ends)
            return max((task.result() or 0 for task in ended), default=None)

    if records.done == records.total and not records.earlier_weights:
        return None
    with contextlib.closing(EngineProcess()) as process:
        app = create_app(settings)
        link, gate = app.state.link, guarded(app, settings.model_copy(update=NO_CLIENTS), BODY_PATHS)
        weights = partial(weights_of, link.engine.options, app.state.names, link.engine.checkpoint)
        records.check_weights(partial(weights, settings.dtype))
        # For a finished file, the engine is started only to learn what the dtype "auto" means on this device.
        dtypes = {earlier.dtype for earlier in records.earlier_weights}
        if records.done == records.total and dtypes <= {settings.dtype.replace("auto", "bfloat16")}:
            return None
        return uvloop.run(answer())


def _summary(records: RecordFile) -> str:
    failures = f' {records.failed:,} failed: see their "error".' if records.failed else ""
    cut = f" {records.cut:,} reached the token limit, and were cut short." if records.cut else ""
    return f"{records.done:,} of {records.total:,} lines have their records in {records.path}.{failures}{cut}"
