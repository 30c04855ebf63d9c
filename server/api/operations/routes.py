"""The operator's routes: health, version, metrics, the prefix cache and traces."""

from collections.abc import Iterable
from importlib import metadata
from types import SimpleNamespace

from fastapi import APIRouter, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, Metric, generate_latest
from starlette.responses import JSONResponse

from pagemill.engine.ipc import wire
from pagemill.server.engine_client.link import EngineLink
from pagemill.server.errors import ApiError

router = APIRouter(include_in_schema=False)
VERSION = metadata.version("pagemill")


@router.api_route("/health", methods=["GET", "HEAD"])
# SageMaker checks health at /ping.
@router.api_route("/ping", methods=["GET", "HEAD", "POST"])
async def health(request: Request) -> Response:
    request.app.state.link.check_health()
    return Response()


@router.get("/version")
async def version() -> Response:
    return JSONResponse({"version": VERSION})


@router.post("/reset_prefix_cache")
async def reset_prefix_cache(request: Request) -> Response:
    """The engine runs its commands in order, so any later request finds the cache empty."""
    request.app.state.link.check_health()
    request.app.state.link.engine.send(wire.ResetPrefixCache())
    return JSONResponse({"success": True})


@router.get("/metrics")
async def metrics(request: Request) -> Response:
    return exposition(metric_families(request.app))


@router.post("/start_profile")
async def start_profile(request: Request) -> Response:
    _profile_folder(request)
    await request.app.state.link.engine.profile(None)
    return Response()


@router.post("/stop_profile")
async def stop_profile(request: Request) -> dict[str, str]:
    return {"trace": await request.app.state.link.engine.profile(_profile_folder(request))}


def metric_families(app: FastAPI) -> Iterable[Metric]:
    link: EngineLink = app.state.link
    return link.metrics.families(app.state.names.base[0], link.info, app.state.settings.enable_prefix_caching)


def exposition(families: Iterable[Metric]) -> Response:
    return Response(generate_latest(SimpleNamespace(collect=lambda: families)), media_type=CONTENT_TYPE_PLAIN_0_0_4)


def _profile_folder(request: Request) -> str:
    if not (folder := request.app.state.settings.profile_dir):
        raise ApiError(404, "Profiling is off. Start the server with --profile-dir FOLDER.")
    request.app.state.link.check_health()
    return str(folder)
