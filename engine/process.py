"""Runs the engine in a process of its own, so that HTTP never holds up the device and a crash spares the server."""

import contextlib
import gc
import os
import socket
import sys
import threading
import time
import traceback
from concurrent import futures
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from pagemill.engine.errors import KernelFault, StartupError
from pagemill.engine.ipc import wire
from pagemill.engine.ipc.pixels import SentImages
from pagemill.engine.ipc.process import end_with_parent

if TYPE_CHECKING:
    from pagemill.engine.engine import Engine

_sending = threading.Lock()  # The loss of a rank is reported from another thread.


def run(channel: socket.socket) -> None:
    began = time.perf_counter()
    gc.disable()  # Imports make many objects and little garbage, so collections would only slow them.
    from pagemill.engine.engine import Engine
    from pagemill.engine.start.startup import start_executor

    gc.freeze()
    gc.enable()
    imports = time.perf_counter() - began
    frames = wire.Frames(wire.Command)
    [start] = _receive(channel, frames, wait=True)
    assert isinstance(start, wire.Start)
    engine = Engine(start.options, start_executor(start.options, on_lost=partial(_fail, channel)))
    gc.freeze()  # A full garbage collection over torch's modules would stop every stream for tens of milliseconds.
    info = replace(engine.info, phases={"imports": imports, **engine.info.phases})
    _send(channel, wire.Ready(info, engine.stats()))
    engine.index_vocabulary()
    loading: dict[futures.Future[None], int] = {}  # This maps each load in progress to its adapter's id.
    images = SentImages()
    while True:
        for command in _receive(channel, frames, wait=not engine.busy and not loading):
            if isinstance(command, wire.Add):
                requests = list(map(images.with_pixels, command.whole()))
                images.note(requests)
                for request in requests:
                    engine.add(request)
            elif isinstance(command, wire.Abort):
                engine.abort(command.ids)
            elif isinstance(command, wire.ResetPrefixCache):
                engine.scheduler.reset_prefix_cache()
            elif isinstance(command, wire.LoadAdapter) and engine.adapters is not None:
                loading[engine.adapters.load(command.adapter)] = command.adapter.id
            elif isinstance(command, wire.UnloadAdapter) and engine.adapters is not None:
                engine.adapters.unload(command.id)
            elif isinstance(command, wire.Profile):
                _send(channel, _profile(engine, command.folder))
        if loading:
            for read in futures.wait(loading, 0 if engine.busy else 0.005).done:
                error = read.exception()
                _send(channel, wire.AdapterLoaded(loading.pop(read), None if error is None else str(error)))
        outputs = engine.step() if engine.busy else []
        _send(channel, wire.StepReport(outputs, engine.stats()))


def _send(channel: socket.socket, report: wire.Report) -> None:
    with _sending:
        channel.sendall(wire.frame(report))


def _fail(channel: socket.socket, cause: str, status: int = 1) -> None:
    with contextlib.suppress(OSError):
        _send(channel, wire.Failed(cause))
    os._exit(status)  # A broken device can hang an orderly exit.


def _receive(channel: socket.socket, frames: wire.Frames, wait: bool) -> list[wire.Command]:
    commands: list[wire.Command] = []
    while True:
        try:
            data = channel.recv(2**18, 0 if wait and not commands else socket.MSG_DONTWAIT)
        except BlockingIOError:
            return commands
        if not data:
            raise ConnectionResetError
        commands += frames.feed(data)


def _profile(engine: "Engine", folder: str | None) -> wire.Profiled:
    try:
        if folder is None:
            engine.start_profile()
            return wire.Profiled()
        return wire.Profiled(trace=str(engine.stop_profile(folder)))
    except (OSError, RuntimeError) as error:
        return wire.Profiled(error=str(error))


def main() -> None:
    end_with_parent()
    channel = socket.socket(fileno=int(sys.argv[1]))
    try:
        run(channel)
    except (BrokenPipeError, ConnectionResetError):
        return
    except KernelFault as error:
        _fail(channel, str(error), os.EX_TEMPFAIL)
    except StartupError as error:
        _fail(channel, str(error))
    except Exception as error:
        traceback.print_exc()
        _fail(channel, f"The engine failed with the {type(error).__name__} above.")


if __name__ == "__main__":
    main()
