"""Assembles the FastAPI app from the model's files, the link to its engine, and the routes."""

from importlib.metadata import version

from fastapi import FastAPI

from pagemill.server import page
from pagemill.server.api.errors import add_error_handlers
from pagemill.server.api.router import router
from pagemill.server.engine_client.link import EngineLink
from pagemill.server.model import open_model
from pagemill.server.settings import Settings


def create_app(settings: Settings) -> FastAPI:
    """Creates the app without starting its engine. Await `app.state.link.start()` for that."""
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
    app.state.names = model.names
    app.state.quant_method = model.quant_method
    app.state.text = model.text
    app.state.link = EngineLink(model.options, settings)
    app.include_router(router)
    app.include_router(page.router)
    add_error_handlers(app)
    return app
