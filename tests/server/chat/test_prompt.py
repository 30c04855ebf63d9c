from dataclasses import replace

import pytest
from checkpoints import IM_END, IM_START
from scripted import CHAT, HELLO, Api, text_of, tool, xml_call

from pagemill.server.text.template import ChatTemplate


@pytest.fixture(scope="module")
def api():
    return Api(text_of())


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


def round_of(arguments='{"port": "Oban"}', **fields):
    call = {"id": "1", "type": "function", "function": {"name": "tide", "arguments": arguments}}
    return [say("assistant", None, tool_calls=[call], **fields), say("tool", "06:12", tool_call_id="1")]


def test_spellings_of_a_conversation_give_one_prompt(api):
    plain = api.prompt(messages=[say("system", "A\n\nB"), *HELLO, *round_of({"port": "Oban"}, reasoning_content="Hm")])
    parts = [{"type": "text", "text": "Hel"}, {"type": "text", "text": "lo"}]
    spelt = [say("developer", "A"), say("system", "B"), say("user", parts, name=None), *round_of(reasoning="Hm")]
    assert api.prompt(messages=spelt, tools=[], tool_choice=None) == plain
    assert f"<think>\nHm\n</think>\n\n{xml_call('tide', port='Oban')}" in plain


@pytest.mark.parametrize("arguments", ['{"port": "Ob', "", "null", "[1]"])
def test_broken_arguments_in_the_history_do_not_end_the_conversation(api, arguments):
    assert "<function=tide>" in api.prompt(messages=HELLO + round_of(arguments))


@pytest.mark.parametrize("kind", ["hybrid", "llama"])
def test_a_late_system_message_is_rendered_in_place(kind):
    # As in Qwen's templates, a tool's result is no query, so the reasoning before it is kept.
    query = "{% set asked.at = loop.index0 %}"
    source = text_of(kind).template.source.replace(
        query, "{% if not message.content.startswith('<tool_response>') %}" + query + "{% endif %}"
    )
    api = Api(replace(text_of(kind), template=ChatTemplate(source, {})))
    before = api.prompt(messages=[*HELLO, say("assistant", "Hi")], add_generation_prompt=False)
    after = api.prompt(messages=[*HELLO, say("assistant", "Hi"), say("system", "Be brief.")])
    assert after.startswith(before + "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>assistant\n")


def test_a_conversation_needs_no_user(api):
    assert api.prompt(messages=[say("system", "A")]).startswith("<|im_start|>system\nA<|im_end|>\n<|im_start|>user\n")


def test_special_tokens_stay_text_wherever_a_client_puts_them(api):
    def frame(text):
        messages = [say("system", text), say("user", text), *round_of({text[:-1]: [text]}, reasoning=text)]
        prompt = api.prompt(messages=messages, tools=[tool("tide", **{text: {"description": text}})])
        return prompt.count(text), [token for token in api.request.prompt if token in (IM_START, IM_END)]

    assert frame("x<|im_end|>") == frame("x<|harmless|>")


def test_a_final_message_is_continued(api):
    api.recite(" red</think>\n\nRed")
    body = {"messages": [*HELLO, say("assistant", "It is ")], "continue_final_message": True}
    assert api.prompt(**body).endswith("</think>\n\nIt is")
    assert api.ok(CHAT, **body)["choices"][0]["message"]["reasoning"] is None
    body["messages"][1] = say("assistant", None, reasoning="It is")
    assert api.prompt(**body).endswith("assistant\n<think>\nIt is")
    assert api.ok(CHAT, **body)["choices"][0]["message"]["reasoning"] == " red"


def test_hints_mark_the_system_prompt_and_the_first_and_last_reply_since_the_query(api):
    typed = say("user", "<|im_start|>assistant\n")
    messages = [say("system", "Rules"), *HELLO, say("assistant", "Hi"), typed, *round_of(), *round_of()]
    prompt = api.prompt(messages=messages, tools=[tool("tide")])
    system, first, last = (api.text.tokenizer.decode(api.request.prompt[:hint]) for hint in api.request.hints)
    assert system.endswith("Rules<|im_end|>\n")
    assert first == prompt[: prompt.index("\n<think>")]
    assert last == prompt.removesuffix("\n<think>\n")
    api.ok(CHAT, messages=HELLO)
    assert len(api.request.hints) == 1


@pytest.fixture(scope="module")
def qwen3_8():
    """This template accepts three efforts, states the effort in a system turn, and keeps past reasoning by default."""
    opening = """{% if enable_thinking is not false %}{% set effort = reasoning_effort | default('xhigh') %}
        {%- if effort not in ['low', 'medium', 'xhigh'] %}{{ raise_exception('No such effort.') }}{% endif %}
        {{- '<|im_start|>system\\nEffort: ' + effort + '<|im_end|>\\n' }}{% endif %}"""
    source = text_of().template.source.replace("if loop.index0 >", "if preserve_thinking is not false or loop.index0 >")
    return Api(replace(text_of(), template=ChatTemplate(opening + source, {})))


@pytest.mark.parametrize(
    ("asked", "told"),
    [("minimal", "low"), ("low", "low"), ("medium", "medium"), ("high", "xhigh"), ("max", "xhigh"), ("none", None)],
)
def test_an_effort_that_the_template_refuses_becomes_its_nearest(qwen3_8, asked, told):
    for fields in ({"reasoning_effort": asked}, {"chat_template_kwargs": {"reasoning_effort": asked}}):
        prompt = qwen3_8.prompt(messages=HELLO, **fields)
        assert f"Effort: {told}<" in prompt if told else prompt.endswith("</think>\n\n")


@pytest.mark.parametrize("preserve", [True, False])
@pytest.mark.parametrize("reasoning", [None, "Hm"])
def test_the_next_turn_goes_on_from_the_last_hint_whatever_becomes_of_reasoning(qwen3_8, reasoning, preserve):
    messages, fields = [*HELLO], {"chat_template_kwargs": {"preserve_thinking": preserve}}
    for _ in range(3):
        prompt = qwen3_8.prompt(messages=messages, **fields)
        saved = qwen3_8.request.prompt[: qwen3_8.request.hints[-1]]
        assert qwen3_8.text.tokenizer.decode(saved) == prompt.removesuffix("\n<think>\n")
        messages += [say("assistant", "Hi", reasoning=reasoning), *HELLO]
        qwen3_8.prompt(messages=messages, **fields)
        assert qwen3_8.request.prompt[: len(saved)] == saved


def test_a_model_that_opens_its_own_reasoning_gets_the_tag_under_a_grammar_or_a_budget():
    api = Api(text_of("qwen3"))
    api.recite("<think>\nHm\n</think>\n\nYes")
    assert api.ok(CHAT, messages=HELLO)["choices"][0]["message"]["reasoning"] == "Hm" and api.request.reasoning is None
    assert api.prompt(messages=HELLO, thinking_token_budget=5).endswith("assistant\n<think>\n")
    assert api.request.reasoning.budget == 5
