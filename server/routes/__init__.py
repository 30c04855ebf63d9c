"""The API's routes. Their handlers read `text`, `link`, `settings` and `names` from the app's state."""

from fastapi import APIRouter
from fastapi.routing import APIRoute

from pagemill.server.routes import adapters, chat, completions, messages, models, operations, responses, tokens

router = APIRouter()
BODY_PATHS: set[str] = set()  # of the routes that describe a body. No other is given one.
for module in (chat, completions, responses, messages, models, tokens, adapters, operations):
    router.include_router(module.router)
    BODY_PATHS |= {route.path for route in module.router.routes if isinstance(route, APIRoute) and route.openapi_extra}
