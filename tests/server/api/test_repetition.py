"""The field `repetition_detection`."""

import itertools

import pytest
from scripted import CHAT, COMPLETIONS, HELLO, MESSAGES, Api, text_of

from pagemill.server.fields.sampling import RepetitionDetection
from pagemill.server.repetition import RepetitionDetector

THRICE = {"repetition_detection": {"max_pattern_size": 2, "min_count": 3}}


@pytest.fixture
def api():
    api = Api(text_of())
    api.recite("9" + "12" * 10)
    return api


@pytest.mark.parametrize(("least", "most", "count"), [(0, 1, 4), (1, 4, 2), (2, 3, 3), (3, 3, 2)])
def test_the_detector_agrees_with_the_definition(least, most, count):
    params = RepetitionDetection(min_pattern_size=least, max_pattern_size=most, min_count=count)
    for tokens in itertools.product((0, 1), repeat=9):
        detector = RepetitionDetector(params)
        for end, token in enumerate(tokens, 1):
            head = tokens[:end]
            loops = any(head[-size * count :] == head[-size:] * count for size in range(least or 1, most + 1))
            assert detector.push(token) == loops


@pytest.mark.parametrize("stride", [1, 3, 99])
@pytest.mark.parametrize(
    ("fields", "text", "finish", "reason"),
    [
        ({}, "9121212", "repetition", "repetition_detected"),
        ({"min_tokens": 10}, "9121212121", "repetition", "repetition_detected"),
        ({"max_tokens": 7}, "9121212", "length", None),
        ({"stop": "121212"}, "9", "stop", "121212"),
        ({"stop": "23"}, "9121212", "repetition", "repetition_detected"),
        ({"repetition_detection": {}}, "9" + "12" * 10, "stop", None),
    ],
)
def test_each_choice_ends_at_its_loop(api, stride, fields, text, finish, reason):
    api.link.stride = stride
    choices = api.ok(COMPLETIONS, **{"prompt": "1212", "n": 2, "max_tokens": 99} | THRICE | fields)["choices"]
    assert [(each["text"], each["finish_reason"], each["stop_reason"]) for each in choices] == [
        (text, finish, reason)
    ] * 2


def test_no_route_passes_a_loop_off_as_a_whole_reply(api):
    assert api.events(CHAT, messages=HELLO, **THRICE)[-1]["choices"][0]["finish_reason"] == "repetition"
    assert api.link.ended == [100]
    assert api.sdk.responses.create(model="m", input="a", extra_body=THRICE).status == "incomplete"
    assert api.ok(MESSAGES, messages=HELLO, **THRICE)["stop_reason"] == "max_tokens"


@pytest.mark.parametrize(
    "params", [{"max_pattern_size": 2}, {"min_pattern_size": 2}, {"max_pattern_size": 1025, "min_count": 2}]
)
def test_settings_that_cannot_work_are_refused(api, params):
    error = api.post(COMPLETIONS, prompt="a", repetition_detection=params).json()["error"]
    assert error["param"].startswith("repetition_detection")
