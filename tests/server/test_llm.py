import json
import subprocess
import sys

import pytest
import torch
from checkpoints import TOKEN_COUNT, checkpoint, oracle
from scripted import HELLO, text_of, tool

from pagemill.server import LLM


@pytest.fixture(scope="module")
def llm():
    return LLM(checkpoint("hybrid"), dtype="float32", max_model_len=1024, kv_cache_memory_bytes="32MiB")


def test_the_routes_import_no_torch():
    code = "import sys, pagemill.server.routes; sys.exit(bool({'torch', 'transformers'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_generation_follows_transformers(llm):
    prompts = [text_of().tokenizer.encode("the one", 99), [5, 6, 7]]
    results = llm.generate(["the one", prompts[1]], temperature=0, max_tokens=5, ignore_eos=True, logprobs=0)
    for prompt, result in zip(prompts, results, strict=True):
        rows = oracle("hybrid")(torch.tensor([prompt + result.token_ids[:-1]])).logits[0, -5:].log_softmax(-1)
        best = rows[:, :TOKEN_COUNT].max(-1)
        assert result.token_ids == best.indices.tolist() and result.finish_reason == "length"
        assert result.logprobs == pytest.approx(best.values.tolist(), abs=2e-3)


def test_a_random_model_keeps_to_a_budget_and_then_to_a_schema(llm):
    schema = {"properties": {"wet": {"type": "boolean"}}, "required": ["wet"], "additionalProperties": False}
    fields = {"thinking_token_budget": 4, "structured_outputs": {"json": schema | {"type": "object"}}}
    results = llm.chat([HELLO, HELLO], n=2, seed=1, **fields)
    assert [type(json.loads(result.text)["wet"]) for result in results] == [bool] * 4


def test_a_random_model_calls_the_named_tool_and_its_message_can_be_sent_back(llm):
    fields = {"tools": [tool("dye", ["hue"], hue={"enum": ["red"]})], "reasoning_effort": "none"}
    [result] = llm.chat([HELLO], tool_choice={"function": {"name": "dye"}}, **fields)
    assert result.message["tool_calls"][0]["function"] == {"name": "dye", "arguments": '{"hue": "red"}'}
    conversation = [*HELLO, result.message, {"role": "tool", "content": "done"}]
    assert len(llm.chat([conversation], max_tokens=1, **fields)[0].token_ids) == 1


def test_a_stop_string_ends_the_sequence(llm):
    [result] = llm.generate(["a"], structured_outputs={"regex": "12345[0-9]{99}"}, stop="34", max_tokens=200)
    assert (result.text, result.finish_reason, len(result.token_ids)) == ("12", "stop", 4)


def test_mistakes_raise_and_leave_it_usable(llm):
    with pytest.raises(ValueError, match="top_p"):
        llm.generate(["a"], top_p=2)
    with pytest.raises(TypeError, match="temprature"):
        llm.generate(["a"], temprature=0)
    for call, single in ((llm.chat, HELLO), (llm.generate, "a"), (llm.generate, [1, 2]), (llm.generate, {"a": "b"})):
        with pytest.raises(TypeError, match="list"):
            call(single)
    with pytest.raises(ValueError, match="unclosed character class"):
        llm.generate(["a"], structured_outputs={"regex": "[0-9"})
    with pytest.raises(ValueError, match="absent"):
        LLM("/absent/model")
    assert len(llm.chat(iter([[{"role": "user", "content": None}]]), max_tokens=1)) == 1
    assert len(llm.generate(["a"], max_tokens=1)) == 1
