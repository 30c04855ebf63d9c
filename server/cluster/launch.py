"""Starts or joins a Ray cluster, deploys the replicas on it, and serves until told to stop."""

import contextlib
import importlib.util
import logging
import math
import os
import re
import secrets
import signal
import socket
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import uvloop

from pagemill.engine import sizing
from pagemill.engine.checkpoint import hub
from pagemill.engine.errors import StartupError
from pagemill.server.cluster.replica import Replica
from pagemill.server.cluster.switchboard import Switchboard
from pagemill.server.logs.start import announce
from pagemill.server.model import Model, open_model
from pagemill.server.settings import Settings
from pagemill.server.transport import hosting

log = logging.getLogger("pagemill")

ROUTER = "ray.serve.experimental.consistent_hash_router.ConsistentHashRouter"
# This is the default port of Ray Serve's HTTP proxy.
SERVE_PORT = 8000


def run(settings: Settings, listener: socket.socket) -> None:
    if not importlib.util.find_spec("ray"):
        raise StartupError("--replicas needs Ray. Install the extra pagemill[ray], or: pip install 'ray[serve]>=2.61'")
    with _cluster(settings.ray_address):
        from ray import serve

        from pagemill.server.cluster.front import Front

        logging.getLogger("ray.serve").setLevel("WARNING")
        name = f"pagemill-{secrets.token_hex(4)}"
        try:
            model = open_model(settings, weights=False)
            switchboard = _start_switchboard()
            handle, served = _deploy(settings, model, name, switchboard)
            announce(handle.info.remote().result(), model.text, model.names.adapters)
            front = Front(handle, switchboard)
            title = f"{settings.replicas} replicas of {served}"
            uvloop.run(hosting.host(front, front, settings, listener, title, front.metrics))
        finally:
            if settings.ray_address:
                # The cluster and its other applications keep running.
                serve.delete(name)


@contextlib.contextmanager
def _cluster(address: str | None) -> Iterator[None]:
    on_sigterm = signal.getsignal(signal.SIGTERM)
    with tempfile.TemporaryDirectory() as home:
        if address:
            _join(address)
        else:
            _start_private_cluster(Path(home))
        # `ray.init` installs its own handler, so ours is restored.
        signal.signal(signal.SIGTERM, on_sigterm)
        import ray

        try:
            yield
        finally:
            ray.shutdown()


