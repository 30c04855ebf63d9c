"""The server as a process, with a real engine. Every signal goes to a process that the test started."""

import contextlib
import gzip
import json
import re
import shutil
import signal
import socket
import ssl
import subprocess
import sys
import time
import uuid
from pathlib import Path

import httpx
import psutil
import pytest
from checkpoints import checkpoint
from prometheus_client.parser import text_string_to_metric_families
from scripted import CHAT, HELLO, tool
from servers import COMMAND, eventually, serve

from pagemill.engine.checkpoint import hub
from pagemill.engine.checkpoint.downloads import HubRefused
from pagemill.server import model as server_model
from pagemill.server.cli import main
from pagemill.server.settings import Settings

COMPLETIONS = "/v1/completions"
ENDLESS = {"prompt": [5, 6], "max_tokens": 30000, "ignore_eos": True}
SHORT = {"prompt": [5, 6, 7], "max_tokens": 4, "ignore_eos": True, "temperature": 0, "return_token_ids": True}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    flags = ["--profile-dir", tmp_path_factory.mktemp("traces") / "new", "--served-model-name", 'a "name"', "alias"]
    with serve(checkpoint("hybrid"), *flags, env={"PAGEMILL_API_KEY": "sesame"}) as server:
        server.http.headers["authorization"] = "Bearer sesame"
        yield server


def failure(*arguments):
    result = subprocess.run([*COMMAND, "serve", *map(str, arguments)], capture_output=True, text=True, timeout=120)
    assert result.returncode == 1 and "Traceback" not in result.stderr, result.stderr
    return result.stderr.splitlines()[-1]


@contextlib.contextmanager
def open_call(server, body):
    """Disconnects when the block ends. Yields the request's id, since the log also has the lines of other tests."""
    request_id, text = uuid.uuid4().hex, json.dumps(body)
    head = f"POST {COMPLETIONS} HTTP/1.1\r\nhost: a\r\nauthorization: Bearer sesame\r\nx-request-id: {request_id}\r\n"
    with socket.create_connection((server.http.base_url.host, server.http.base_url.port)) as client:
        client.sendall(f"{head}content-length: {len(text)}\r\n\r\n{text}".encode())
        yield request_id


def test_the_start_is_announced_and_the_key_is_not(server):
    server.ok(COMPLETIONS, prompt="a private prompt", max_tokens=1, ignore_eos=True)
    assert eventually(lambda: f"POST {COMPLETIONS} 200" in server.log.read_text())
    log = server.log.read_text()
    assert all(word in log for word in ("Version  pagemill 0.", "Weights", "Pool", "Slots", "Context", "auto (mtp)"))
    assert re.search(r"200 [\d.]+ s prompt=\d+ cached=0 output=1 finish=length\n", log)
    assert "sesame" not in log and "private" not in log


def test_the_key_guards_all_but_health_metrics_and_the_page(server):
    paths = ["/health", "/ping", "/metrics", "/", "/live", "/v1/models", "/start_profile", "/reset_prefix_cache"]
    replies = [server.http.get(path, headers={"authorization": ""}) for path in paths]
    assert [reply.status_code for reply in replies] == [200] * 4 + [401] * 4


def test_the_version_is_the_one_announced(server):
    assert f"pagemill {server.http.get('/version').json()['version']}\n" in server.log.read_text()


def test_the_prefix_cache_can_be_emptied(server):
    def cached():
        return server.ok(COMPLETIONS, prompt=[7] * 150, max_tokens=1)["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert max(cached() for _ in range(3)) >= 128
    assert server.ok("/reset_prefix_cache") == {"success": True} and cached() == 0


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "field, value",
    [
        ("tools", [tool("a", strict=True, x={"type": "array", "uniqueItems": True})]),
        ("response_format", {"type": "json_schema", "json_schema": {"schema": {"type": "thing"}}}),
        ("response_format", {"type": "json_schema", "json_schema": {"schema": {"$ref": "#/absent"}}}),
        ("structured_outputs", {"json": {"type": "integer", "minimum": 2, "maximum": 1}}),
        ("structured_outputs", {"regex": "("}),
        ("structured_outputs", {"grammar": "root ::= absent"}),
    ],
)
def test_a_grammar_that_does_not_compile_gets_a_400_that_names_its_field(server, field, value, stream):
    reply = server.post(CHAT, messages=HELLO, stream=stream, **{field: value})
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, field)


