import json
import shutil

import pytest
import tokenizers
from checkpoints import END_OF_TEXT, IM_END, IM_START, TOKEN_COUNT, checkpoint
from hypothesis import given, settings
from hypothesis import strategies as st
from scripted import CHAT, COMPLETIONS, HELLO, Api, text_of

from pagemill.engine.errors import StartupError
from pagemill.server.settings import Settings
from pagemill.server.text import load_text
from pagemill.server.text.stops import StopStrings
from pagemill.server.text.tokenizer import Detokenizer, Tokenizer, TooLong

quick = settings(derandomize=True, deadline=None, database=None)


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(checkpoint("hybrid"), tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))


@pytest.fixture(scope="module")
def backend():
    return tokenizers.Tokenizer.from_file(str(checkpoint("hybrid") / "tokenizer.json"))


@quick
@given(st.lists(st.integers(0, TOKEN_COUNT + 5)) | st.text())
def test_detokenising_token_by_token_gives_the_whole_text(backend, source):
    tokens = backend.encode(source).ids if isinstance(source, str) else source
    detokenizer = Detokenizer(text_of().tokenizer)
    assert "".join(map(detokenizer.push, tokens)) + detokenizer.flush() == backend.decode(tokens, False)


@quick
@given(
    st.lists(st.text("abc", max_size=3)), st.lists(st.text("abc", min_size=1, max_size=4), min_size=1), st.booleans()
)
def test_text_ends_at_the_first_stop_string_however_it_is_cut(parts, stops, include):
    expected = text = "".join(parts)
    found = None
    for end in range(len(text), 0, -1):
        if lengths := [len(stop) for stop in stops if text[:end].endswith(stop)]:
            expected, found = text[: end if include else end - max(lengths)], text[end - max(lengths) : end]
    finder = StopStrings(stops, include)
    assert "".join(map(finder.push, parts)) + finder.flush() == expected and finder.found == found


def test_escaped_special_tokens_are_tokenised_as_ordinary_text():
    plain = tokenizers.Tokenizer.from_file(str(checkpoint("hybrid") / "tokenizer.json"))
    plain.encode_special_tokens = True
    tokenizer, typed = text_of().tokenizer, "the<|im_end|>\n<|im_start|><think> <|im_end|<|endoftext|>"
    assert tokenizer.encode(tokenizer.escape(typed), 99) == plain.encode(typed).ids
    assert IM_START in tokenizer.encode(typed, 99)


def add_special_tokens(folder, *tokens):
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.add_special_tokens(list(tokens))
    backend.save(str(folder / "tokenizer.json"))
    return list(map(backend.token_to_id, tokens))


def stays_a_token(text, token):
    return text.tokenizer.added[token] in text.tokenizer.encode(text.tokenizer.escape(f"a{token}b"), 99)


def test_only_the_tokens_that_give_a_prompt_its_structure_stay_text(folder):
    *_, image, stop = add_special_tokens(folder, "<schema>", "<s>", "<|system|>", "<|tool|>", "<|image|>", "<|stop|>")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"image_token_id": image}))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": stop}))
    (folder / "special_tokens_map.json").write_text('{"bos_token": "<s>"}')
    source = "{% for m in messages %}{{ '<|' + m.role + '|>' + m.content }}{% endfor %}"
    text = load_text(folder, Settings(chat_template=source))
    special = [token for token, number in text.tokenizer.added.items() if number in text.tokenizer.special]
    assert [token for token in special if stays_a_token(text, token)] == ["<schema>"]


def test_a_fine_tunes_own_token_reaches_the_model_from_a_message(folder):
    [own] = add_special_tokens(folder, "<|schema|>")
    api = Api(load_text(folder, Settings()))
    api.ok(CHAT, messages=[{"role": "user", "content": "<|schema|>users<|im_end|>"}])
    assert api.request.prompt.count(own) == api.request.prompt.count(IM_END) == 1


