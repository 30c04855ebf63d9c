"""`pagemill serve`. Slow imports are deferred until the engine process has started, so that the two overlap."""

import contextlib
import gc
import os
import resource
import signal
import sys

from pagemill.engine.errors import StartupError
from pagemill.engine.ipc.process import EngineProcess
from pagemill.server.flags import read_settings
from pagemill.server.logs import start_logging
from pagemill.server.transport.listener import listen


def main(argv: list[str]) -> int:
    settings, notices = read_settings(argv, os.environ)
    start_logging(settings, notices)
    # This handler applies during startup. Once the server runs, SIGTERM drains the open requests first.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    _raise_open_file_limit()
    if settings.ray_address and not settings.replicas:
        raise StartupError("--ray-address needs --replicas. Say how many engines to run.")
    if settings.replicas and settings.serves_adapters and settings.allow_runtime_lora_updating:
        raise StartupError("An adapter loaded at run time would reach one replica only. Name it in --lora-modules.")
    with listen(settings) as listener:
        if settings.replicas:
            from pagemill.server.cluster import launch

            launch.run(settings, listener)
        else:
            with contextlib.closing(EngineProcess()) as process:
                gc.disable()  # Imports make many objects and little garbage, so collections would only slow them.
                from pagemill.server.transport import hosting

                gc.freeze()
                gc.enable()
                hosting.run(settings, listener, process)
    return 0


def _raise_open_file_limit() -> None:
    """Each connection needs a file descriptor, and the usual soft limit is 1,024.

    macOS refuses an unlimited one, hence the second attempt.
    """
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in (hard, 10240):
        with contextlib.suppress(ValueError, OSError):
            return resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
