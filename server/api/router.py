"""Gathers the routes of all APIs. Their handlers read `text`, `link`, `settings` and `names` from the app's state."""

from fastapi import APIRouter
from fastapi.routing import APIRoute

from pagemill.server.api.anthropic import routes as anthropic
from pagemill.server.api.chat_completions import routes as chat
from pagemill.server.api.completions import routes as completions
from pagemill.server.api.operations import adapters, development, models
from pagemill.server.api.operations import routes as operations
from pagemill.server.api.responses import routes as responses
from pagemill.server.api.tokenization import routes as tokenization

router = APIRouter()
BODY_PATHS: set[str] = set()  # Only these paths take a request body. The middleware gives the others none.
for module in (chat, completions, responses, anthropic, models, tokenization, adapters, operations, development):
    router.include_router(module.router)
    BODY_PATHS |= {route.path for route in module.router.routes if isinstance(route, APIRoute) and route.openapi_extra}