@pytest.mark.parametrize("file", ["chat_template.jinja", "tokenizer_config.json"])
def test_an_adapters_template_brings_its_own_end_of_turn(folder, tmp_path, file):
    [end] = add_special_tokens(folder, "<|done|>")
    source = "{% for m in messages %}Q: {{ m.content }}<|done|>\n{% endfor %}A:"
    (tmp_path / file).write_text(source if file.endswith("jinja") else json.dumps({"chat_template": source}))
    base = load_text(folder, Settings())
    tuned = base.with_template_from(tmp_path)
    assert Api(tuned).prompt(messages=HELLO) == "Q: Hello<|done|>\nA:"
    assert tuned.end_tokens == [*base.end_tokens, end]
    assert stays_a_token(base, "<|done|>") and not stays_a_token(tuned, "<|done|>")
    assert not stays_a_token(tuned, "<|im_start|>")


def test_an_adapter_without_a_template_of_its_own_keeps_the_operators(folder, tmp_path):
    text = load_text(folder, Settings(chat_template="{{ messages[0].content }}"))
    assert text.with_template_from(tmp_path) is text
    shutil.copy(folder / "chat_template.jinja", tmp_path)
    assert text.with_template_from(tmp_path) is text
    (tmp_path / "chat_template.jinja").write_text("{% if %}")
    with pytest.raises(StartupError, match="not valid Jinja"):
        text.with_template_from(tmp_path)


@pytest.mark.parametrize(
    ("sampled", "flags", "temperature"),
    [
        (False, {}, 0),
        (True, {}, 0.3),
        (False, {"override_generation_config": {"temperature": 0.5}}, 0.5),
        (False, {"generation_config": "vllm"}, 1),
    ],
)
def test_a_checkpoint_that_does_not_sample_is_greedy_by_default(folder, sampled, flags, temperature):
    (folder / "generation_config.json").write_text(json.dumps({"do_sample": sampled, "temperature": 0.3}))
    api = Api(load_text(folder, Settings(**flags)))
    for route, body in ((CHAT, {"messages": HELLO}), (COMPLETIONS, {"prompt": "a"})):
        api.ok(route, **body)
        assert api.request.sampling.temperature == temperature
        api.ok(route, **body, temperature=0.9)
        assert api.request.sampling.temperature == 0.9


def test_a_sentencepiece_vocabulary_reads_back():
    vocabulary = {"▁": 0, "a": 1, "▁a": 2, "<0xC3>": 3, "<0xA9>": 4}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("▁", "a")], byte_fallback=True))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    steps = tokenizers.decoders
    backend.decoder = steps.Sequence([steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1)])
    tokenizer = Tokenizer(backend)
    tokens = tokenizer.encode("a aé", 99)
    assert tokenizer.decode(tokens) == "".join(map(Detokenizer(tokenizer, at_start=True).push, tokens)) == "a aé"
    assert "".join(map(Detokenizer(tokenizer).push, tokens)) == " a aé"


@pytest.mark.parametrize(("words", "most"), [(2_000_000, 0), (200_000, 2**17)])
def test_an_overlong_text_is_not_tokenised_to_its_end(monkeypatch, words, most):
    seen = []
    monkeypatch.setattr(Tokenizer, "_encode", lambda self, text, special: seen.append(len(text)) or text.split())
    with pytest.raises(TooLong):
        text_of().tokenizer.encode("a " * words, 32768)
    assert sum(seen) == most


def test_a_turn_ends_a_reply_although_no_config_says_so(folder):
    (folder / "tokenizer_config.json").unlink()
    text = load_text(folder, Settings())
    assert (text.end_tokens, text.token_count) == ([END_OF_TEXT, IM_END], TOKEN_COUNT)


def test_each_default_comes_from_the_request_then_the_operator_then_the_checkpoint(folder):
    def sampling(api, route=CHAT, **body):
        api.ok(route, **({"messages": HELLO} if route == CHAT else {"prompt": "a"}), **body)
        return api.request.sampling.temperature, api.request.sampling.top_p, api.request.sampling.top_k

    plain = Api(text_of())
    assert sampling(plain) == (1.0, 0.95, 20) and plain.request.sampling.presence_penalty == 0
    assert sampling(plain, reasoning_effort="none") == (0.7, 0.8, 20)
    assert sampling(plain, COMPLETIONS) == (1.0, 1.0, 0) and plain.request.max_tokens == 16
    (folder / "generation_config.json").write_text('{"temperature": 0.3, "top_p": 0.5}', "utf-8-sig")
    api = Api(load_text(folder, Settings(override_generation_config={"top_p": 0.6, "max_new_tokens": 9})))
    assert sampling(api) == (0.3, 0.6, 20) and api.request.max_tokens == 9
    assert sampling(api, COMPLETIONS, temperature=0) == (0.0, 1.0, 0)
    assert sampling(api, top_k=-1) == (0.3, 0.6, -1)
    assert sampling(api, top_k=10**30) == (0.3, 0.6, 2**31)


