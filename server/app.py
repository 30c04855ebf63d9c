"""Puts a server together: the model's files, its text side, the link to its engine, and the routes."""

import logging
from importlib.metadata import version
from pathlib import Path

from fastapi import FastAPI

from pagemill.engine.checkpoint import hub
from pagemill.engine.checkpoint.config import read_config
from pagemill.engine.ipc.messages import EngineInfo
from pagemill.engine.start.preflight import nvidia_present
from pagemill.server import page, routes
from pagemill.server.engine_client.link import EngineLink
from pagemill.server.protocol.dialects import add_error_handlers
from pagemill.server.settings import Settings
from pagemill.server.text import load_text

log = logging.getLogger("pagemill")

GPU_MODEL, CPU_MODEL = "Qwen/Qwen3.5-4B", "Qwen/Qwen3.5-0.8B"


def create_app(settings: Settings) -> FastAPI:
    """The engine is not yet started: await `app.state.link.start()`."""
    name, folder = find_model(settings)
    read_config(folder)  # a wrong folder is better told by this than by its missing tokenizer
    app = FastAPI(title="pagemill", version=version("pagemill"), docs_url=None, redoc_url=None)
    app.state.settings = settings
    app.state.model_names = settings.served_model_name or [name]
    app.state.text = load_text(folder, settings)
    app.state.link = EngineLink(settings.engine_options(folder, app.state.text.token_count), settings)
    for router in (routes.router, page.router):
        app.include_router(router)
    add_error_handlers(app)
    return app


def find_model(settings: Settings, weights: bool = True) -> tuple[str, Path]:
    """The model's name, and its folder on this machine."""
    weights = weights and settings.load_format != "dummy"
    if settings.model:
        return settings.model, hub.fetch(settings.model, settings.revision, weights)
    gpu = settings.device == "cuda" or (settings.device == "auto" and settings.kernels != "cpu" and nvidia_present())
    name = GPU_MODEL if gpu else CPU_MODEL
    try:
        return name, hub.fetch(name, settings.revision, weights)
    except hub.HubRefused as error:
        if gpu or not settings.fallback_model:
            raise
        log.warning("*** Serving %s instead of %s. %s ***", settings.fallback_model, name, error)
        return settings.fallback_model, hub.fetch(settings.fallback_model, None, weights)


def announce(info: EngineInfo) -> None:
    length = min(1024, info.max_model_len)
    seats = min(info.max_num_seqs, info.pool_blocks // (info.state_blocks + -(-length // info.block_tokens)))
    pool = f"{_size(info.pool_blocks * info.block_bytes)} in {info.pool_blocks:,} blocks of {info.block_tokens} tokens"
    log.info(f"Device   {info.device_name}, {info.dtype}, {info.kernels} kernels, speculation {info.speculation}")
    log.info(f"Weights  {_size(info.weight_bytes)}")
    log.info(f"Pool     {pool}" + (f"; a sequence's state takes {info.state_blocks}" if info.state_blocks else ""))
    log.info(f"Seats    {seats:,} at {length:,} tokens each, {info.max_num_seqs:,} at most")
    log.info(f"Context  {info.max_model_len:,} tokens at most")
    log.info("Start    " + ", ".join(f"{phase} {seconds:.1f} s" for phase, seconds in info.phases.items()))
    for warning in info.warnings:
        log.warning("*** %s ***", warning)


def _size(count: int) -> str:
    return f"{count / 2**30:.2f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"
