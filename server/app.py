"""Puts a server together: the model's files, its text side, the link to its engine, and the routes."""

import logging
from importlib.metadata import version

from fastapi import FastAPI

from pagemill.engine.ipc.messages import EngineInfo
from pagemill.server import page, routes
from pagemill.server.engine_client.link import EngineLink
from pagemill.server.model import open_model
from pagemill.server.protocol.dialects import add_error_handlers
from pagemill.server.settings import Settings

log = logging.getLogger("pagemill")


def create_app(settings: Settings) -> FastAPI:
    """The engine is not yet started: await `app.state.link.start()`."""
    model = open_model(settings)
    app = FastAPI(
        title="pagemill",
        version=version("pagemill"),
        servers=[{"url": settings.root_path}] if settings.root_path else None,
        openapi_url=None if settings.disable_fastapi_docs else "/openapi.json",
        docs_url=None,
        redoc_url=None,
    )
    app.state.settings = settings
    app.state.model_names = settings.served_model_name or [model.name]
    app.state.text = model.text
    app.state.link = EngineLink(model.options, settings)
    for router in (routes.router, page.router):
        app.include_router(router)
    add_error_handlers(app)
    return app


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
