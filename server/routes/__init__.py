"""The API's routes. Their handlers read `text`, `link`, `settings` and `model_names` from the app's state."""

from fastapi import APIRouter

from pagemill.server.routes import chat, completions, models, operations, responses, tokens

router = APIRouter()
for module in (chat, completions, responses, models, tokens, operations):
    router.include_router(module.router)
