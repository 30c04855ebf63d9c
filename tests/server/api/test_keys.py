"""What one API key has computed is never reused for another."""

import pytest
from fastapi.testclient import TestClient
from llguidance import LLMatcher
from scripted import CHAT, COMPLETIONS, HELLO, MESSAGES, RESPONSES, Api, text_of

from pagemill.server.api.router import BODY_PATHS
from pagemill.server.settings import Settings
from pagemill.server.transport.middleware import guarded

BODIES = {
    CHAT: {"messages": HELLO},
    COMPLETIONS: {"prompt": ["a", "b"]},
    RESPONSES: {"input": "a", "text": {"format": {"type": "json_object"}}},
    MESSAGES: {"messages": HELLO},
}
ONE, TWO = {"x-api-key": "one"}, {"x-api-key": "two"}


@pytest.fixture
def submit():
    api = Api(text_of())
    client = TestClient(guarded(api.http.app, Settings(api_key=["one", "two"]), BODY_PATHS))

    def submit(route, headers, **fields):
        assert client.post(route, json=BODIES[route] | fields, headers=headers).status_code == 200
        return api.link.requests[-1]

    return submit


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", BODIES)
def test_a_prefix_is_shared_only_under_the_same_key_and_salt(submit, route, stream):
    def salt(headers, given=""):
        return submit(route, headers, cache_salt=given, stream=stream).cache_salt

    own = salt(ONE)
    assert len({own, salt(TWO), salt(ONE, "a"), salt(TWO, "a"), salt(TWO, own), salt(TWO, "one")}) == 6
    assert own == salt({"authorization": "Bearer one"}) == salt(ONE | {"authorization": "Bearer unused"})


def test_a_compiled_grammar_is_shared_only_under_the_same_key(submit):
    first, again, other = (
        submit(COMPLETIONS, key, guided_regex="a+", cache_salt=salt).grammar
        for key, salt in ((ONE, ""), (ONE, "a"), (TWO, ""))
    )
    assert first == again != other and LLMatcher.validate_grammar(first) == ""
