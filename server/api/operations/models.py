"""The /v1/models routes, which list the base model and its LoRA adapters."""

import time
from typing import Any

from fastapi import APIRouter, Request, Response
from starlette.datastructures import State

from pagemill.server.api.common.serving import json_response

router = APIRouter()
_STARTED = int(time.time())


@router.get("/v1/models")
async def list_models(http: Request) -> Response:
    state = http.app.state
    return json_response({"object": "list", "data": [_card(name, state) for name in state.names.all]})


@router.get("/v1/models/{model:path}")
async def retrieve_model(http: Request, model: str) -> Response:
    return json_response(_card(model or http.app.state.names.base[0], http.app.state))


def _card(name: str, state: State) -> dict[str, Any]:
    base = state.names.base[0]
    return {
        "id": name,
        "object": "model",
        "created": _STARTED,
        "owned_by": "pagemill",
        # Load generators fetch the tokenizer by this name.
        "root": state.settings.model or base,
        "parent": base if state.names.adapter(name) else None,
        "max_model_len": state.link.info.max_model_len,
    }
