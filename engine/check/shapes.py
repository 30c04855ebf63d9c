"""The models that are checked when none is named. Dummy weights need only a `config.json`."""

import json
from pathlib import Path
from typing import Any

from pagemill.engine.models.spec import ModelConfig

QWEN_4B: dict[str, Any] = {
    "model_type": "qwen3_5_text",
    "tie_word_embeddings": True,
    "vocab_size": 248320,
    "hidden_size": 2560,
    "intermediate_size": 9216,
    "num_hidden_layers": 32,
    "full_attention_interval": 4,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "max_position_embeddings": 262144,
    "rope_theta": 1e7,
}
QWEN_27B = QWEN_4B | {
    "tie_word_embeddings": False,
    "hidden_size": 5120,
    "intermediate_size": 17408,
    "num_hidden_layers": 64,
    "num_attention_heads": 24,
    "linear_num_value_heads": 48,
}
QWEN_35B_A3B = QWEN_4B | {
    "model_type": "qwen3_5_moe_text",
    "tie_word_embeddings": False,
    "hidden_size": 2048,
    "num_hidden_layers": 40,
    "num_key_value_heads": 2,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
# `pagemill check --shape` chooses among these.
PUBLISHED = {"4B": QWEN_4B, "27B": QWEN_27B, "35B-A3B": QWEN_35B_A3B}

# These are the settings of the 4B's DFlash, and of the 27B's DFlash 2. `drafter_for` adds those that follow the target.
_DFLASH: dict[str, Any] = {
    "architectures": ["DFlashDraftModel"],
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "layer_types": ["sliding_attention"] * 5 + ["full_attention"],
    "sliding_window": 4096,
    "block_size": 16,
}
_DFLASH2 = _DFLASH | {
    "architectures": ["DFlash2DraftModel"],
    "layer_types": ["sliding_attention"] * 5,
    "sliding_window": 2048,
    "is_causal": False,
    "block_size": 8,
    "conv_kernel_size": 2,
    "conv_group_size": 16,
    "selector_rank": 256,
    "selector_top_k": 16,
}
# `pagemill check --draft-model` takes these names.
DRAFTERS = {"dflash": _DFLASH, "dflash2": _DFLASH2}

# These sizes are small enough for Triton's interpreter.
_SMALL = {
    "vocab_size": 128,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
    "num_hidden_layers": 2,
    "full_attention_interval": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 1,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "max_position_embeddings": 1024,
}
MINIATURE = QWEN_4B | _SMALL


def miniature_of(shape: dict[str, Any]) -> dict[str, Any]:
    """Shrinks a shape for the interpreter, and keeps its ratios of heads."""
    ratios = {
        "num_attention_heads": shape["num_attention_heads"] // shape["num_key_value_heads"],
        "linear_num_value_heads": shape["linear_num_value_heads"] // shape["linear_num_key_heads"],
    }
    return shape | _SMALL | ratios


def drafter_for(target: ModelConfig, kind: str) -> dict[str, Any]:
    """Returns the config of a drafter for this target. A miniature target gets two layers with its own heads."""
    shape, depth, attention = DRAFTERS[kind], len(target.blocks) // 2, target.attention
    if target.hidden_size == MINIATURE["hidden_size"]:
        shape = shape | {"num_attention_heads": attention.heads, "num_key_value_heads": attention.kv_heads}
        shape |= {"head_dim": 32, "layer_types": shape["layer_types"][-2:], "selector_rank": 8}
    taps = 5 if kind == "dflash2" else 8
    return shape | {
        "vocab_size": target.vocab_size,
        "hidden_size": target.hidden_size,
        "intermediate_size": 3 * target.hidden_size if target.experts else target.intermediate_size,
        "max_position_embeddings": target.max_positions,
        "rope_theta": 1e7,
        "target_layer_ids": list(range(1, depth, -(-depth // taps))),
        "mask_token_id": target.vocab_size - 1,
    }


def scaled_for_ranks(shape: dict[str, Any], ranks: int) -> dict[str, Any]:
    """Scales a shape up, so that each rank's shard has the original head counts, MLP size and vocabulary size."""
    split = [name for name in shape if name.endswith(("_heads", "intermediate_size", "vocab_size"))]
    return shape | {name: shape[name] * ranks for name in split}


def write_config(folder: str | Path, shape: dict[str, Any]) -> str:
    (Path(folder) / "config.json").write_text(json.dumps(shape))
    return str(folder)
