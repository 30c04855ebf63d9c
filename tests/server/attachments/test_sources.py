"""Nothing is fetched or read unless it is allowed. Every host here is this test's own, on loopback."""

import asyncio
import contextlib
import os
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from pagemill.server.attachments import limits
from pagemill.server.attachments.limits import Unusable
from pagemill.server.attachments.sources import Sources
from pagemill.server.threads import in_thread


class Host(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        kind, _, target = self.path[1:].partition("?")
        if kind == "held":
            self.server.release.wait()
        self.send_response({"to": 302, "loop": 307, "missing": 404}.get(kind, 200))
        self.send_header("Location", target or self.path)
        if kind == "large":
            self.send_header("Content-Length", 2**30)
        self.end_headers()
        with contextlib.suppress(OSError):
            for _ in range({"endless": 10**5, "slow": 100}.get(kind, 1)):
                self.wfile.write(b"picture")
                time.sleep(0.02 * (kind == "slow"))

    def log_message(self, *args):
        pass


@contextlib.contextmanager
def host():
    with ThreadingHTTPServer(("127.0.0.1", 0), Host) as server:
        server.asked, server.name = [], f"127.0.0.1:{server.server_port}"
        server.release = threading.Event()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def hosts():
    with host() as allowed, host() as other:
        yield allowed, other


def read(sources, url, seconds=20):
    return sources.read(url, time.monotonic() + seconds)


def test_by_default_nothing_is_asked_for(hosts, tmp_path):
    (file := tmp_path / "a.png").write_bytes(b"picture")
    for url, flag in (
        (f"http://{hosts[0].name}/a", "--allowed-media-domains"),
        (file.as_uri(), "--allowed-local-media-path"),
    ):
        with pytest.raises(Unusable, match=f"Send a data URL, or set {flag}"):
            read(Sources(), url)
    assert not hosts[0].asked


def test_an_allowed_host_is_asked_and_may_redirect_to_itself(hosts):
    for name in (hosts[0].name, "127.0.0.1"):
        assert read(Sources(frozenset([name])), f"HTTP://{hosts[0].name}/to?/a") == b"picture"


def test_no_link_leads_to_another_host(hosts, tmp_path):
    allowed, other = hosts
    (file := tmp_path / "a.png").write_bytes(b"picture")
    targets = f"http://{other.name}/a", f"//{other.name}/a", file.as_uri()
    urls = [
        targets[0],
        f"http://{allowed.name}@{other.name}/a",
        *(f"http://{allowed.name}/to?{each}" for each in targets),
    ]
    for url in urls:
        with pytest.raises(Unusable, match="not in --allowed-media-domains"):
            read(Sources(frozenset([allowed.name]), tmp_path), url)
    assert len(allowed.asked) == 3 and not other.asked


@pytest.mark.parametrize(
    "path, cause",
    [
        ("loop", "redirects more"),
        ("missing", "HTTP 404"),
        ("large", "larger"),
        ("endless", "larger"),
        ("slow", "too long"),
    ],
)
def test_a_download_is_bounded(hosts, monkeypatch, path, cause):
    monkeypatch.setattr(limits, "MAX_BYTES", 1000)
    with pytest.raises(Unusable, match=cause):
        read(Sources(frozenset([hosts[0].name])), f"http://{hosts[0].name}/{path}", 0.2 if path == "slow" else 20)


@pytest.mark.parametrize("mixed", [False, True], ids=["alone", "after another host"])
def test_a_slow_host_holds_up_neither_data_urls_nor_other_hosts(hosts, monkeypatch, mixed):
    monkeypatch.setattr(limits, "FETCH_SECONDS", 600)
    slow, quick = hosts
    sources, quick_url = Sources(frozenset([slow.name, quick.name])), f"http://{quick.name}/a"

    def request(*urls):
        return asyncio.create_task(in_thread(1, lambda: [read(sources, url, 600) for url in urls], attachments=True))

    async def main():
        held = [request(*[quick_url] * mixed, f"http://{slow.name}/held") for _ in range(12)]
        try:
            async with asyncio.timeout(30):
                while len(slow.asked) < 8:
                    await asyncio.sleep(0.005)
                assert await request("data:,picture") == await request(quick_url) == [b"picture"]
        finally:
            slow.release.set()
        assert await asyncio.gather(*held) == [[b"picture"] * (1 + mixed)] * 12 and len(slow.asked) == 12

    asyncio.run(main())


def test_files_are_read_only_inside_the_folder(tmp_path, monkeypatch):
    (inside := tmp_path / "media").mkdir()
    for file in (inside / "a b é.png", tmp_path / "private.png", tmp_path / "media-too.png"):
        file.write_bytes(b"picture")
    (inside / "near").symlink_to("a b é.png")
    (inside / "far").symlink_to(tmp_path)
    os.mkfifo(inside / "pipe")
    sources, base = Sources(folder=inside.resolve()), inside.as_uri()
    assert {read(sources, url) for url in (f"{base}/near", f"{base}/a b é.png", f"{base}/a%20b%20%C3%A9.png")} == {
        b"picture"
    }
    outside = "/far/private.png", "/../private.png", "/%2e%2e/private.png", "-too.png", "/../absent.png"
    causes = dict.fromkeys(outside, "outside") | {"/pipe": "regular", "/absent": "No such", "/%00": "malformed"}
    monkeypatch.setattr(limits, "MAX_BYTES", 3)
    for ending, cause in (causes | {"/near": "larger"}).items():
        with pytest.raises(Unusable, match=cause):
            read(sources, base + ending)
