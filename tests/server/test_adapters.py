"""Adapters by name: flags, routes and LLM. tests/engine/test_adapters.py has the arithmetic."""

import json
import shutil

import pytest
from adapters import adapted_logprobs, adapter
from checkpoints import checkpoint
from servers import eventually, serve

from pagemill.engine.errors import StartupError
from pagemill.server import LLM
from pagemill.server.flags import read_settings
from pagemill.server.names import ServedNames

LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
PROMPT = [5 + index % 50 for index in range(130)]
GREEDY = {"max_tokens": 3, "temperature": 0, "ignore_eos": True, "logprobs": 0}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    doomed = shutil.copytree(adapter("attention")[0], tmp_path_factory.mktemp("adapters") / "doomed")
    flags = ["--enable-lora", "--max-loras", 2, "--lora-modules", f"team/a={adapter('all')[0]}", f"doomed={doomed}"]
    with serve(checkpoint("hybrid"), *flags, env={"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "True"}) as server:
        server.doomed = doomed
        yield server


def cached_after_checking(server, name, style):
    reply = server.ok("/v1/completions", model=name, prompt=PROMPT, return_token_ids=True, **GREEDY)
    [choice] = reply["choices"]
    expected = adapted_logprobs(style, PROMPT, choice["token_ids"])
    assert reply["model"] == name and choice["logprobs"]["token_logprobs"] == pytest.approx(expected, abs=5e-4)
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_adapters_are_listed_with_their_parent(server):
    cards = server.http.get("/v1/models").json()["data"]
    assert [(card["id"], card["parent"]) for card in cards] == [("m", None), ("team/a", "m"), ("doomed", "m")]
    assert server.http.get("/v1/models/team/a").json() == cards[1]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "route, field", [("chat/completions", "messages"), ("responses", "input"), ("messages", "messages")]
)
def test_every_chat_route_goes_through_the_adapter(server, route, field, stream):
    """An adapter's prompt is not in the base model's cache."""
    body = {field: [{"role": "user", "content": f"{route} {stream} " * 30}], "max_tokens": 1, "max_output_tokens": 1}

    def hits(name):
        before = server.metric("vllm:prefix_cache_hits_total")
        assert server.post(f"/v1/{route}", model=name, stream=stream, **body).status_code == 200
        return server.metric("vllm:prefix_cache_hits_total") - before

    hits("m")
    assert hits("m") > 0 and hits("team/a") == 0


def test_a_new_adapter_under_an_old_name_meets_no_old_cache(server, tmp_path):
    shutil.copytree(adapter("attention")[0], tmp_path, dirs_exist_ok=True)
    assert server.post(LOAD, lora_name="x", lora_path=str(tmp_path)).status_code == 200
    assert [cached_after_checking(server, "x", "attention") for _ in range(3)][-1] == 128
    shutil.copytree(adapter("all")[0], tmp_path, dirs_exist_ok=True)
    assert "load_inplace" in server.post(LOAD, lora_name="x", lora_path=str(tmp_path)).text
    assert server.post(LOAD, lora_name="x", lora_path=str(tmp_path), load_inplace=True).status_code == 200
    assert cached_after_checking(server, "x", "all") == 0
    assert [server.post(UNLOAD, lora_name="x").status_code for _ in range(2)] == [200, 404]
    assert server.post("/v1/completions", model="x", prompt=[1]).status_code == 404


def test_a_refused_adapter_leaves_the_old_one(server, tmp_path):
    for name, path, cause in [
        ("team/a", adapter("uneven")[0], "rank is 20"),
        ("team/a", tmp_path, "has no adapter_config.json"),
        ("team/a", tmp_path / "absent", "does not exist"),
        ("team/a", adapter("all")[0] / "adapter_config.json", "is a file"),
        ("team/a", "a\0b", "lora_path"),
        ("m", adapter("all")[0], "base model"),
    ]:
        reply = server.post(LOAD, lora_name=name, lora_path=str(path), load_inplace=True)
        assert reply.status_code == 400 and cause in reply.text
    cached_after_checking(server, "team/a", "all")


def test_a_new_engine_has_the_adapters_of_now(server):
    assert server.post(LOAD, lora_name="late", lora_path=str(adapter("attention")[0])).status_code == 200
    assert server.post(UNLOAD, lora_name="doomed").status_code == 200
    shutil.rmtree(server.doomed)
    server.engine().kill()
    assert eventually(lambda: "new engine is ready" in server.log.read_text(), 120)
    assert [cached_after_checking(server, *pair) for pair in (("late", "attention"), ("team/a", "all"))] == [0, 0]


def test_llm_picks_an_adapter_for_each_prompt():
    modules = [f"a={adapter('uneven')[0]}"]
    with LLM(checkpoint("hybrid"), lora_modules=modules, dtype="float32", kv_cache_memory_bytes="16MiB") as llm:
        results = llm.generate([PROMPT[:9]] * 2, [{"model": "a"}, {}], use_tqdm=False, **GREEDY)
        for style, result in zip(("uneven", None), results):
            assert result.logprobs == pytest.approx(adapted_logprobs(style, PROMPT[:9], result.token_ids), abs=5e-4)
        with pytest.raises(ValueError, match="'b' is not served"):
            llm.generate([1], model="b")


def test_modules_in_each_of_vllms_forms(tmp_path):
    entry = {"name": "my a", "path": "/x=y", "base_model_name": "m"}
    (config := tmp_path / "serve.yaml").write_text(f"lora-modules:\n  - {json.dumps(entry)}\n")
    for argv, environ in [
        (["--lora-modules", "my a=/x=y"], {}),
        (["--lora-modules", json.dumps(entry)], {}),
        (["--lora-modules", json.dumps([entry])], {}),
        (["--config", str(config)], {}),
        ([], {"PAGEMILL_LORA_MODULES": json.dumps(entry)}),
    ]:
        assert read_settings(["m", *argv], environ)[0].lora_modules == ["my a=/x=y"]
    with pytest.raises(StartupError, match="--lora-modules should be NAME=PATH"):
        read_settings(["m", "--lora-modules", "/x"], {})
    with pytest.raises(StartupError, match="already the name"):
        ServedNames(read_settings(["m", "--lora-modules", f"m={tmp_path}"], {})[0], "m")
