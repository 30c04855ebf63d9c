"""Translates other tools' `quantization_config` to one that the loader reads, or refuses it by name."""

from typing import Any

from pagemill.engine.checkpoint.files import unsupported

# The first key is GPTQModel's, and the other two are AutoRound's.
ROTATIONS = ("rotation", "rotation_config", "spinquant_config")
AWQ = {"quant_method": "awq", "version": "gemm"}
GPTQ_V1, GPTQ_V2 = ({"quant_method": "gptq", "checkpoint_format": layout} for layout in ("gptq", "gptq_v2"))
MODELOPT_FORMATS = {"NVFP4": "nvfp4", "W4A16_NVFP4": "nvfp4", "FP8": "fp8", "FP8_PER_CHANNEL_PER_TOKEN": "fp8"}
AUTO_ROUND_PACKINGS = {
    "auto": GPTQ_V1,
    "auto_round:auto_gptq": GPTQ_V1,
    "auto_round:gptq": GPTQ_V1,
    "auto_round": GPTQ_V2,
    "auto_round:gptqmodel": GPTQ_V2,
    "auto_round:auto_awq": AWQ,
    "auto_round:awq": AWQ,
}


def translated(settings: dict[str, Any] | None) -> dict[str, Any] | None:
    if not settings:
        return None
    method = settings.get("quant_method") or ""
    for key in ROTATIONS:
        if settings.get(key):
            raise unsupported(f"a Hadamard rotation (the key {key!r})")
    if "auto-round" in method:
        return _auto_round(settings)
    if "quant_algo" in (inner := settings.get("quantization") or settings):
        return _modelopt(inner)
    if not method and {"bits", "group_size"} <= settings.keys():
        raise unsupported("MLX, or another tool that gives no quant_method,")
    return settings


def _modelopt(settings: dict[str, Any]) -> dict[str, Any] | None:
    # A checkpoint in which only the KV cache is quantised has no algorithm.
    if not settings["quant_algo"]:
        return None
    mixed = settings["quant_algo"] == "MIXED_PRECISION"
    for given in (settings.get("quantized_layers") or {}).values() if mixed else [settings]:
        if given["quant_algo"] not in MODELOPT_FORMATS:
            raise unsupported(f"NVIDIA ModelOpt's {given['quant_algo']}")
        if MODELOPT_FORMATS[given["quant_algo"]] == "nvfp4" and given.get("group_size") not in (None, 16):
            raise unsupported(f"NVFP4 in groups of {given['group_size']}")
    return settings | {"quant_method": "modelopt"}


def _auto_round(settings: dict[str, Any]) -> dict[str, Any]:
    # `extra_config` holds overrides for single modules.
    for given in (settings, *(settings.get("extra_config") or {}).values()):
        scheme: dict[str, Any] = {"bits": 4, "data_type": "int"} | settings | given
        if scheme["bits"] < 16 and (scheme["bits"] not in (4, 8) or not scheme["data_type"].startswith("int")):
            raise unsupported(f"AutoRound's {scheme['bits']}-bit {scheme['data_type'].replace('nv_fp', 'NVFP4')}")
    packing = settings.get("packing_format") or settings.get("backend") or "auto"
    if packing not in AUTO_ROUND_PACKINGS:
        raise unsupported(f"AutoRound's packing {packing!r}")
    if (settings.get("act_bits") or 16) < 16:
        raise unsupported("AutoRound's quantised activations")
    return settings | AUTO_ROUND_PACKINGS[packing]
