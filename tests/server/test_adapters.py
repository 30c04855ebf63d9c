"""Selecting LoRA adapters by name, through flags, routes and LLM. The engine's tests check the arithmetic."""

import json
import shutil

import pytest
from adapters import adapted_logprobs, adapter
from checkpoints import checkpoint
from scripted import CHAT, Api, text_of
from servers import eventually, serve

from pagemill.engine.errors import StartupError
from pagemill.server import LLM
from pagemill.server.flags import read_settings
from pagemill.server.names import ServedNames, open_adapter

LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
PROMPT = [5 + index % 50 for index in range(130)]
TEMPLATE, WHO = "{% for m in messages %}Q: {{ m.content }}\n{% endfor %}A:", [{"role": "user", "content": "Who?"}]
GREEDY = {"max_tokens": 3, "temperature": 0, "ignore_eos": True, "logprobs": 0}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    doomed, changed = (shutil.copytree(adapter("attention")[0], folder / name) for name in ("doomed", "changed"))
    flags = ["--enable-lora", "--max-loras", 2, "--lora-modules", f"team/a={adapter('all')[0]}", f"doomed={doomed}"]
    flags.append(f"changed={changed}")
    with serve(checkpoint("hybrid"), *flags, env={"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "True"}) as server:
        server.doomed, server.changed = doomed, changed
        yield server


def cached_after_checking(server, name, style):
    reply = server.ok("/v1/completions", model=name, prompt=PROMPT, return_token_ids=True, **GREEDY)
    [choice] = reply["choices"]
    expected = adapted_logprobs(style, PROMPT, choice["token_ids"])
    assert reply["model"] == name and choice["logprobs"]["token_logprobs"] == pytest.approx(expected, abs=5e-4)
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_adapters_are_listed_with_their_parent(server):
    cards = server.http.get("/v1/models").json()["data"]
    assert [(card["id"], card["parent"]) for card in cards] == [
        ("m", None),
        *((name, "m") for name in ("team/a", "doomed", "changed")),
    ]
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


def test_a_new_engine_gets_the_current_adapters(server):
    assert server.post(LOAD, lora_name="late", lora_path=str(adapter("attention")[0])).status_code == 200
    assert server.post(UNLOAD, lora_name="doomed").status_code == 200
    shutil.rmtree(server.doomed)
    assert server.post(LOAD, lora_name="again", lora_path=str(server.changed)).status_code == 200
    shutil.copytree(adapter("all")[0], server.changed, dirs_exist_ok=True)
    server.engine().kill()
    assert eventually(lambda: "new engine is ready" in server.log.read_text(), 120)
    assert [cached_after_checking(server, *pair) for pair in (("late", "attention"), ("team/a", "all"))] == [0, 0]
    for name in ("changed", "again"):
        reply = server.post("/v1/completions", model=name, prompt=[1])
        assert reply.status_code == 500 and "have changed" in reply.text
    assert server.post(LOAD, lora_name="changed", lora_path=str(server.changed), load_inplace=True).status_code == 200
    cached_after_checking(server, "changed", "all")


def with_files(folder, files):
    shutil.copytree(adapter("attention")[0], folder, dirs_exist_ok=True)
    for name, content in files.items():
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return folder


def test_an_adapters_own_template_builds_its_prompts_and_no_others(server, tmp_path):
    with_files(tmp_path, {"chat_template.jinja": TEMPLATE})
    assert server.post(LOAD, lora_name="own", lora_path=str(tmp_path)).status_code == 200
    ids = server.ok(CHAT, model="own", messages=WHO, max_tokens=1, return_token_ids=True)["prompt_token_ids"]
    assert server.ok("/detokenize", tokens=ids)["prompt"] == "Q: Who?\nA:"
    counted = [server.ok("/tokenize", model=name, messages=WHO)["tokens"] for name in ("own", "m", "team/a")]
    assert ids == counted[0] != counted[1] == counted[2]


def test_a_prompt_is_built_again_if_its_adapter_is_replaced_meanwhile(tmp_path, monkeypatch):
    api = Api(text_of())
    names = api.http.app.state.names
    old = names.adapters["a"] = names.fetch(str(with_files(tmp_path, {"chat_template.jinja": "Old"})), api.text)
    new = names.fetch(str(with_files(tmp_path, {"chat_template.jinja": TEMPLATE})), api.text)
    render = old.text.template.render
    monkeypatch.setattr(old.text.template, "render", lambda *args: (names.adapters.update(a=new), render(*args))[1])
    api.ok(CHAT, model="a", messages=WHO)
    [request] = api.link.requests
    assert (request.adapter, api.text.tokenizer.decode(request.prompt)) == (new.weights, "Q: Who?\nA:")


@pytest.mark.parametrize(
    "files, cause",
    [
        ({"tokenizer.json": {"added_tokens": [{"id": 10**6, "content": "<sql>"}]}}, "'<sql>' as token 1000000"),
        ({"tokenizer_config.json": {"added_tokens_decoder": {"7": {"content": "<sql>"}}}}, "'<sql>' as token 7"),
        ({"added_tokens.json": {"<|im_end|>": 7}}, "as token 7"),
        ({"added_tokens.json": {"<sql>": -1}}, "as token -1"),
        ({"added_tokens.json": {"<sql>": "7"}}, "cannot be used"),
        ({"tokenizer.json": "{"}, "tokenizer.json cannot be read"),
        ({"chat_template.jinja": "{% if"}, "not valid Jinja"),
    ],
)
def test_an_adapter_whose_text_files_do_not_fit_is_refused(tmp_path, files, cause):
    with pytest.raises(StartupError, match=cause):
        open_adapter(0, with_files(tmp_path, files), text_of(), ["m"])


def test_a_copy_of_the_base_models_tokenizer_fits(tmp_path):
    files = {path.name: path.read_text() for path in checkpoint("hybrid").glob("tokenizer*.json")}
    assert files and open_adapter(0, with_files(tmp_path, files), text_of(), ["m"]).text is text_of()


@pytest.mark.parametrize(
    "trained_on, warns",
    [
        ("Qwen/Qwen3.5-4B-Base", True),
        ("unsloth/qwen3.5-4b", False),
        ("/models/Qwen3.5-4B/", False),
        (f"/cache/models--Qwen--Qwen3.5-4B/snapshots/{'a' * 40}", False),
        (None, False),
    ],
)
def test_an_adapter_of_another_base_gets_a_warning(tmp_path, caplog, trained_on, warns):
    with_files(tmp_path, {"adapter_config.json": {"base_model_name_or_path": trained_on}})
    open_adapter(0, tmp_path, text_of(), ["Qwen/Qwen3.5-4B"])
    assert (f"trained on {trained_on!r}" in caplog.text) == warns


def test_llm_picks_an_adapter_for_each_prompt(tmp_path):
    modules = [f"a={adapter('uneven')[0]}", f"own={with_files(tmp_path, {'chat_template.jinja': TEMPLATE})}"]
    with LLM(checkpoint("hybrid"), lora_modules=modules, dtype="float32", kv_cache_memory_bytes="16MiB") as llm:
        results = llm.generate([PROMPT[:9]] * 2, [{"model": "a"}, {}], use_tqdm=False, **GREEDY)
        for style, result in zip(("uneven", None), results):
            assert result.logprobs == pytest.approx(adapted_logprobs(style, PROMPT[:9], result.token_ids), abs=5e-4)
        [result] = llm.chat(WHO, model="own", max_tokens=1, use_tqdm=False)
        assert text_of().tokenizer.decode(result.prompt_token_ids) == "Q: Who?\nA:"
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
    with pytest.raises(StartupError, match="already names"):
        ServedNames(read_settings(["m", "--lora-modules", f"m={tmp_path}"], {})[0], "m").add_modules(text_of())
