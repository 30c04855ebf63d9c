import asyncio
import logging

import httpx
import pytest
from fastapi import FastAPI, Request

from pagemill.server.api.errors import add_error_handlers
from pagemill.server.settings import Settings
from pagemill.server.transport.middleware import guarded

KEY = {"authorization": "Bearer sesame"}


def call(method, path, root_path="", flags=None, **arguments):
    app = FastAPI()
    add_error_handlers(app)

    @app.get("/health")
    async def health():
        return {}

    @app.post("/echo")
    @app.post("/v1/chat/completions")
    async def echo(request: Request):
        return {"size": len(await request.body()), "id": request.state.request_id}

    async def main():
        given = (
            {"api_key": ["other", "sesame"], "allowed_origins": ["https://app.example/"]} if flags is None else flags
        )
        settings = Settings(max_body_bytes=100, root_path=root_path, **given)
        transport = httpx.ASGITransport(guarded(app, settings, {"/echo"}))
        async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1") as client:
            return await client.request(method, path, **arguments)

    return asyncio.run(main())


@pytest.mark.parametrize("header", [b"", b"Bearer", b"Bearer sesam", b"Basic sesame", b"sesame", b"Bearer \xff"])
def test_a_wrong_key_is_refused(header):
    reply = call("POST", "/echo", headers={"authorization": header})
    assert reply.status_code == 401 and reply.json()["error"]["code"] == "invalid_api_key"


def test_only_the_listed_paths_are_open():
    assert [call("GET", path).status_code for path in ("/health", "/health/x", "/live")] == [200, 401, 401]
    assert call("POST", "/echo", headers={"authorization": "bearer other"}).status_code == 200


@pytest.mark.parametrize(
    ("path", "status"), [("/health", 200), ("/qwen/health", 200), ("/qwenhealth", 401), ("/qwen/qwen/health", 401)]
)
def test_a_route_answers_with_and_without_the_root_path(path, status):
    assert call("GET", path, root_path="qwen/").status_code == status
    assert call("POST", path.replace("health", "echo"), root_path="qwen/").status_code == 401


@pytest.mark.parametrize("declared", [True, False])
@pytest.mark.parametrize(("size", "status"), [(100, 200), (101, 413)])
def test_the_bodys_limit(declared, size, status):
    async def pieces():
        yield b"x" * 60
        yield b"x" * (size - 60)

    reply = call("POST", "/echo", headers=KEY, content=b"x" * size if declared else pieces())
    assert reply.status_code == status and (status == 413 or reply.json()["size"] == size)


def test_a_wrong_path_gets_openais_error_and_a_hint():
    reply = call("POST", "/chat/completions", headers=KEY)
    assert (reply.status_code, reply.json()["error"]["param"]) == (404, None)
    assert "POST /chat/completions. The base URL ends in /v1" in reply.json()["error"]["message"]
    assert set(reply.json()["error"]) == {"message", "type", "param", "code"}


@pytest.mark.parametrize(
    ("path", "hint"),
    [
        ("/v1/embeddings", "pagemill does not offer this route."),
        ("/rerank", "pagemill does not offer this route."),
        ("/v1/echo", "That route is at /echo, without /v1."),
        ("/v1/v1/chat/completions", "and not for an Anthropic one."),
    ],
)
def test_a_404_blames_the_base_url_only_if_another_would_find_the_route(path, hint):
    for root_path in ("", "/qwen"):
        assert call("POST", root_path + path, root_path, headers=KEY).json()["error"]["message"].endswith(hint)


def test_a_request_has_an_id_and_one_line_without_secrets(caplog):
    caplog.set_level(logging.INFO, "pagemill")
    reply = call("POST", "/echo?key=sesame", headers=KEY | {"x-request-id": "mine-1"}, content="a private prompt")
    assert reply.headers["x-request-id"] == reply.json()["id"] == "mine-1"
    odd = call("POST", "/a%0Aforged", headers=KEY | {"x-request-id": "has spaces"})
    call("GET", "/health")
    first, second = (record.getMessage() for record in caplog.records if record.name == "pagemill")
    assert first.startswith("mine-1 127.0.0.1 POST /echo 200 ") and "sesame" not in first and "private" not in first
    assert second.startswith(odd.headers["x-request-id"]) and "spaces" not in second and "\n" not in second


@pytest.mark.parametrize(("origin", "allowed"), [("https://app.example", True), ("https://else.example", False)])
def test_a_preflight_needs_no_key_but_a_listed_origin(origin, allowed):
    asking = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
    reply = call("OPTIONS", "/echo", headers={"origin": origin, **asking})
    assert (reply.headers.get("access-control-allow-origin") == origin) is allowed


@pytest.mark.parametrize(
    ("origin", "host", "status"),
    [
        ("https://else.example", "127.0.0.1:8000", 403),
        ("HTTP://else.example", "127.0.0.1:8000", 403),
        ("null", "127.0.0.1:8000", 403),
        ("null", "", 403),
        ("http://localhost:3000", "localhost:8000", 403),
        ("http://localhost", "localhost:8000", 403),
        ("http://localhost:8000", "127.0.0.1:8000", 403),
        ("http://else.example:8000", "else.example:8000", 403),
        ("http://127.0.0.1.else.example", "127.0.0.1.else.example", 403),
        ("http://localhost.else.example", "localhost.else.example", 403),
        (b"http://[\xff", b"[\xff", 403),
        ("http://localhost:8000", "LocalHost:8000", 200),
        ("https://192.0.2.7", "192.0.2.7", 200),
        ("http://[::1]:8000", "[::1]:8000", 200),
        ("http://[::1]", "[::1]", 200),
        ("chrome-extension://abc", "127.0.0.1:8000", 200),
        ("tauri://localhost", "127.0.0.1:8000", 200),
        (None, "llm.example", 200),
    ],
)
def test_only_the_servers_own_page_may_call_it(origin, host, status):
    reply = call("POST", "/echo", flags={}, headers={"host": host} | ({"origin": origin} if origin else {}))
    assert reply.status_code == status and ("--allowed-origins" in reply.text) == (status == 403)


@pytest.mark.parametrize(
    ("flags", "origin", "key", "status"),
    [
        ({"allowed_origins": ["https://app.example/"]}, "https://app.example", "", 200),
        ({"allowed_origins": ["https://app.example"]}, "https://app.example:444", "", 403),
        ({"allowed_origins": ["*"]}, "null", "", 200),
        ({"api_key": ["sesame"]}, "https://app.example", "sesame", 200),
        ({"api_key": ["sesame"]}, "https://app.example", "wrong", 403),
        ({"api_key": ["sesame"], "allowed_origins": ["*"]}, "https://app.example", "wrong", 401),
        ({}, "https://app.example", "any", 403),
    ],
)
def test_a_listed_origin_or_a_valid_key_lets_another_page_in(flags, origin, key, status):
    assert call("POST", "/echo", flags=flags, headers={"origin": origin, "x-api-key": key}).status_code == status
