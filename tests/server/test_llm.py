import json
import subprocess
import sys
import weakref

import pytest
import torch
from checkpoints import TOKEN_COUNT, checkpoint, oracle
from scripted import HELLO, text_of, tool

from pagemill.server import LLM


@pytest.fixture(scope="module")
def llm():
    flags = {"dtype": "float32", "max_model_len": 1024, "kv_cache_memory_bytes": "32MiB", "seed": 0}
    with LLM(checkpoint("hybrid"), **flags, trust_remote_code=True, tensor_parallel_size=1, port=9) as llm:
        yield llm


def test_the_routes_import_no_torch():
    code = "import sys, pagemill.server.api.router; sys.exit(bool({'torch', 'transformers'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_generation_follows_transformers(llm):
    prompts = [text_of().tokenizer.encode("the one", 99), [5, 6, 7]]
    results = llm.generate(["the one", prompts[1]], temperature=0, max_tokens=5, ignore_eos=True, logprobs=0)
    for prompt, result in zip(prompts, results, strict=True):
        rows = oracle("hybrid")(torch.tensor([prompt + result.token_ids[:-1]])).logits[0, -5:].log_softmax(-1)
        best = rows[:, :TOKEN_COUNT].max(-1)
        assert result.token_ids == best.indices.tolist() and result.finish_reason == "length"
        assert result.logprobs == pytest.approx(best.values.tolist(), abs=2e-3)


def test_alternatives_and_the_prompts_logprobs_follow_transformers(llm):
    for call, single in ((llm.generate, "the one"), (llm.generate, [5, 6, 7]), (llm.chat, HELLO)):
        results = call(single, max_tokens=3, ignore_eos=True, logprobs=5, prompt_logprobs=5, n=2)
        for result in results:
            tokens = result.prompt_token_ids + result.token_ids
            rows = oracle("hybrid")(torch.tensor([tokens[:-1]])).logits[0].log_softmax(-1)
            first, *values = result.prompt_logprobs + result.logprobs
            assert first is None and values == pytest.approx(rows[range(len(rows)), tokens[1:]].tolist(), abs=2e-3)
            for row, top in zip(rows, result.prompt_top_logprobs[1:] + result.top_logprobs, strict=True):
                assert list(top.values()) == pytest.approx(row[:TOKEN_COUNT].topk(5).values.tolist(), abs=2e-3)
                assert list(top.values()) == pytest.approx(row[list(top)].tolist(), abs=2e-3)
        assert len(results) == 2


def test_a_prompts_own_settings_win_over_the_keywords(llm):
    results = llm.generate(
        ["a", "b"], [{"max_tokens": 1, "n": 2}, {"allowed_token_ids": [71]}], max_tokens=3, allowed_token_ids=[70]
    )
    assert [result.token_ids for result in results] == [[70], [70], [71] * 3]
    assert results[0].logprobs == results[0].top_logprobs == results[0].prompt_logprobs == []
    assert llm.generate("a", {"max_tokens": 2, "allowed_token_ids": [70]})[0].token_ids == [70, 70]
    assert llm.generate([]) == []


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
    assert result.stop_reason == "34"


def test_mistakes_raise_and_leave_it_usable(llm):
    with pytest.raises(ValueError, match="top_p"):
        llm.generate(["a"], top_p=2)
    with pytest.raises(TypeError, match="temprature"):
        llm.generate(["a"], temprature=0)
    with pytest.raises(TypeError, match=r"temprature.*index 1"):
        llm.generate(["a", "b"], [{}, {"temprature": 0}])
    with pytest.raises(ValueError, match="2 prompts, but 1"):
        llm.generate(["a", "b"], [{}])
    with pytest.raises(ValueError, match=r"context length.*index 2"):
        llm.generate(["a", "b", [1] * 2000])
    for call, mixed in ((llm.chat, [HELLO, *HELLO]), (llm.generate, ["a", 1]), (llm.generate, {"a": "b"})):
        with pytest.raises(TypeError, match="list"):
            call(mixed)
    with pytest.raises(ValueError, match=r"(?s)guided_regex.*unclosed character class.*index 1"):
        llm.generate(["a", "b"], [{}, {"guided_regex": "[0-9"}])
    with pytest.raises(TypeError, match="max_model_length"):
        LLM("/absent/model", max_model_length=9)
    with pytest.raises(ValueError, match="absent"):
        LLM("/absent/model")
    assert len(llm.chat(iter([[{"role": "user", "content": None}]]), max_tokens=1)) == 1
    assert len(llm.generate(["a"], max_tokens=1)) == 1


def test_closing_frees_the_memory_and_ends_the_grammars_process():
    with LLM(checkpoint("hybrid"), max_model_len=128, kv_cache_memory_bytes="8MiB", speculation="off") as llm:
        llm.generate("a", guided_regex="a")
        runner, host = llm._engine.runner, llm._engine.structured_output.grammars().process.child
        held, runner = [weakref.ref(runner.pool.data), weakref.ref(runner.model)], None
    assert [each() for each in held] == [None, None] and host.poll() is not None
    with pytest.raises(RuntimeError, match="closed"):
        llm.generate("a")
