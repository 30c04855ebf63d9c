import json

import pytest
from checkpoints import IM_END
from scripted import CHAT, HELLO, Api, text_of, tool, xml_call

from pagemill.server.api.common import serving
from pagemill.server.engine_client.link import Rerun
from pagemill.server.errors import ApiError

TOOLS = [tool("tide", port={"type": "string"}, days={"type": "integer"}), tool("ping")]
CALLS = f"Look it up.\n</think>\n\nOne moment.\n\n{xml_call('tide', port='Öban', days=2)}\n{xml_call('ping')}"


@pytest.fixture
def api():
    return Api(text_of())


def ask(api, stream, **body):
    """Returns the reply as the official client assembles it."""
    if not stream:
        return api.sdk.chat.completions.create(model="m", messages=HELLO, **body)
    with api.sdk.chat.completions.stream(
        model="m", messages=HELLO, stream_options={"include_usage": True}, **body
    ) as s:
        return s.until_done().current_completion_snapshot


@pytest.mark.parametrize(("stream", "stride"), [(False, 1), (True, 1), (True, 4), (True, 999)])
def test_reasoning_text_and_calls_reach_the_client(api, stream, stride):
    api.recite(CALLS, stride)
    reply = ask(api, stream, tools=TOOLS, n=2, stop=["up", "Öban"])
    for choice in reply.choices:
        message = choice.message
        assert (message.reasoning, message.reasoning_content) == ("Look it up.",) * 2
        assert (message.role, message.content, choice.finish_reason) == ("assistant", "One moment.", "tool_calls")
        calls = [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls]
        assert calls == [("tide", {"port": "Öban", "days": 2}), ("ping", {})]
        assert len({call.id for call in message.tool_calls}) == 2
    usage, reasoning = reply.usage, api.text.tokenizer.encode("Look it up.\n</think>", 99)
    assert (usage.prompt_tokens, usage.completion_tokens) == (len(api.request.prompt), 2 * len(api.link.script))
    assert usage.completion_tokens_details.reasoning_tokens == 2 * len(reasoning)
    assert usage.prompt_tokens_details.cached_tokens == 1 and api.link.closed


def test_without_parallel_calls_the_sequence_ends_after_the_first(api):
    api.recite(CALLS)
    [choice] = ask(api, False, tools=TOOLS, parallel_tool_calls=False).choices
    assert [call.function.name for call in choice.message.tool_calls] == ["tide"]
    assert choice.finish_reason == "tool_calls" and api.link.ended == [100]


def test_tool_choice_none_keeps_the_prompt_and_forbids_tool_calls(api):
    offered = api.prompt(messages=HELLO, tools=TOOLS)
    assert api.request.grammar is None and not api.request.sampling.logit_bias
    assert api.prompt(messages=HELLO, tools=TOOLS, tool_choice="none") == offered
    assert api.request.sampling.logit_bias[api.text.tokenizer.added["<tool_call>"]] < -100


@pytest.mark.parametrize("stride", [1, 3, 999])
@pytest.mark.parametrize(("include", "text"), [(False, "one, tw"), (True, "one, two, t")])
def test_a_stop_string_ends_text_and_count_alike_at_any_stride(api, stride, include, text):
    api.recite("two, t</think>one, two, three, four", stride)
    reply = ask(api, True, stop="o, t", extra_body={"include_stop_str_in_output": include})
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (text, "stop")
    decode, count = api.text.tokenizer.decode, reply.usage.completion_tokens
    assert "one, two, t" in decode(api.link.script[:count]) and "one, two, t" not in decode(
        api.link.script[: count - 1]
    )


def test_logprobs_cover_every_token_with_its_bytes(api):
    api.recite("日本 🦩")
    [choice] = ask(api, True, logprobs=True, top_logprobs=2, reasoning_effort="none").choices
    assert b"".join(bytes(each.bytes) for each in choice.logprobs.content).decode() == "日本 🦩<|im_end|>"
    assert [top.logprob for top in choice.logprobs.content[0].top_logprobs] == [-1, -2]
    assert choice.message.content == "日本 🦩"


