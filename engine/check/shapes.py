"""The models that are checked when none is named. Dummy weights need only a `config.json`."""

import json
from pathlib import Path
from typing import Any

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


def scaled_for_ranks(shape: dict[str, Any], ranks: int) -> dict[str, Any]:
    """Scales a shape up, so that each rank's shard has the original head counts, MLP size and vocabulary size."""
    split = [name for name in shape if name.endswith(("_heads", "intermediate_size", "vocab_size"))]
    return shape | {name: shape[name] * ranks for name in split}


def write_config(folder: str | Path, shape: dict[str, Any]) -> str:
    (Path(folder) / "config.json").write_text(json.dumps(shape))
    return str(folder)
