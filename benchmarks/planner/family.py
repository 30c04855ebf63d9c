"""The family's published sizes and formats, and the table of those that fit a card."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from pagemill.benchmarks.planner.capacity import Capacity, capacity_of, fitter_for
from pagemill.benchmarks.planner.hardware import PINNABLE_SHARE, Hardware
from pagemill.engine.check.shapes import QWEN_4B, QWEN_27B, QWEN_35B_A3B
from pagemill.engine.checkpoint.config import parse_config
from pagemill.engine.checkpoint.vision import vision_spec
from pagemill.engine.errors import StartupError
from pagemill.engine.fitting import Changes, is_given
from pagemill.engine.models.sizes import Precision
from pagemill.engine.options import EngineOptions

AGENT_CONTEXT = 65_536  # A command asks for this many tokens if that costs neither precision nor speed.


def _with_tower(text: dict[str, Any], depth: int, width: int, heads: int, mlp: int) -> dict[str, Any]:
    """Adds a vision tower of this size to a text model's config."""
    tower = {"depth": depth, "hidden_size": width, "num_heads": heads, "intermediate_size": mlp}
    tower |= {"patch_size": 16, "spatial_merge_size": 2, "temporal_patch_size": 2, "num_position_embeddings": 2304}
    markup = {"vision_start_token_id": 248053, "vision_end_token_id": 248054, "image_token_id": 248056}
    return text | markup | {"vision_config": tower | {"out_hidden_size": text["hidden_size"]}}


_SMALL = QWEN_4B | {"num_hidden_layers": 24, "num_attention_heads": 8, "num_key_value_heads": 2}
_SMALL |= {"linear_num_value_heads": 16}
_9B = QWEN_4B | {"tie_word_embeddings": False, "hidden_size": 4096, "intermediate_size": 12288}
_122B = QWEN_35B_A3B | {"hidden_size": 3072, "num_hidden_layers": 48, "num_attention_heads": 32}
_122B |= {"linear_num_value_heads": 64, "moe_intermediate_size": 1024, "shared_expert_intermediate_size": 1024}
_LARGE_TOWER = 27, 1152, 16, 4304
CONFIGS = {
    "0.8B": _with_tower(_SMALL | {"hidden_size": 1024, "intermediate_size": 3584}, 12, 768, 12, 3072),
    "2B": _with_tower(_SMALL | {"hidden_size": 2048, "intermediate_size": 6144}, 24, 1024, 16, 4096),
    "4B": _with_tower(QWEN_4B, 24, 1024, 16, 4096),
    "9B": _with_tower(_9B, *_LARGE_TOWER),
    "27B": _with_tower(QWEN_27B, *_LARGE_TOWER),
    "35B-A3B": _with_tower(QWEN_35B_A3B, *_LARGE_TOWER),
    "122B-A10B": _with_tower(_122B, *_LARGE_TOWER),
}


class Form(NamedTuple):
    name: str
    model: str
    quantization: Any = None
    # This is set for a checkpoint that is published in a quantised format.
    precision: Precision | None = None


FP8 = Precision.of("fp8")
NVFP4 = Precision(mixers=1, mlps=0.5625, embedding=2, head=0.5625, mtp=2)
# A GGUF file mixes types. These figures follow from published lists of each file's tensors, and from its size.
PUBLISHED = {
    "4B": [Form("GGUF Q4_K_M", "unsloth/Qwen3.5-4B-GGUF:Q4_K_M", None, Precision(0.66, 0.61, 0.82, 0.82, 0))],
    "27B": [
        Form("FP8", "Qwen/Qwen3.5-27B-FP8", None, FP8),
        Form("NVFP4", "nvidia/Qwen3.8-27B-NVFP4", None, NVFP4),
        Form("GGUF Q4_K_M", "unsloth/Qwen3.8-27B-GGUF:Q4_K_M", None, Precision(0.61, 0.61, 0.58, 0.82, 0.61)),
    ],
    "35B-A3B": [
        Form("FP8", "Qwen/Qwen3.5-35B-A3B-FP8", None, FP8),
        Form("NVFP4", "nvidia/Qwen3.6-35B-A3B-NVFP4", None, NVFP4),
        Form("GGUF Q4_K_M", "unsloth/Qwen3.6-35B-A3B-GGUF:Q4_K_M", None, Precision(1.06, 0.62, 1.06, 1.06, 0)),
    ],
}


@dataclass(frozen=True)
class Choice:
    size: str
    form: Form
    flags: Changes  # The command needs these, beside those that were given.
    capacity: Capacity


def choices_for(options: EngineOptions, hardware: Hardware) -> Iterator[Choice]:
    """Yields each size and format that leaves a useful context, or the one that `options` asks for."""
    for size in CONFIGS:
        forms = [Form(each or "bfloat16", f"Qwen/Qwen3.5-{size}", each) for each in (None, "int8", "int4")]
        forms += PUBLISHED.get(size, [])
        if is_given(options, "quantization"):
            forms = [Form(options.quantization or "bfloat16", f"Qwen/Qwen3.5-{size}", options.quantization)]
        for form in forms:
            try:
                choice = _choice(size, form, options, hardware)
            except StartupError:  # For example, this size cannot be split over that many ranks.
                continue
            if choice:
                yield choice


def _choice(size: str, form: Form, asked: EngineOptions, hardware: Hardware) -> Choice | None:
    config = parse_config(CONFIGS[size])
    if not asked.language_model_only:
        config = replace(config, vision=vision_spec(CONFIGS[size], {}, asked))
    given = (*asked.given, "quantization")
    options = replace(asked, quantization=form.quantization, quantize_to_fit=False, given=given)
    pinnable = PINNABLE_SHARE * hardware.host_memory
    fitter = fitter_for(config, hardware, form.precision, pinnable, asked.tensor_parallel_size)

    # The first try is for the longer context, with no flag that costs precision, images or drafts.
    lossless = replace(options, given=(*given, "kv_cache_dtype", "language_model_only", "speculation"))
    flags = fitter.advice(lossless, options.max_model_len or AGENT_CONTEXT)
    if flags is None or fitter.estimate(fitter.fitted(replace(options, **flags))).placement.layers:
        flags = fitter.advice(options, options.max_model_len or fitter.goal(options))
    if flags is None:
        return None
    capacity = capacity_of(config, replace(options, **flags), hardware, fitter)
    if form.quantization and not is_given(asked, "quantization"):
        flags = {"quantization": form.quantization} | flags
    return Choice(size, form, flags, capacity)
