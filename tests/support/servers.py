"""Starts `pagemill serve` on loopback for a test: `with serve(folder, "--flag", 1) as server: server.http.get(...)`."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import psutil

COMMAND = [sys.executable, "-m", "pagemill.server"]
DEFAULTS = {"--served-model-name": "m", "--dtype": "float32", "--kv-cache-memory-bytes": "64MiB", "--seed": "0"}


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not (result := condition()) and time.monotonic() < deadline:
        time.sleep(0.02)
    return result


class Server:
    """`url` has no /v1. The model's name is "m"."""

    def __init__(self, process, url, log):
        self.process, self.url, self.log = process, url, log
        self.http = httpx.Client(base_url=url, timeout=120, trust_env=False, limits=httpx.Limits(max_connections=None))

    def post(self, route, **body):
        return self.http.post(route, content=json.dumps(body), headers={"content-type": "application/json"})

    def ok(self, route, **body):
        reply = self.post(route, **body)
        assert reply.status_code == 200, reply.text
        return reply.json()

    def events(self, route, **body):
        """The events of a streamed reply, which must end with [DONE]. Closing the generator hangs up."""
        with self.http.stream("POST", route, json={"stream": True, **body}) as reply:
            assert reply.status_code == 200, reply.read()
            for line in reply.iter_lines():
                if line == "data: [DONE]":
                    return
                if line.startswith("data: "):
                    yield json.loads(line[6:])
        raise AssertionError("the stream ended without [DONE]")

    def healthy(self):
        return self.http.get("/health").status_code == 200

    def metric(self, name):
        values = re.findall(rf"^{re.escape(name)}\{{.*\}} (\S+)$", self.http.get("/metrics").text, re.M)
        assert values, f"no metric {name}"
        return sum(map(float, values))

    def idle(self):
        return self.metric("vllm:num_requests_running") + self.metric("vllm:num_requests_waiting") == 0

    def engine(self):
        [child] = psutil.Process(self.process.pid).children()
        return child


@contextlib.contextmanager
def serve(model, *flags, env=None):
    flags = [str(flag) for flag in flags]
    defaults = [word for pair in DEFAULTS.items() if pair[0] not in flags for word in pair]
    command = [*COMMAND, "serve", str(model), "--host", "127.0.0.1", "--port", "0", *defaults, *flags]
    clean = {name: value for name, value in os.environ.items() if not name.startswith("PAGEMILL_")}
    with tempfile.NamedTemporaryFile("w") as out:
        log = Path(out.name)
        process = subprocess.Popen(command, stdout=out, stderr=out, start_new_session=True, env=clean | (env or {}))

        def announced():
            return re.search(r"Serving .* at (https?://\S+)\n", log.read_text())

        try:
            eventually(lambda: announced() or process.poll() is not None, 300)
            assert announced(), "the server did not start:\n" + log.read_text()[-3000:]
            server = Server(process, announced()[1], log)
            with contextlib.closing(server.http):
                yield server
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
