import json

import pytest

from pagemill.server.cluster.affinity import conversation_key


def key(**body):
    return conversation_key(json.dumps(body).encode())


def turns(*texts):
    roles = ["system", "user", "assistant", "user"]
    return [{"role": role, "content": text} for role, text in zip(roles, texts)]


@pytest.mark.parametrize("field", ["messages", "input"])
def test_a_conversation_keeps_its_key_and_others_with_its_system_prompt_do_not(field):
    first = key(**{field: turns("rules", "hello")})
    assert first == key(**{field: turns("rules", "hello", "hi", "more")}, temperature=0)
    assert first != key(**{field: turns("rules", "goodbye")})


def test_an_agent_keeps_its_key_while_its_billing_line_and_cache_marks_move():
    def text(words, **more):
        return {"type": "text", "text": words, **more}

    def system(turn, rules="rules"):
        return [text(f"x-anthropic-billing-header: cch={turn};"), text(rules, cache_control={})]

    first = key(system=system(1), messages=[{"role": "user", "content": [text("hello", cache_control={})]}])
    later = turns("", "hello", "hi", "more")[1:]
    assert first == key(system=system(2), messages=later) != key(system=system(2, "other rules"), messages=later)


def test_tasks_that_follow_one_description_of_the_environment_have_their_own_keys():
    def task(words, *later):
        return key(input=[*turns("rules", "cwd: /"), {"role": "user", "content": words}, *later])

    assert task("a") == task("a", {"type": "reasoning"}, *turns("", "more")) != task("b")


def test_a_plain_input_is_a_first_user_message():
    assert key(input="hello") == key(input=turns("rules", "hello", "hi", "more")[1:])


@pytest.mark.parametrize("prompt", ["x" * 2000, [7] * 2000])
def test_a_growing_prompt_keeps_its_key(prompt):
    assert key(prompt=prompt) == key(prompt=prompt + prompt) != key(prompt=prompt[:5])


def test_a_body_of_countless_objects_is_not_parsed():
    assert key(messages=[{}] * 2**18) != key(messages=[{}] * 2**18)


@pytest.mark.parametrize("body", [b"{", b"[]", b'{"messages": 5}', b"\xff", b'{"prompt": "\\ud800"}', b'{"a":' * 10**5])
def test_a_bad_body_goes_to_any_replica_to_be_refused_there(body):
    assert conversation_key(body) != conversation_key(body)
