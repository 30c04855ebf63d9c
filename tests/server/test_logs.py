"""The start's summary, each request's line, and the throughput."""

import asyncio
import dataclasses
import logging

import pytest
from checkpoints import checkpoint
from fastapi.testclient import TestClient
from scripted import CHAT, COMPLETIONS, HELLO, Api, text_of
from seeing import spec

from pagemill.engine.ipc.messages import EngineInfo
from pagemill.scheduler.plan import EngineStats
from pagemill.server.api.router import BODY_PATHS
from pagemill.server.attachments.images import ImageReader
from pagemill.server.errors import ApiError
from pagemill.server.logs import requests, throughput
from pagemill.server.logs.start import announce
from pagemill.server.metrics import Metrics
from pagemill.server.settings import Settings
from pagemill.server.text import load_text
from pagemill.server.transport.middleware import guarded

INFO = EngineInfo("cpu", "cpu", "float32", "torch", "mtp", 100, 1, 10, 1, 64, 0, 4096, 4, 64, 1.0)


@pytest.fixture
def lines(caplog):
    caplog.set_level(logging.INFO, "pagemill")
    return lambda: [record.getMessage() for record in caplog.records if record.name == "pagemill"]


def gated(**flags):
    api = Api(text_of("hybrid"))
    api.http = TestClient(guarded(api.http.app, Settings(**flags), BODY_PATHS))
    return api


@pytest.mark.parametrize("stream", [False, True])
def test_a_line_has_the_tokens_and_finish_reasons_that_the_client_got(lines, stream):
    api = gated()
    api.recite("secret words")
    usage = api.ok(COMPLETIONS, prompt="secret", max_tokens=99)["usage"]
    api.post(COMPLETIONS, prompt=[1, 2, 3], max_tokens=2, n=2, stream=stream)
    first, second = lines()
    assert first.endswith(
        f" s prompt={usage['prompt_tokens']} cached=1 output={usage['completion_tokens']} finish=stop"
    )
    assert second.endswith(" s prompt=3 cached=1 output=4 finish=length:2") and "secret" not in first


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"top_p": 2}, 'param=top_p error="Input should be less than or equal to 1"'),
        ({"model": "secret"}, 'code=model_not_found param=model error="The model * is not served here"'),
        ({"model": "a' secret \"b' secret"}, 'error="The model"'),
        ({"model": "it's secret"}, "code=model_not_found"),
        ({"logit_bias": {"secret": 1}}, "param=logit_bias "),
        ({"messages": [{"role": "secret", "content": "secret"}]}, 'param=messages[0] error="Input is none of the'),
        ({"messages": [{"role": "user", "content": [{"type": "secret"}]}]}, "type * cannot be read here"),
        ({"messages": [{"role": "user", "content": "secret " * 9999}]}, "code=context_length_exceeded"),
    ],
)
def test_a_refusal_has_its_cause_and_none_of_the_clients_words(lines, fields, cause):
    status = gated().post(CHAT, **{"messages": HELLO} | fields).status_code
    (line,) = lines()
    assert status >= 400 and f" {status} " in line and cause in line and "secret" not in line


def test_a_refusal_at_the_gate_has_its_cause(lines):
    gated(api_key=["sesame"]).post(CHAT, messages=HELLO)
    assert lines()[0].endswith('code=invalid_api_key error="The API key is missing or wrong"')


def test_what_a_template_or_a_grammar_says_is_left_out():
    outcome = requests.begin()
    requests.note_error(ApiError(400, "The chat template refused the conversation: secret", "messages"))
    assert outcome.cause == 'param=messages error="The chat template refused the conversation"'


@pytest.mark.parametrize(
    ("flags", "logged"),
    [
        ({}, ["finish", "models"]),
        ({"enable_log_requests": False}, ["completions", "models"]),
        ({"disable_uvicorn_access_log": True}, []),
        ({"disable_uvicorn_access_log": True, "enable_log_requests": True}, ["finish"]),
        ({"disable_access_log_for_endpoints": "/ping, /v1/models"}, ["finish"]),
    ],
)
def test_the_logging_flags(lines, flags, logged):
    api = gated(**flags)
    api.ok(CHAT, messages=HELLO), api.http.get("/v1/models")
    assert [next(word for word in ("finish", "completions", "models") if word in line) for line in lines()] == logged


