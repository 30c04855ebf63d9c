"""What Ray Serve is asked for. No cluster is started."""

import socket
import sys
from types import SimpleNamespace

import pytest

from pagemill.server.cluster import launch


@pytest.fixture
def serve(monkeypatch):
    serve = SimpleNamespace(started=[], proxies={})
    serve.start, serve.status = lambda **options: serve.started.append(options), lambda: serve
    monkeypatch.setitem(sys.modules, "ray", SimpleNamespace(serve=serve))
    return serve


def test_only_a_private_cluster_goes_without_a_proxy(serve, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        monkeypatch.setattr(launch, "SERVE_PORT", taken := listener.getsockname()[1])
        launch.start_serve(shared=False)
        launch.start_serve(shared=True)
    private, shared = serve.started
    assert private["proxy_location"] == "Disabled"
    assert shared.keys() == {"http_options"} and shared["http_options"]["port"] > taken


def test_a_running_serve_is_left_as_it_is(serve):
    serve.proxies["node"] = "HEALTHY"
    launch.start_serve(shared=True)
    assert not serve.started


@pytest.mark.parametrize("replicas", [1, 4, 16])
def test_one_prefix_can_overflow_to_every_replica(replicas):
    assert launch.router_config(replicas)["request_router_kwargs"] == {"num_fallback_replicas": replicas - 1}