def test_a_hang_up_stops_a_compilation(server):
    body = {"prompt": "a", "stream": True, "structured_outputs": {"regex": "a?" * 100_000}}
    assert len(list(server.events(COMPLETIONS, prompt="a", structured_outputs={"choice": ["b"]}))) >= 1
    [host] = server.engine().children()
    cached = set(host.children())
    with open_call(server, body):
        [worker] = eventually(lambda: set(host.children()) - cached)
    assert eventually(lambda: not worker.is_running(), 5) and eventually(server.idle)


def test_metrics_count_what_was_served(server):
    names = ["prompt_tokens_total", "generation_tokens_total", "time_to_first_token_seconds_count"]
    before = [server.metric(f"vllm:{name}") for name in names]
    server.ok(COMPLETIONS, **SHORT, n=2)
    assert [server.metric(f"vllm:{name}") - old for name, old in zip(names, before)] == [3, 8, 2]
    families = list(text_string_to_metric_families(server.http.get("/metrics").text))
    assert {sample.labels["model_name"] for family in families for sample in family.samples} == {'a "name"'}
    page = (Path(__file__).parents[2] / "docs/operations.md").read_text()
    assert [family.name for family in families if family.name not in page] == []


def test_every_panel_of_vllms_dashboard_has_its_series_and_the_phases_add_up(server):
    def total(name):
        return server.metric(f"vllm:{name}_seconds_sum")

    server.ok(COMPLETIONS, **SHORT)
    histograms = """e2e_request_latency_seconds inter_token_latency_seconds time_to_first_token_seconds
        request_time_per_output_token_seconds request_queue_time_seconds request_prefill_time_seconds
        request_decode_time_seconds request_prompt_tokens request_generation_tokens request_max_num_generation_tokens"""
    for name in histograms.split():
        assert all(server.metric(f"vllm:{name}_{part}") > 0 for part in ("bucket", "sum", "count")), name
    for name in ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc", "request_success_total"):
        assert server.metric(f"vllm:{name}") >= 0
    phases = sum(total(f"request_{phase}_time") for phase in ("queue", "prefill", "decode"))
    assert phases == pytest.approx(total("e2e_request_latency"))


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_blocks_whether_it_streams_or_not(server, stream):
    def freed():
        return server.idle() and server.metric("vllm:kv_cache_usage_perc") == 0

    assert eventually(freed)
    before = server.metric("vllm:iteration_tokens_total_sum")
    with open_call(server, ENDLESS | {"stream": stream}) as request_id:
        assert eventually(lambda: server.metric("vllm:kv_cache_usage_perc") > 0)
    line = eventually(lambda: re.search(rf"{request_id} .*\n", server.log.read_text()))
    assert line and re.search(r" 499 .* output=\d+ finish=abort", line[0])
    assert eventually(freed)
    # Without an abort, the reply would run until it filled this context.
    context = server.http.get("/v1/models").json()["data"][0]["max_model_len"]
    assert 0 < server.metric("vllm:iteration_tokens_total_sum") - before < context / 2


def test_a_trace_is_written(server):
    assert server.post("/stop_profile").status_code == 409
    assert [server.post("/start_profile").status_code for _ in range(2)] == [200, 409]
    server.ok(COMPLETIONS, **SHORT)
    assert json.loads(gzip.decompress(Path(server.ok("/stop_profile")["trace"]).read_bytes()))["traceEvents"]


def test_a_killed_engine_ends_its_streams_and_is_replaced(server):
    answer = server.ok(COMPLETIONS, **SHORT)["choices"][0]["token_ids"]
    steps = server.metric("pagemill:steps_total")
    stream = server.events(COMPLETIONS, **ENDLESS)
    next(stream)
    server.engine().kill()
    assert list(stream)[-1]["error"]["code"] == "engine_lost" and not server.healthy()
    assert eventually(server.healthy, 120)
    assert server.ok(COMPLETIONS, **SHORT)["choices"][0]["token_ids"] == answer
    assert server.metric("pagemill:engine_restarts_total") == 1 and server.metric("pagemill:steps_total") > steps