def test_the_start_gives_the_sampling_defaults_and_says_auto(lines):
    announce(dataclasses.replace(INFO, adaptive_drafts=True), text_of("hybrid"))
    log = "\n".join(lines())
    assert "speculation auto (mtp)" in log and "max_new_tokens" not in log
    assert "Sampling chat without thinking: temperature 0.7, top_p 0.8, top_k 20\n" in log
    assert "Sampling completions: temperature 1.0\n" in log


def test_the_start_names_images_and_adapters_where_they_are_served(lines):
    announce(INFO, text := dataclasses.replace(text_of("hybrid"), images=None))
    assert not any(line.startswith(("Images", "Adapters")) for line in lines())
    seeing = dataclasses.replace(text, images=ImageReader(spec(max_pixels=2**24), 7))
    announce(dataclasses.replace(INFO, max_pixels=2**22), seeing, ["sql", "law"])
    assert {"Images   7 in a request, each of at most the area of 1,024 by 1,024", "Adapters sql, law"} <= set(lines())


@pytest.mark.parametrize("cap", [None, 50])
def test_the_start_says_that_max_new_tokens_is_no_cap(lines, cap):
    flags = {"generation_config": "vllm", "override_generation_config": {"max_new_tokens": 9}, "max_output_tokens": cap}
    announce(INFO, load_text(checkpoint("hybrid"), Settings(**flags)))
    log = "\n".join(lines())
    assert "speculation mtp" in log and "Sampling temperature 1.0, max_new_tokens 9\n" in log
    assert ("add --max-output-tokens 9" in log, "a reply is cut at 50" in log) == (not cap, bool(cap))


def families(replica, output, **stats):
    metrics = Metrics()
    metrics.stats, metrics.generation_tokens = EngineStats(**stats), output
    return list(metrics.families(replica, INFO, True))


def test_throughput_is_of_the_last_interval_and_of_all_replicas():
    meter, first = throughput.Meter(), families("a", 100, steps=5, prefilled_tokens=50)
    assert meter.line(first, 10).startswith("Throughput: prompt 5.0 tokens/s, output 10.0 tokens/s, running 0")
    assert meter.line(first, 10) is None and meter.line([], 10) is None
    both = families("a", 130, steps=9, prefilled_tokens=50, running=2, kv_blocks=4, draft_tokens=4, accepted_tokens=3)
    both += families("b", 20, steps=1, running=1, waiting=7, prefix_queries=10, prefix_hits=5, preemptions=2)
    assert meter.line(both, 10) == (
        "Throughput: prompt 0.0 tokens/s, output 5.0 tokens/s, running 3, waiting 7, pool 20%, cache hits 50%, "
        "drafts accepted 75%, preempted 2"
    )


def test_throughput_is_logged_only_while_there_is_work(lines, monkeypatch):
    monkeypatch.setattr(throughput, "INTERVAL", 0.001)
    readings = [families("a", 0), families("a", 0, running=1), families("a", 0)]

    async def read():
        return readings.pop()

    with pytest.raises(IndexError):
        asyncio.run(throughput.log_throughput(read))
    assert len(lines()) == 1


def test_accepted_drafts_by_position_outlive_an_engine():
    metrics = Metrics()
    metrics.stepped(EngineStats(accepted_by_position=[5, 2, 0]))
    metrics.engine_lost()
    metrics.stepped(EngineStats(accepted_by_position=[1, 1, 0]))
    (family,) = (family for family in metrics.families("a", INFO, True) if family.name.endswith("per_pos"))
    assert {sample.name for sample in family.samples} == {"vllm:spec_decode_num_accepted_tokens_per_pos_total"}
    assert {sample.labels["position"]: sample.value for sample in family.samples} == {"0": 6, "1": 3, "2": 0}
