import base64
import io
import re
import socket

import pytest
from fake_openai import Fake, fake_server

from pagemill.server.cli import main

USAGE = {"choices": [], "usage": {"completion_tokens": 3}}


def delta(finish=None, **fields):
    return {"choices": [{"delta": fields, "finish_reason": finish}]}


@pytest.fixture
def server(monkeypatch):
    async def events(self, body, how):
        yield delta(reasoning_content="Hm.")
        if body["messages"][-1]["content"] == "fail":
            yield {"error": {"message": "the engine was lost"}}
        yield delta(content="[bold]Rhine\x1b]0;title\x07")
        if body["messages"][-1]["content"] != "hang up":
            for event in (delta("stop"), USAGE, "[DONE]"):
                yield event

    monkeypatch.setattr(Fake, "events", events)
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with fake_server(key="sesame") as fake:
        yield fake


def chat(server, monkeypatch, *lines):
    monkeypatch.setattr("sys.stdin", io.StringIO("\n".join(lines)))
    assert main(["chat", "--url", server.url, "--api-key", "sesame", "--system-prompt", "Be brief."]) == 0
    return [body["messages"] for body in server.bodies]


def test_reasoning_is_dim_a_reply_stays_text_and_its_speed_follows(server, monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    assert main(["chat", "--url", f"{server.url}/v1/", "--api-key", "sesame", "-q", "A river?"]) == 0
    out, err = capsys.readouterr()
    assert out == "\x1b[2mHm.\x1b[0m\n\n[bold]Rhine]0;title\n"
    assert re.search(r"3 tokens, the first after [\d.]+ s, then [\d,.]+ tokens/s", err)
    assert server.bodies[0]["model"] == "fake"


def test_the_history_has_every_turn_that_succeeded(server, monkeypatch, capsys):
    *_, later, cleared = chat(server, monkeypatch, "one", "fail", "hang up", "", "two", "/clear", "three")
    assert [message["content"][:9] for message in later] == ["Be brief.", "one", "[bold]Rhi", "two"]
    assert later[2]["reasoning_content"] == "Hm." and [each["content"] for each in cleared] == ["Be brief.", "three"]
    err = capsys.readouterr().err
    assert "the engine was lost" in err and "ended the reply early" in err


@pytest.mark.parametrize("dropped", ["'{}/a b.jpg'", r"{}/a\ b.jpg"])
def test_an_image_goes_with_the_next_message_only(server, monkeypatch, capsys, tmp_path, dropped):
    (tmp_path / "a b.jpg").write_bytes(b"pixels")
    lines = "/image", f"/image {tmp_path}/none.png", f"/image {dropped.format(tmp_path)}", "What?", "And?"
    *_, first, _, second = chat(server, monkeypatch, *lines)[-1]
    image = {"url": "data:image/jpeg;base64," + base64.b64encode(b"pixels").decode()}
    assert first["content"] == [{"type": "image_url", "image_url": image}, {"type": "text", "text": "What?"}]
    assert second["content"] == "And?" and "none.png cannot be read" in capsys.readouterr().err


def test_a_wrong_key_and_an_absent_server_are_one_line_each(server, capsys):
    assert main(["chat", "--url", server.url]) == 1
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        assert main(["chat", "--url", f"http://127.0.0.1:{unused.getsockname()[1]}"]) == 1
    key, absent = capsys.readouterr().err.splitlines()
    assert "401: wrong key" in key and "--api-key" in key and "pagemill serve" in absent
