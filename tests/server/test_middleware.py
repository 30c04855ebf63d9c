import asyncio
import logging

import httpx
import pytest
from fastapi import FastAPI, Request

from pagemill.server.protocol.dialects import add_error_handlers
from pagemill.server.settings import Settings
from pagemill.server.transport.middleware import guarded

KEY = {"authorization": "Bearer sesame"}


def call(method, path, root_path="", **arguments):
    app = FastAPI()
    add_error_handlers(app)

    @app.get("/health")
    async def health():
        return {}

    @app.post("/echo")
    async def echo(request: Request):
        return {"size": len(await request.body()), "id": request.state.request_id}

    async def main():
        settings = Settings(
            api_key=["other", "sesame"],
            max_body_bytes=100,
            allowed_origins=["https://app.example/"],
            root_path=root_path,
        )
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