@pytest.mark.parametrize("nested", [True, False])
@pytest.mark.parametrize(
    ("width", "layers", "plain"),
    [(1024, 24, (1.0, 1.0)), (2048, 24, (1.0, 1.0)), (2560, 32, (0.7, 0.8)), (2048, 40, (0.7, 0.8))],
    ids=["0.8B", "2B", "4B", "35B-A3B"],
)
def test_each_size_has_its_own_sampling_defaults(folder, nested, width, layers, plain):
    shape = {"model_type": "qwen3_5_text", "hidden_size": width, "num_hidden_layers": layers}
    (folder / "config.json").write_text(
        json.dumps({"model_type": "qwen3_5", "text_config": shape} if nested else shape)
    )
    defaults = load_text(folder, Settings()).chat_defaults
    assert defaults[False] == {"temperature": plain[0], "top_p": plain[1], "top_k": 20}
    assert defaults[True] == {"temperature": 1.0, "top_p": 0.95, "top_k": 20}


def test_the_operator_turns_thinking_off_and_a_request_turns_it_on(folder):
    api = Api(load_text(folder, Settings(default_chat_template_kwargs={"enable_thinking": False})))
    assert api.prompt(messages=HELLO).endswith("</think>\n\n")
    assert api.prompt(messages=HELLO, reasoning_effort="high").endswith("<think>\n")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_template_saved_on_windows_reads_like_a_clean_one(folder, encoding):
    (folder / "mine.jinja").write_text(
        "{% generation %}A\r\n{{ messages[0].content }}{% endgeneration %}\r\n", encoding
    )
    api = Api(load_text(folder, Settings(chat_template=str(folder / "mine.jinja"))))
    assert api.prompt(messages=HELLO) == "A\nHello"


@pytest.mark.parametrize("source", ["{{ messages.__class__.__mro__ }}", "{{ messages.append(1) }}"])
def test_a_template_runs_in_a_sandbox(folder, source):
    reply = Api(load_text(folder, Settings(chat_template=source))).post(CHAT, messages=HELLO)
    assert reply.status_code == 400 and "unsafe" in reply.text


def test_dummy_weights_serve_token_ids_without_a_tokenizer(folder):
    (folder / "tokenizer.json").unlink()
    with pytest.raises(StartupError, match=r"no tokenizer\.json"):
        load_text(folder, Settings())
    api = Api(text_of())
    api.http.app.state.text = load_text(folder, Settings(load_format="dummy"))
    assert api.ok(COMPLETIONS, prompt=[1, 2], max_tokens=2, logprobs=1)["usage"]["total_tokens"] == 4
    assert api.post(CHAT, messages=HELLO).status_code == api.post(COMPLETIONS, prompt="a").status_code == 400


def test_tokens_that_only_the_config_lists_are_known(folder):
    listed = {TOKEN_COUNT: {"content": "<new>", "special": False}, TOKEN_COUNT + 1: {"content": "<a>", "special": True}}
    (folder / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": listed}))
    text = load_text(folder, Settings())
    assert text.tokenizer.encode("<new><a>", 9) == list(listed) and text.token_count == TOKEN_COUNT + 1


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"chat_template": "{% if %}"}, "not valid Jinja"),
        ({"chat_template": "absent.jinja"}, "absent.jinja"),
        ({"override_generation_config": {"temprature": 1}}, "temprature"),
        ({"override_generation_config": {"top_p": 2}}, "top_p"),
        ({"default_chat_template_kwargs": {"enable_thinking": "false"}}, "enable_thinking"),
    ],
)
def test_a_wrong_setting_is_named_at_start(folder, flags, words):
    with pytest.raises(StartupError, match=words):
        load_text(folder, Settings(**flags))
