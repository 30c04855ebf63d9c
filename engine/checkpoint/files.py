"""Decides which of a checkpoint's files are needed, and whether it is supported, before its weights are fetched."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

from pagemill.engine.checkpoint.encoding import read_object
from pagemill.engine.errors import StartupError

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
# With these values of compressed-tensors' `actorder`, a group's columns are not consecutive.
SCATTERED = (True, "group", "dynamic")
# Older exports from NVIDIA's ModelOpt name their format only in this file.
MODELOPT_FILE = "hf_quant_config.json"
# The folder that stands for GGUF files has this file in place of weights. `gguf/folder.py` writes it.
GGUF_INDEX = "gguf.index.json"
VISION = re.compile(r"\b(visual|vision_tower|vision_model)\.")
WRAPPERS = re.compile(r"^((model|language_model|base_model|module|_orig_mod)\.)*")
# Every family has this tensor in every format, so its stored name reveals a checkpoint's prefix.
FIRST_NORM = "layers.0.input_layernorm.weight"
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


def text_name(stored: str, prefix: str = "") -> str | None:
    """Returns a tensor's name without the prefixes that differ between exports, or None if it is the vision tower's."""
    return None if VISION.search(stored) else WRAPPERS.sub("", stored.removeprefix(prefix))


def text_names(stored: Iterable[str]) -> dict[str, str]:
    """Maps each stored name to its `text_name`, detecting the prefix from the first layer. The results are unique."""
    names = sorted(filter(text_name, stored), key=len)
    first = next((name for name in names if name.endswith(FIRST_NORM) and "mtp." not in name), FIRST_NORM)
    owners: dict[str | None, str] = {}
    for name in names:
        short = text_name(name, first.removesuffix(FIRST_NORM))
        owners[name if short in owners else short] = name
    return {name: short for short, name in owners.items() if short}


def is_gguf(folder: str | Path) -> bool:
    return Path(folder, GGUF_INDEX).exists()


def only_gguf(names: Iterable[str]) -> bool:
    """Returns whether these files include GGUF ones, and no safetensors checkpoint."""
    kinds = {name if name == "config.json" else PurePosixPath(name).suffix.lower() for name in names}
    return ".gguf" in kinds and not kinds >= {"config.json", ".safetensors"}


def shard_files(folder: Path) -> list[str]:
    """Returns the files that hold the language model's tensors.

    As in transformers, a single weights file is preferred to an index that does not list it.
    """
    single = (folder / SINGLE_FILE).exists()
    if single and SINGLE_FILE not in indexed_files(folder):
        return [SINGLE_FILE]
    index = folder / INDEX_FILE
    try:
        files = {file for name, file in json.loads(index.read_bytes())["weight_map"].items() if text_name(name)}
        outside = list(filter(_is_outside, files))
    except FileNotFoundError:
        raise StartupError(
            f"{folder} has neither {SINGLE_FILE} nor {INDEX_FILE}, and only safetensors weights are loaded. "
            "Use a safetensors export of the model."
        ) from None
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise StartupError(f"{index} cannot be read ({error}). Download the model again.") from None
    if outside:
        raise StartupError(f"{index} names {outside[0]!r}, which is outside the model's folder. Fix the index.")
    if others := [file for file in files if not file.endswith(".safetensors")]:
        raise StartupError(
            f"{index} names {others[0]!r}, and only safetensors weights are loaded. Use a safetensors export."
        )
    return sorted(files)


def tower_files(folder: Path) -> list[str]:
    """Returns the files that should hold the vision tower's tensors."""
    if (text := shard_files(folder)) == [SINGLE_FILE] and SINGLE_FILE not in indexed_files(folder):
        return text
    files = {str(file) for name, file in read_object(folder / INDEX_FILE)["weight_map"].items() if not text_name(name)}
    return sorted(file for file in files if file.endswith(".safetensors") and not _is_outside(file))


def _is_outside(file: str) -> bool:
    return file.startswith("/") or ".." in PurePosixPath(file).parts


