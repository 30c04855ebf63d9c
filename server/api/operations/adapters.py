"""vLLM's routes that load and unload a LoRA adapter while the server runs."""

import asyncio
from typing import Annotated, TypeVar

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from pydantic import Field

from pagemill.engine.errors import StartupError
from pagemill.server.api.common.bodies import openapi_body, read_body
from pagemill.server.errors import ApiError
from pagemill.server.fields.base import Body
from pagemill.server.names import ServedNames
from pagemill.server.threads import in_thread

router = APIRouter()


class UnloadBody(Body):
    lora_name: Annotated[str, Field(min_length=1, max_length=256)]


class LoadBody(UnloadBody):
    lora_path: Annotated[str, Field(min_length=1, max_length=4096, pattern=r"^[^\x00]*$")]
    load_inplace: bool = False


B = TypeVar("B", bound=UnloadBody)


@router.post("/v1/load_lora_adapter", openapi_extra=openapi_body(LoadBody))
async def load(http: Request) -> Response:
    """Answers once the adapter has been read and checked. Until then, its name refers to the previous adapter."""
    body, state = await _body(http, LoadBody), http.app.state
    names, engine = state.names, state.link.engine
    _check_free(body, names)
    try:
        adapter = await asyncio.to_thread(names.fetch, body.lora_path, state.text)
    except StartupError as error:
        raise ApiError(400, str(error), "lora_path") from None
    state.link.check_health()
    to_unload = adapter
    try:
        await engine.load_adapter(adapter.weights)
        # Another request may have taken the name while the adapter was loading.
        _check_free(body, names)
        to_unload = names.adapters.get(body.lora_name)
        names.adapters[body.lora_name] = adapter
    finally:
        if to_unload:
            engine.unload_adapter(to_unload.weights)
    return PlainTextResponse(f"The adapter {body.lora_name!r} is loaded.")


@router.post("/v1/unload_lora_adapter", openapi_extra=openapi_body(UnloadBody))
async def unload(http: Request) -> Response:
    """Unloads an adapter. Requests that already use it run to their end."""
    name, state = (await _body(http, UnloadBody)).lora_name, http.app.state
    if not (adapter := state.names.adapters.pop(name, None)):
        raise ApiError(404, f"No adapter is named {name!r}.", "lora_name")
    state.link.engine.unload_adapter(adapter.weights)
    return PlainTextResponse(f"The adapter {name!r} is unloaded.")


async def _body(http: Request, kind: type[B]) -> B:
    settings = http.app.state.settings
    if not (settings.serves_adapters and settings.allow_runtime_lora_updating):
        raise ApiError(404, "Adapters are fixed. Start the server with --enable-lora --allow-runtime-lora-updating.")
    raw = await http.body()
    return await in_thread(len(raw), lambda: read_body(raw, kind))


def _check_free(body: LoadBody, names: ServedNames) -> None:
    if body.lora_name in names.base:
        raise ApiError(400, f"{body.lora_name!r} is the base model's name.", "lora_name")
    if body.lora_name in names.adapters and not body.load_inplace:
        raise ApiError(400, f"{body.lora_name!r} is already loaded. Set load_inplace to replace it.", "lora_name")