def test_the_chunks_have_the_shape_that_load_testers_read(api):
    options = {"include_usage": True, "continuous_usage_stats": True}
    *body, last = api.events(CHAT, messages=HELLO, stream_options=options, return_token_ids=True)
    assert body[0]["choices"][0]["delta"]["reasoning"] and body[0]["prompt_token_ids"] == api.request.prompt
    assert [chunk["choices"][0]["token_ids"] for chunk in body] == [[token] for token in api.link.script]
    assert [chunk["usage"]["completion_tokens"] for chunk in body] == [*range(1, len(body) + 1)]
    assert last["choices"] == [] and last["usage"] == body[-1]["usage"]


@pytest.mark.parametrize(
    ("body", "budget"),
    [({"reasoning_effort": "low"}, 2048), ({"reasoning_effort": "low", "thinking_token_budget": 0}, 0)],
)
def test_effort_and_budget_bound_the_reasoning(api, body, budget):
    api.ok(CHAT, messages=HELLO, **body)
    reasoning = api.request.reasoning
    assert (reasoning.budget, api.text.tokenizer.decode(reasoning.closing)) == (budget, "\n</think>\n\n")


def test_a_cap_is_cut_down_to_the_room_that_is_left(api):
    api.ok(CHAT, messages=HELLO, max_completion_tokens=64000, stop_token_ids=[5], seed=-1)
    assert api.request.max_tokens == 4096 - len(api.request.prompt)
    assert {5, IM_END} < set(api.request.stop_tokens) and api.request.sampling.seed == 2**64 - 1


def test_a_lost_engine_is_an_error_event_after_the_first_byte(api):
    api.link.failure = ApiError(503, "Lost.")
    first, error = api.events(CHAT, messages=HELLO)
    assert first["choices"] and error["error"]["message"] == "Lost." and api.link.closed


def test_a_whole_reply_starts_afresh_on_a_new_engine(api):
    api.recite("Once only")
    api.link.failure = Rerun()
    reply = ask(api, False, reasoning_effort="none")
    assert (reply.choices[0].message.content, reply.usage.completion_tokens) == ("Once only", len(api.link.script))


def test_a_waiting_stream_gets_comments(api, monkeypatch):
    monkeypatch.setattr(serving, "KEEP_ALIVE_SECONDS", 0.001)
    api.link.delay = 0.05
    text = api.post(CHAT, messages=HELLO, stream=True).text
    assert text.startswith(": keep-alive\n\n") and text.endswith("data: [DONE]\n\n")


def test_a_custom_tool_takes_free_text(api):
    patch = {"type": "custom", "custom": {"name": "patch", "format": {"grammar": {"definition": "start: diff"}}}}
    body = {"messages": HELLO, "tools": [patch, tool("tide")]}
    calls = [xml_call("patch", input='+ "a"'), xml_call("tide"), xml_call("patch", input="7")]
    api.recite("</think>" + "\n".join(calls))
    message = api.sdk.chat.completions.create(model="m", **body).choices[0].message
    first, second, third = message.tool_calls
    assert (first.custom.input, second.function.name, third.custom.input) == ('+ "a"', "tide", "7")
    deltas = [call for event in api.events(CHAT, **body) for call in event["choices"][0]["delta"].get("tool_calls", [])]
    assert [(each["index"], each["custom"]["input"]) for each in deltas if "custom" in each] == [(0, '+ "a"'), (2, "7")]
    assert {each["index"] for each in deltas if "function" in each} == {1}

    body["messages"] = [*HELLO, message.model_dump()]
    prompt = api.prompt(**body, tool_choice={"type": "custom", "custom": {"name": "patch"}})
    assert "start: diff" in prompt and "\n".join(calls) in prompt and "tide" not in api.request.grammar


def test_a_tools_image_that_the_model_cannot_read_does_not_end_the_loop(api):
    image = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}
    called = [{"role": "assistant", "tool_calls": [{"function": {"name": "look"}}]}, {"role": "tool", "content": "a"}]
    assert "[image left out" in api.prompt(messages=[*HELLO, *called, image])
    assert api.post(CHAT, messages=[*HELLO, *called, *HELLO, image]).status_code == 400


def test_store_is_accepted(api):
    assert api.prompt(messages=HELLO, store=True) == api.prompt(messages=HELLO)