def test_sigterm_lets_streams_finish_and_a_second_signal_does_not():
    with serve(checkpoint("llama"), "--shutdown-timeout", 100) as server:
        short = server.events(COMPLETIONS, **ENDLESS | {"max_tokens": 200})
        endless = server.events(COMPLETIONS, **ENDLESS)
        next(endless), next(short)
        silent = socket.create_connection(("127.0.0.1", server.http.base_url.port))
        silent.sendall(b"POST /v1/completions HTTP/1.1\r\nhost: localhost\r\ncontent-length: 9\r\n\r\n{")
        assert server.healthy()
        engine = server.engine()
        # A service manager sends the signal to every process of the service.
        for process in (engine, server.process):
            process.send_signal(signal.SIGTERM)
        assert list(short)[-1]["choices"][0]["finish_reason"] == "length"
        server.process.send_signal(signal.SIGINT)
        assert list(endless)[-1]["error"]["code"] == "shutting_down"
        assert server.process.wait(30) == 0 and not engine.is_running()
        assert "Traceback" not in server.log.read_text()
        silent.close()


def test_repeated_deaths_end_the_server_with_one_line():
    with serve(checkpoint("llama")) as server:
        deadline = time.monotonic() + 60
        while server.process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(psutil.NoSuchProcess, ValueError):
                server.engine().kill()
            time.sleep(0.05)
        log = server.log.read_text()
        assert server.process.returncode == 1 and "Traceback" not in log
        assert log.count("Starting a new one") == 4 and log.splitlines()[-1].startswith("pagemill: Giving up after 5")


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_tls_and_an_engine_that_does_not_outlive_its_server(tmp_path):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(["openssl", *request.split(), "-out", cert, "-keyout", key], check=True, capture_output=True)
    with serve(checkpoint("llama"), "--ssl-certfile", cert, "--ssl-keyfile", key) as server:
        reply = httpx.post(
            server.url + "/start_profile", verify=ssl.create_default_context(cafile=cert), trust_env=False
        )
        assert server.url.startswith("https://") and "--profile-dir" in reply.json()["error"]["message"]
        engine = server.engine()
        server.process.kill()
        assert eventually(lambda: not engine.is_running() or engine.status() == psutil.STATUS_ZOMBIE)


def test_a_busy_port_is_one_line():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "is in use" in failure(checkpoint("llama"), "--port", taken.getsockname()[1])


def test_a_wrong_folder_is_one_line(tmp_path):
    assert "config.json" in failure(tmp_path, "--port", 0)


def test_the_engines_own_refusal_is_one_line():
    assert "--kv-cache-memory-bytes" in failure(checkpoint("hybrid"), "--port", 0, "--kv-cache-memory-bytes", 1000)


def test_the_server_process_imports_no_torch():
    code = (
        "import sys, pagemill.server.serve, pagemill.server.batch.cli; from pagemill.server.transport import hosting;"
        f"hosting.create_app(hosting.Settings(model={str(checkpoint('hybrid'))!r})); sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_an_unknown_command_lists_the_known(capsys):
    assert main(["sevre"]) == 2 and "serve, chat, run-batch, bench, plan, check" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "gpu", "served"),
    [
        ({"fallback_model": "small"}, False, "small"),
        ({"fallback_model": "small", "device": "cpu"}, True, "small"),
        ({"fallback_model": "small"}, True, "refused Qwen/Qwen3.5-4B"),
        ({"fallback_model": "small", "model": "Qwen/named"}, False, "refused Qwen/named"),
        ({}, False, "refused Qwen/Qwen3.5-0.8B"),
    ],
)
def test_the_fallback_is_only_for_the_default_model_on_a_cpu(monkeypatch, flags, gpu, served):
    def fetch(model, *_, **__):
        if model.startswith("Qwen/"):
            raise HubRefused(f"refused {model}")
        return Path(model)

    monkeypatch.setattr(hub, "fetch", fetch)
    monkeypatch.setattr(server_model, "nvidia_present", lambda: gpu)
    try:
        outcome = server_model.find_model(Settings(**flags))[0]
    except HubRefused as error:
        outcome = str(error)
    assert outcome == served


def test_the_first_line_comes_before_the_imports():
    code = "import sys; sys.modules['pydantic'] = None; from pagemill.server.cli import main; main(['serve'])"
    lines = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr.splitlines()
    assert lines[0].startswith("Starting pagemill") and "pydantic" in lines[-1]
