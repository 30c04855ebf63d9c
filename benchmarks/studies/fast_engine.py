"""`pagemill serve` over the real engine with its launches stubbed out, which makes tokens faster than any device."""

import runpy
import sys
from unittest import mock

from pagemill.engine import process
from pagemill.engine.ipc import process as spawning


def main() -> None:
    if sys.argv[1].isdecimal():  # the engine's process, with its end of the channel
        from pagemill.benchmarks.studies.host_time import make_engine
        from pagemill.kernels.triton.launch import intercepted

        with (
            mock.patch("pagemill.engine.engine.Engine", lambda options: make_engine(options.folder)),
            intercepted(lambda launch: None),
        ):
            process.main()
    else:
        with mock.patch.object(spawning, "COMMAND", [sys.executable, "-m", __spec__.name]):
            runpy.run_module("pagemill.server", run_name="__main__")


if __name__ == "__main__":
    main()
