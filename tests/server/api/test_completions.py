import pytest
from checkpoints import IM_END
from scripted import COMPLETIONS, HELLO, Api, score, text_of


@pytest.fixture
def api():
    return Api(text_of())


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # The openai package warns about this route.
def test_a_batch_gives_n_choices_for_each_prompt_in_order(api):
    reply = api.sdk.completions.create(model="m", prompt=["one", "two"], n=2, echo=True)
    assert [(choice.index, choice.text) for choice in reply.choices] == [*enumerate(["oneHi"] * 2 + ["twoHi"] * 2)]
    assert [(request.id, request.n, request.group) for request in api.link.requests] == [(100, 2, 100), (102, 2, 100)]
    assert reply.usage.prompt_tokens == sum(len(request.prompt) for request in api.link.requests)


@pytest.mark.parametrize("max_tokens", [0, 2])
def test_echo_scores_the_prompt_for_every_choice_streamed_or_not(api, max_tokens):
    prompts = [[40], [41, IM_END, 42, 43]]
    body = {"prompt": prompts, "n": 2, "echo": True, "logprobs": 1, "max_tokens": max_tokens}
    chunks = [event["choices"][0] for event in api.events(COMPLETIONS, **body)]
    for choice in api.ok(COMPLETIONS, **body)["choices"]:
        tokens, logprobs = prompts[choice["index"] // 2] + api.link.script[:max_tokens], choice["logprobs"]
        assert logprobs["token_logprobs"] == [None] + [score(token).value for token in tokens[1:]]
        assert [top and sorted(top.values()) for top in logprobs["top_logprobs"]] == [
            value and [value, -1] for value in logprobs["token_logprobs"]
        ]
        assert all(map(choice["text"].startswith, logprobs["tokens"], logprobs["text_offset"]))
        own = [chunk for chunk in chunks if chunk["index"] == choice["index"]]
        assert "".join(chunk["text"] for chunk in own) == choice["text"] == api.text.tokenizer.decode(tokens)
        assert {key: [item for chunk in own for item in chunk["logprobs"][key]] for key in logprobs} == logprobs


def test_prompt_logprobs_in_the_form_of_vllm(api):
    first, second = api.ok(COMPLETIONS, prompt=[40, 41], prompt_logprobs=1)["choices"][0]["prompt_logprobs"]
    assert first is None
    assert {key: (each["logprob"], each["rank"]) for key, each in second.items()} == {
        "70": (-1, 1),
        "41": (-3.041, 44),
    }


def test_special_tokens_and_the_stop_token_are_shown_only_on_request(api):
    def text(**body):
        return api.ok(COMPLETIONS, prompt="a", **body)["choices"][0]["text"]

    api.recite("a<|im_start|><think>")
    assert text() == text(ignore_eos=True) == "a<think>"
    assert text(skip_special_tokens=False) == "a<|im_start|><think>"
    assert text(skip_special_tokens=False, include_stop_str_in_output=True) == "a<|im_start|><think><|im_end|>"
    assert text(stop_token_ids=[api.text.tokenizer.added["<think>"]]) == "a"


def test_stop_strings_wait_for_min_tokens(api):
    api.recite("1.2.3.")
    assert api.ok(COMPLETIONS, prompt="a", stop=".", min_tokens=2)["choices"][0]["text"] == "1.2"


def test_the_tokenizer_routes_agree_with_generation(api):
    prompt = api.prompt(messages=HELLO)
    assert api.ok("/tokenize", messages=HELLO)["tokens"] == api.ok("/tokenize", prompt=prompt)["tokens"]
    assert api.ok("/detokenize", tokens=api.request.prompt) == {"prompt": prompt}
    assert api.ok("/tokenize", prompt="1" * 5000)["count"] == 5000
    assert api.http.get("/tokenizer_info").json()["eos_token"] == "<|im_end|>"


def test_the_model_is_listed(api):
    [model] = api.sdk.models.list().data
    assert (model.id, model.root, model.max_model_len) == ("m", "m", 4096) and api.sdk.models.retrieve("m") == model
    reply = api.post(COMPLETIONS, prompt="a", model="other")
    assert reply.status_code == 404 and "Ask for: m." in reply.text
