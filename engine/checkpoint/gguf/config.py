"""Translates a GGUF file's metadata to the contents of a `config.json` and a `generation_config.json`."""

from typing import Any

import numpy as np

from pagemill.engine.checkpoint.gguf.header import Header, TensorInfo
from pagemill.engine.errors import StartupError

MODEL_TYPES = {"qwen35": "qwen3_5", "qwen35moe": "qwen3_5_moe", "llama": "llama", "qwen2": "qwen2", "qwen3": "qwen3"}
# These tables map config.json's keys to the file's, without the architecture that each of those starts with.
SIZES = {
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "num_attention_heads": "attention.head_count",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
}
DELTANET = {
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
}
MLP = {"intermediate_size": "feed_forward_length"}
EXPERTS = {
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
}
ROPE = {
    "rope_theta": "rope.freq_base",
    "rope_type": "rope.scaling.type",
    "factor": "rope.scaling.factor",
    "original_max_position_embeddings": "rope.scaling.original_context_length",
    "attention_factor": "rope.scaling.yarn_attn_factor",
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
    "truncate": "rope.scaling.yarn_truncate",
}
# This maps generation_config.json's keys to those under `general.sampling`.
SAMPLING = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}
ROPE_DIVISORS = "rope_freqs.weight"


def keys_under(metadata: dict[str, Any], prefix: str) -> dict[str, Any]:
    return {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}


def model_config(header: Header) -> dict[str, Any]:
    """Raises KeyError for a missing key, and TypeError, ValueError or ArithmeticError for an impossible value."""
    architecture = _architecture(header)
    own, tensors = keys_under(header.metadata, f"{architecture}."), header.tensors
    hybrid, layers = architecture.startswith("qwen35"), own["block_count"] - own.get("nextn_predict_layers", 0)
    if not 0 < layers <= len(tensors):
        raise ValueError(f"{layers} layers in {len(tensors)} tensors")
    wanted = SIZES | (EXPERTS if architecture == "qwen35moe" else MLP) | (DELTANET if hybrid else {})
    config = {"model_type": MODEL_TYPES[architecture], **{key: own[stored] for key, stored in wanted.items()}}
    head_dim = own.get("attention.key_length") or config["hidden_size"] // config["num_attention_heads"]
    # Ollama's files give a count for each layer, which is 0 for a DeltaNet layer.
    kv_heads = own.get("attention.head_count_kv", config["num_attention_heads"])
    config |= {
        "num_hidden_layers": layers,
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "head_dim": head_dim,
        "num_key_value_heads": max(kv_heads) if isinstance(kv_heads, list) else kv_heads,
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": "blk.0.attn_output.bias" in tensors,
        "mlp_bias": "blk.0.ffn_down.bias" in tensors,
        "rope_parameters": _rope(own, head_dim, tensors.get(ROPE_DIVISORS)),
    }
    if hybrid:
        config["linear_value_head_dim"] = own["ssm.inner_size"] // config["linear_num_value_heads"]
        config["full_attention_interval"] = own.get("full_attention_interval", 4)
        recurrent = [not count for count in kv_heads] if isinstance(kv_heads, list) else []
        kinds = own.get("attention.recurrent_layers", recurrent)[:layers]
        config["layer_types"] = ["linear_attention" if each else "full_attention" for each in kinds]
    return config


def sampling_defaults(header: Header) -> dict[str, Any]:
    given = keys_under(header.metadata, "general.sampling.")
    return {key: given[stored] for key, stored in SAMPLING.items() if stored in given}


def _architecture(header: Header) -> str:
    """Returns the file's architecture, after refusing what is not a supported language model."""
    path, metadata = header.path, header.metadata
    architecture = metadata["general.architecture"]
    if architecture == "clip":
        raise StartupError(f"{path} holds only a vision tower. Name the model's own file, in the same folder.")
    if metadata.get("general.type", "model") != "model":
        raise StartupError(f"{path} is of the type {metadata['general.type']!r}, and not a model. Name a model's file.")
    if architecture not in MODEL_TYPES:
        raise StartupError(
            f"{path} has the architecture {architecture[:100]!r}, which is not supported. "
            f"Choose a file with one of: {', '.join(MODEL_TYPES)}."
        )
    if architecture != "qwen35moe" and metadata.get(f"{architecture}.expert_count"):
        raise StartupError(f"{path} is a {architecture} with experts, which is not supported. Choose a dense model.")
    if keys_under(metadata, "prism.hadamard."):
        raise StartupError(f"{path} needs PrismML's Hadamard rotation, which is not supported. Choose another file.")
    # llama.cpp multiplies by these. They remain when a file made from an FP8 or NVFP4 checkpoint is quantised again.
    if scale := next((name for name in header.tensors if name.endswith(".scale")), None):
        raise StartupError(
            f"{path} has a separate scale for some weights ({scale[:100]!r}), which is not supported. "
            "Choose a file that was made from the 16-bit model, or serve the FP8 or NVFP4 checkpoint itself."
        )
    return architecture


def _rope(own: dict[str, Any], head_dim: int, divisors: TensorInfo | None) -> dict[str, Any]:
    rope = {key: own[stored] for key, stored in ROPE.items() if stored in own}
    if rope.get("rope_type") == "none":
        rope["rope_type"] = "default"
    rope["partial_rotary_factor"] = own.get("rope.dimension_count", head_dim) / head_dim
    if sections := own.get("rope.dimension_sections"):
        rope["mrope_section"] = sections[:3]
    # The converter stores Llama 3's scaling as a tensor. A plan for a file that is not downloaded does without it.
    if divisors and divisors.path.exists():
        if (divisors.type, divisors.shape) != ("F32", (int(head_dim * rope["partial_rotary_factor"]) // 2,)):
            raise ValueError(f"{ROPE_DIVISORS} is not one float32 for each rotary pair")
        rope["frequency_divisors"] = np.fromfile(
            divisors.path, "<f4", divisors.shape[0], offset=divisors.offset
        ).tolist()
    return rope
