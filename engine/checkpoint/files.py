"""What can be known of a checkpoint before its weights are fetched: which files matter, and whether they can be run."""

import json
from pathlib import Path, PurePosixPath
from typing import Any

from pagemill.engine.errors import StartupError

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
TEXT_MODULES = ("embed_tokens", "layers", "norm", "lm_head", "mtp")


def text_name(stored: str) -> str | None:
    """A tensor's name without the prefix that exports differ in, or None if the text model has no use for it."""
    name = stored.removeprefix("model.").removeprefix("language_model.")
    return name if name.partition(".")[0] in TEXT_MODULES else None


def shard_files(folder: Path) -> list[str]:
    """The files that hold text tensors. As in transformers, a single file wins over an index left beside it."""
    if (folder / SINGLE_FILE).exists():
        return [SINGLE_FILE]
    index = folder / INDEX_FILE
    try:
        files = {file for name, file in json.loads(index.read_bytes())["weight_map"].items() if text_name(name)}
        outside = [file for file in files if file.startswith("/") or ".." in PurePosixPath(file).parts]
    except FileNotFoundError:
        raise StartupError(
            f"{folder} has neither {SINGLE_FILE} nor {INDEX_FILE}, and only safetensors weights are loaded. "
            "Use a safetensors export of the model."
        ) from None
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise StartupError(f"{index} cannot be read ({error}). Download the model again.") from None
    if outside:
        raise StartupError(f"{index} names {outside[0]!r}, which is outside the model's folder. Use a mended index.")
    if others := [file for file in files if not file.endswith(".safetensors")]:
        raise StartupError(
            f"{index} names {others[0]!r}, and only safetensors weights are loaded. Use a safetensors export."
        )
    return sorted(files)


def unsupported(variant: str) -> StartupError:
    return StartupError(
        f"Checkpoints quantised with {variant} are not supported. Use a compressed-tensors, AWQ or GPTQ checkpoint "
        "in int4 or int8, or the 16-bit model with --quantization."
    )


def check_quantization(settings: dict[str, Any] | None) -> None:
    """Refuse a `quantization_config` whose weights cannot be converted to the inner layout."""
    try:
        variant = _foreign_variant(settings) if settings else None
    except (AttributeError, TypeError) as error:
        raise StartupError(f"The quantization_config is malformed ({error}). Download the model again.") from None
    if variant:
        raise unsupported(variant)


def _foreign_variant(settings: dict[str, Any]) -> str | None:
    method, bits = settings.get("quant_method"), settings.get("bits", 4)
    if method == "compressed-tensors":
        return _foreign_compression(settings)
    if method == "awq":
        version = (settings.get("version") or settings.get("format") or "gemm").lower()
        return None if (version, bits) == ("gemm", 4) else f"{bits}-bit AWQ in the {version} layout"
    if method == "gptq":
        layout = gptq_layout(settings)
        if settings.get("desc_act") and not settings.get("static_groups") and settings.get("group_size") != -1:
            return "GPTQ act-order (desc_act)"
        return None if bits in (4, 8) and layout in ("gptq", "gptq_v2") else f"{bits}-bit GPTQ in the {layout} layout"
    return "FP8" if method == "fp8" else f"the method {method!r}"


def gptq_layout(settings: dict[str, Any]) -> str:
    return (settings.get("checkpoint_format") or settings.get("format") or "gptq").lower()


def _foreign_compression(settings: dict[str, Any]) -> str | None:
    if settings.get("transform_config"):
        return "compressed-tensors transforms"
    if (sparsity := (settings.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        return f"compressed-tensors sparsity ({sparsity})"
    for group in (settings.get("config_groups") or {}).values():
        weights = group.get("weights") or {}
        layout = group.get("format") or settings.get("format")
        bits = weights.get("num_bits", 8)
        if weights.get("type") == "float":
            return f"compressed-tensors FP{bits}"
        if bits not in (4, 8):
            return f"compressed-tensors int{bits}"
        if weights.get("actorder") in (True, "group", "dynamic"):
            return "compressed-tensors act-order"
        if weights.get("strategy") not in (None, "group", "channel", "tensor"):
            return f"the compressed-tensors {weights['strategy']} strategy"
        if layout not in ("pack-quantized", "int-quantized", "naive-quantized"):
            return f"the compressed-tensors {layout} format"
    return None
