"""Predicts the size of an NVFP4 checkpoint from its config, for planning. The loader goes by the tensors instead."""

import json
import re
from fnmatch import fnmatchcase
from statistics import fmean
from typing import Any, NamedTuple

from pagemill.engine.checkpoint.quantisers import MODELOPT_FORMATS
from pagemill.engine.models.spec import AttentionSpec, DeltaNetSpec, ExpertsSpec, MlpSpec, ModelConfig

# These are the bytes per weight. NVFP4 has a byte of scale for each 16 weights.
BYTES = {"nvfp4": 0.5 + 1 / 16, "fp8": 1, None: 2}
# This is the name of each kind of block's largest module, which stands for the whole block.
MODULES = {
    AttentionSpec: "self_attn.q_proj",
    DeltaNetSpec: "linear_attn.in_proj_qkv",
    MlpSpec: "mlp.up_proj",
    ExpertsSpec: "mlp.experts.0.up_proj",
}


class MixedSizes(NamedTuple):
    """The mean bytes per weight of each part. These checkpoints leave the embedding and the MTP head in 16 bits."""

    mixers: float
    mlps: float
    head: float


def mixed_sizes(config: ModelConfig) -> MixedSizes | None:
    """Returns None unless the checkpoint is ModelOpt's, or compressed-tensors' with NVFP4."""
    settings = config.quantization or {}
    if settings.get("quant_method") == "modelopt":
        format_of = _modelopt_format
    elif settings.get("quant_method") == "compressed-tensors" and "nvfp4" in json.dumps(settings):
        format_of = _compressed_format
    else:
        return None
    sizes = []
    for index, block in enumerate(config.blocks):
        name = f"layers.{index // 2}.{MODULES[type(block)]}"
        sizes.append(BYTES[format_of(settings, [f"model.{name}", f"model.language_model.{name}"])])
    head = BYTES[None if config.tied_head else format_of(settings, ["lm_head"])]
    return MixedSizes(fmean(sizes[0::2]), fmean(sizes[1::2]), head)


def _modelopt_format(settings: dict[str, Any], names: list[str]) -> str | None:
    """`names` are the spellings of one module. A pattern may name its parent, as `mlp.experts` does."""

    def matches(pattern: str) -> bool:
        return any(fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*") for name in names)

    if settings["quant_algo"] == "MIXED_PRECISION":
        layers = settings.get("quantized_layers") or {}
        return next((MODELOPT_FORMATS[given["quant_algo"]] for key, given in layers.items() if matches(key)), None)
    ignored = settings.get("exclude_modules") or settings.get("ignore") or []
    return None if any(map(matches, ignored)) else MODELOPT_FORMATS[settings["quant_algo"]]


def _compressed_format(settings: dict[str, Any], names: list[str]) -> str | None:
    def matches(target: str) -> bool:
        if target.startswith("re:"):
            return any(re.match(target.removeprefix("re:"), name) for name in names)
        return target == "Linear" or target in names

    if any(map(matches, settings.get("ignore") or [])):
        return None
    groups = [group for group in settings["config_groups"].values() if group.get("weights")]
    bits = [group["weights"]["num_bits"] for group in groups if any(map(matches, group.get("targets") or []))]
    # Published checkpoints store a module that two groups name in the wider format.
    return {8: "fp8", 4: "nvfp4"}.get(max(bits, default=16))