def _join(address: str) -> None:
    import ray

    try:
        ray.init(address, logging_level="ERROR")
    except (ConnectionError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise StartupError(f"Ray at {address} cannot be joined ({reason}). Check --ray-address.") from None


def _start_private_cluster(home: Path) -> None:
    """Starts Ray on loopback, with a token that only its own processes know. Ray reads these variables at import."""
    os.environ |= {
        # Despite its name, this keeps a node on loopback on every operating system.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
    }
    import ray

    real_home = str(Path.home())
    os.environ["HOME"] = str(quiet_home(home))
    try:
        ray.init("local", include_dashboard=False, logging_level="ERROR", runtime_env={"env_vars": {"HOME": real_home}})
    finally:
        os.environ["HOME"] = real_home


def quiet_home(folder: Path) -> Path:
    """Prepares a home folder for the Ray head.

    Without this file, the head node queries cloud metadata services, even with usage statistics off.
    """
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    return folder


def _start_switchboard() -> Any:
    """Starts the actor on the front end's node, so that it survives the loss of any other node."""
    import ray

    here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    return ray.remote(num_cpus=0, label_selector=here, max_restarts=-1, max_task_retries=-1)(Switchboard).remote()


def _deploy(settings: Settings, model: Model, name: str, switchboard: Any) -> tuple[Any, str]:
    import ray
    from ray import serve

    assert settings.replicas
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    gpus = int(sum(node.get("GPU", 0) for node in nodes))
    on_gpu = settings.device == "cuda" or (settings.device == "auto" and settings.kernels != "cpu" and gpus > 0)
    resources = (
        {"num_gpus": gpus_each(settings, gpus)} if on_gpu else {"num_cpus": _cores_each(nodes, settings.replicas)}
    )
    own = _replica_settings(settings.model_copy(update={"device": "cuda"}) if on_gpu else settings, model)
    deployment = serve.deployment(
        Replica,
        num_replicas=settings.replicas,
        ray_actor_options=resources,
        # When all of a replica's slots are taken, the next replica on the hash ring gets its new requests.
        max_ongoing_requests=settings.max_num_seqs or (sizing.SMALL_GPU if on_gpu else sizing.CPU).slots,
        max_queued_requests=max(1, settings.max_queued_requests),
        request_router_config=router_config(settings.replicas),
        health_check_period_s=1,
        max_constructor_retry_count=2,
        logging_config={"log_level": "WARNING", "enable_access_log": False},
    )
    try:
        start_serve(shared=bool(settings.ray_address))
        return serve.run(deployment.bind(own, switchboard), name=name, route_prefix=None), own.served_model_name[0]
    except RuntimeError as error:
        if cause := re.search(r"StartupError: (.*)", str(error)):
            raise StartupError(cause[1]) from None
        raise


def router_config(replicas: int) -> dict[str, Any]:
    """Returns router settings with which any replica may take a request.

    By default, Ray offers a request to only two replicas after the one that its key hashes to.
    """
    return {"request_router_class": ROUTER, "request_router_kwargs": {"num_fallback_replicas": replicas - 1}}


def start_serve(shared: bool) -> None:
    """Starts Ray Serve. The first client to start it fixes its settings.

    On a shared cluster, other applications need its HTTP proxy.
    """
    from ray import serve

    if not shared:
        serve.start(proxy_location="Disabled", logging_config={"log_level": "CRITICAL"})
    elif not serve.status().proxies:
        # This server itself may be listening on Serve's default port.
        port = next(filter(_is_free, range(SERVE_PORT, 2**16)))
        serve.start(http_options={"port": port})
        # There is still no proxy if Serve was already running without one.
        if serve.status().proxies:
            log.info("Ray Serve was started on the cluster, with its HTTP proxy on port %d.", port)


def _is_free(port: int) -> bool:
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError:
        return False
    return True


def _replica_settings(settings: Settings, model: Model) -> Settings:
    """Pins the model, tokenizer and adapters, so that every replica loads the same commits.

    Only the front end checks API keys, so the replicas get none.
    """
    name, revision = hub.pinned(model.name, Path(model.options.folder))
    where, tokenizer = {"model": name, "revision": revision}, Path(model.options.tokenizer or "")
    if merged := model.merged:
        base, commit = hub.pinned(str(merged.base_settings.model), Path(model.options.folder))
        name, revision = hub.pinned(model.name, merged.folder)
        where = {"model": name, "revision": revision, "base_model": f"{base}@{commit}" if commit else base}
    if settings.tokenizer and Path(settings.tokenizer).expanduser().is_dir():
        where["tokenizer"] = str(tokenizer)
    elif settings.tokenizer:
        where["tokenizer_revision"] = tokenizer.name
    if settings.draft_model and Path(settings.draft_model).expanduser().exists():
        where["draft_model"] = str(Path(settings.draft_model).expanduser().absolute())
    if settings.quantizes_to_fit:
        where["quantization"] = "auto"
    modules = []
    for alias, _, path in (entry.partition("=") for entry in settings.lora_modules):
        adapter = Path(model.names.adapters[alias].weights.folder)
        source = adapter if Path(path).expanduser().is_dir() else f"{path.partition('@')[0]}@{adapter.name}"
        modules.append(f"{alias}={source}")
    return settings.model_copy(
        update={**where, "served_model_name": model.names.base, "lora_modules": modules, "api_key": []}
    )


def gpus_each(settings: Settings, gpus: int) -> int:
    """Returns the GPUs per replica. Ray takes an actor's GPUs from one machine, and makes only those visible to it."""
    replicas, each = settings.replicas or 1, settings.tensor_parallel_size
    # An external cluster may still scale up, so only a private one is checked.
    if gpus < replicas * each and not settings.ray_address:
        needed = f"{each} GPUs" if each > 1 else "a GPU"
        raise StartupError(f"{replicas} replicas need {needed} each, and there are {gpus}. Lower --replicas.")
    return each


def _cores_each(nodes: list[dict[str, float]], replicas: int) -> float:
    """Returns the CPU cores per replica. Ray sets the replica's thread count to this."""
    cores = [node["CPU"] for node in nodes if node.get("CPU")] or [1]
    share = min(cores) / math.ceil(replicas / len(cores))
    return math.floor(share) if share >= 1 else math.floor(share * 100) / 100
