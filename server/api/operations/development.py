"""The routes of vLLM's development mode that TRL's trainers call."""

from typing import Any

from fastapi import APIRouter, Depends, Request, Response

from pagemill.server.api.operations.routes import reset_prefix_cache
from pagemill.server.errors import ApiError


async def _check_enabled(request: Request) -> None:
    if not request.app.state.settings.server_dev_mode:
        raise ApiError(404, "This route is off. Start the server with --server-dev-mode.")


router = APIRouter(include_in_schema=False, dependencies=[Depends(_check_enabled)])


@router.get("/server_info")
async def server_info(request: Request) -> dict[str, Any]:
    """Describes the server under the keys of vLLM's config. Each value is listed here, so that no secret can appear."""
    state = request.app.state
    settings, info = state.settings, state.link.info
    model = {
        "served_model_name": state.names.base[0],
        "dtype": info.dtype,
        "quantization": settings.quantization or state.quant_method,
        "max_model_len": info.max_model_len,
        "max_logprobs": settings.max_logprobs,
        "logprobs_mode": settings.logprobs_mode,
    }
    lora = {"max_loras": info.max_loras, "max_lora_rank": info.max_lora_rank}
    config = {
        "model_config": model,
        "parallel_config": {"tensor_parallel_size": info.ranks, "data_parallel_size": settings.replicas or 1},
        "lora_config": lora if info.max_loras else None,
        # Weights are never updated in place. This stops a trainer that needs to, with its own message.
        "weight_transfer_config": None,
    }
    return {"vllm_config": config}


@router.post("/reset_encoder_cache")
async def reset_encoder_cache(request: Request) -> Response:
    """Cached prefixes were computed from the images' embeddings, so the engine empties the two caches together."""
    return await reset_prefix_cache(request)