def stray_files(folder: Path) -> list[str]:
    """Returns the safetensors files in the folder that are not part of the model."""
    if is_gguf(folder):
        return []
    read, indexed = shard_files(folder), indexed_files(folder)
    known = set(read) | (indexed if indexed >= set(read) else set())
    return sorted({path.name for path in folder.glob("*.safetensors")} - known)


def indexed_files(folder: Path) -> set[str]:
    """Returns the files that the index names, or an empty set if the index is absent or malformed."""
    with suppress(StartupError, LookupError, TypeError, AttributeError):
        return set(read_object(folder / INDEX_FILE)["weight_map"].values())
    return set()


def unsupported(variant: str) -> StartupError:
    return StartupError(
        f"Checkpoints quantised with {variant} are not supported. Use a GGUF file, an FP8 or NVFP4 checkpoint, a "
        "compressed-tensors, AWQ or GPTQ one in int4 or int8, or the 16-bit model with --quantization."
    )


def check_quantization(settings: dict[str, Any] | None) -> None:
    """Refuses a `quantization_config` whose weights cannot be converted to the internal layout."""
    try:
        variant = _unsupported_variant(settings) if settings else None
    except (AttributeError, TypeError) as error:
        raise StartupError(f"The quantization_config is malformed ({error}). Download the model again.") from None
    if variant:
        raise unsupported(variant)


def _unsupported_variant(settings: dict[str, Any]) -> str | None:
    method, bits = settings.get("quant_method"), settings.get("bits", 4)
    if method in ("gguf", "modelopt"):
        return None
    if method == "compressed-tensors":
        return _unsupported_compression(settings)
    if method == "awq":
        version = (settings.get("version") or settings.get("format") or "gemm").lower()
        return None if (version, bits) == ("gemm", 4) else f"{bits}-bit AWQ in the {version} layout"
    if method == "gptq":
        layout = gptq_layout(settings)
        if settings.get("desc_act") and not settings.get("static_groups") and settings.get("group_size") != -1:
            return "GPTQ act-order (desc_act)"
        return None if bits in (4, 8) and layout in ("gptq", "gptq_v2") else f"{bits}-bit GPTQ in the {layout} layout"
    if method == "fp8":
        kind = (settings.get("fmt") or "e4m3").upper()
        return _unsupported_blocks(settings.get("weight_block_size")) if kind.startswith("E4M3") else f"FP8 in {kind}"
    return f"the method {method!r}"


def _unsupported_blocks(size: list[int] | None) -> str | None:
    return None if size in (None, [128, 128]) else f"FP8 in blocks of {size}"


def gptq_layout(settings: dict[str, Any]) -> str:
    return (settings.get("checkpoint_format") or settings.get("format") or "gptq").lower()


def _unsupported_compression(settings: dict[str, Any]) -> str | None:
    if settings.get("transform_config"):
        return "compressed-tensors transforms"
    if (sparsity := (settings.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        return f"compressed-tensors sparsity ({sparsity})"
    for group in (settings.get("config_groups") or {}).values():
        # A group without weights quantises only activations or the KV cache, which are handled here in their own way.
        if not (weights := group.get("weights")):
            continue
        layout = group.get("format") or settings.get("format")
        bits = weights.get("num_bits", 8)
        if weights.get("type") == "float":
            if bits == 4 and layout == "nvfp4-pack-quantized":
                if weights.get("actorder") in SCATTERED:
                    return "compressed-tensors act-order"
                continue
            if bits != 8:
                return f"compressed-tensors FP{bits} in the {layout} format"
            if variant := _unsupported_blocks(weights.get("block_structure")):
                return variant
            if layout not in ("float-quantized", "naive-quantized"):
                return f"the compressed-tensors {layout} format"
            continue
        if bits not in (4, 8):
            return f"compressed-tensors int{bits}"
        if weights.get("actorder") in SCATTERED:
            return "compressed-tensors act-order"
        if weights.get("strategy") not in (None, "group", "channel", "tensor"):
            return f"the compressed-tensors {weights['strategy']} strategy"
        if layout not in ("pack-quantized", "int-quantized", "naive-quantized"):
            return f"the compressed-tensors {layout} format"
    return None
