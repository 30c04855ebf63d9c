"""The engine in a process of its own, so that HTTP never holds up the device and a crash spares the server."""

import contextlib
import ctypes
import gc
import os
import select
import signal
import socket
import sys
import threading
import time
import traceback
from concurrent import futures
from dataclasses import replace
from typing import TYPE_CHECKING

from pagemill.engine.errors import StartupError
from pagemill.engine.ipc import wire

if TYPE_CHECKING:
    from pagemill.engine.engine import Engine

PR_SET_PDEATHSIG = 1


def run(channel: socket.socket) -> None:
    began = time.perf_counter()
    from pagemill.engine.engine import Engine

    imports = time.perf_counter() - began
    frames = wire.Frames(wire.Command)
    while not (first := _receive(channel, frames, wait=True)):
        pass
    [start] = first
    assert isinstance(start, wire.Start)
    engine = Engine(start.options)
    gc.freeze()  # a full collection over torch's modules would stop every stream for tens of milliseconds
    info = replace(engine.info, phases={"imports": imports, **engine.info.phases})
    channel.sendall(wire.frame(wire.Ready(info, engine.stats())))
    engine.index_vocabulary()
    loading: dict[futures.Future[None], int] = {}  # adapters' ids
    while True:
        for command in _receive(channel, frames, wait=not engine.busy and not loading):
            if isinstance(command, wire.Add):
                for request in command.whole():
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
                channel.sendall(wire.frame(_profile(engine, command.folder)))
        for read in futures.wait(loading, 0 if engine.busy else 0.005).done if loading else ():
            error = read.exception()
            channel.sendall(wire.frame(wire.AdapterLoaded(loading.pop(read), None if error is None else str(error))))
        outputs = engine.step() if engine.busy else []
        channel.sendall(wire.frame(wire.StepReport(outputs, engine.stats())))


def _receive(channel: socket.socket, frames: wire.Frames, wait: bool) -> list[wire.Command]:
    commands: list[wire.Command] = []
    while select.select([channel], [], [], None if wait and not commands else 0)[0]:
        if not (data := channel.recv(2**18)):
            raise ConnectionResetError
        commands += frames.feed(data)
    return commands


def _profile(engine: "Engine", folder: str | None) -> wire.Profiled:
    try:
        if folder is None:
            engine.start_profile()
            return wire.Profiled()
        return wire.Profiled(trace=str(engine.stop_profile(folder)))
    except (OSError, RuntimeError) as error:
        return wire.Profiled(error=str(error))


def _follow_the_server() -> None:
    """End with the server, even in the middle of a step, and never before it."""
    for number in (signal.SIGINT, signal.SIGTERM):  # Ctrl-C reaches the whole group, while streams have yet to finish
        signal.signal(number, lambda *_: None)
    if sys.platform == "linux":  # this works even if the process is stopped, or stuck while holding the GIL
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)

    def wait_for_end_of_input() -> None:
        os.read(0, 1)
        os._exit(0)

    threading.Thread(target=wait_for_end_of_input, daemon=True).start()


def main() -> None:
    _follow_the_server()
    channel = socket.socket(fileno=int(sys.argv[1]))
    try:
        run(channel)
    except (BrokenPipeError, ConnectionResetError):
        return
    except StartupError as error:
        cause = str(error)
    except Exception as error:
        traceback.print_exc()
        cause = f"The engine failed with the {type(error).__name__} above."
    with contextlib.suppress(OSError):
        channel.sendall(wire.frame(wire.Failed(cause)))
    os._exit(1)  # a broken device can hang an orderly exit


if __name__ == "__main__":
    main()
