"""Runs a server on a free loopback port for the duration of a `with` block."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
from prometheus_client.parser import text_string_to_metric_families

from pagemill.benchmarks.errors import BenchError

STOP_SECONDS = 10
# These variables configure the user's own deployment. They would lock a benchmark out, or change its results.
DEPLOYMENT_VARIABLES = (
    *("PAGEMILL_API_KEY", "VLLM_API_KEY", "LLAMA_API_KEY"),
    *("PAGEMILL_SSL_CERTFILE", "PAGEMILL_SSL_KEYFILE", "PAGEMILL_CONFIG"),
)


@dataclass(frozen=True)
class Server:
    url: str
    pid: int

    def metrics(self) -> dict[str, float]:
        """Returns each sample of /metrics by name, summed over its labels."""
        totals: dict[str, float] = defaultdict(float)
        for family in text_string_to_metric_families(fetch_text(f"{self.url}/metrics")):
            for sample in family.samples:
                totals[sample.name] += sample.value
        return dict(totals)

    def live(self) -> dict[str, Any]:
        """Returns the data behind the live page: the engine's configuration in `info`, and its counters in `stats`."""
        return json.loads(fetch_text(f"{self.url}/live"))


def environment() -> dict[str, str]:
    """Returns the environment for a server that a benchmark starts."""
    return {name: value for name, value in os.environ.items() if name not in DEPLOYMENT_VARIABLES}


def serve(model: str, *flags: str) -> AbstractContextManager[Server]:
    """Runs `pagemill serve MODEL FLAGS`."""
    command = [sys.executable, "-m", "pagemill.server", "serve", model, *flags]
    return launch([*command, "--host", "127.0.0.1", "--port", "{port}"])


@contextmanager
def launch(command: Sequence[str], *, timeout: float = 900) -> Iterator[Server]:
    """Runs any server that answers /health. An argument `{port}` is replaced by the port that it must listen on."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    arguments = [str(port) if part == "{port}" else part for part in command]
    with tempfile.NamedTemporaryFile(prefix="pagemill-bench-", suffix=".log") as log:
        began = time.perf_counter()
        process = subprocess.Popen(arguments, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment())
        try:
            while not _healthy(url):
                if process.poll() is not None:
                    raise BenchError(f"The server exited with status {process.returncode}:\n{_tail(log.name)}")
                if time.perf_counter() - began > timeout:
                    raise BenchError(f"The server was not ready after {timeout:g} s:\n{_tail(log.name)}")
                time.sleep(0.1)
            yield Server(url, process.pid)
        finally:
            _stop(process)


def fetch_text(url: str) -> str:
    # Proxy variables are ignored, because a proxy cannot reach this machine's loopback.
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(url, timeout=30) as response:
            return response.read().decode()
    except OSError as error:
        raise BenchError(f"Cannot read {url}: {error}") from error


def _healthy(url: str) -> bool:
    try:
        fetch_text(f"{url}/health")
    except BenchError:
        return False
    return True


def _tail(path: str) -> str:
    return "\n".join(Path(path).read_text(errors="replace").splitlines()[-15:])


def _stop(process: subprocess.Popen[bytes]) -> None:
    """Stops the server and its children, since a leftover process would hold memory that the next server needs."""
    if process.poll() is not None:
        return
    children = psutil.Process(process.pid).children(recursive=True)
    process.terminate()
    try:
        process.wait(STOP_SECONDS)
    except subprocess.TimeoutExpired:
        pass
    finally:
        process.kill()
        process.wait()
        for child in children:
            with suppress(psutil.NoSuchProcess):
                child.kill()
