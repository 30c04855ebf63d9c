"""From a `config.json` to a `ModelConfig`. All that sets one family apart from another is decided here."""

import json
from pathlib import Path
from typing import Any

from pagemill.engine.errors import StartupError
from pagemill.engine.models.spec import AttentionSpec, DeltaNetSpec, ExpertsSpec, MlpSpec, ModelConfig

MOE_TYPES = ("qwen3_5_moe", "qwen3_5_moe_text")
HYBRID_TYPES = ("qwen3_5", "qwen3_5_text", *MOE_TYPES)
DENSE_TYPES = ("llama", "qwen2", "qwen3")
ROTARY_TYPES = ("default", "linear", "llama3")


def read_config(folder: str | Path) -> ModelConfig:
    path = Path(folder) / "config.json"
    try:
        raw = json.loads(path.read_bytes())  # from bytes, json copes with a byte-order mark and UTF-16
    except FileNotFoundError:
        raise StartupError(f"{folder} has no config.json. Name a model's folder or its name on the hub.") from None
    except (OSError, ValueError) as error:
        raise StartupError(f"{path} cannot be read ({error}). Download the model again.") from None
    try:
        return parse_config(raw)
    except KeyError as error:
        raise StartupError(f"{path} lacks the key {error}. Download the model again.") from None
    except (TypeError, AttributeError, ValueError, ZeroDivisionError) as error:
        raise StartupError(f"{path} holds a value of the wrong kind ({error}). Download the model again.") from None


def parse_config(raw: dict[str, Any]) -> ModelConfig:
    model_type = raw.get("model_type")
    if model_type not in HYBRID_TYPES + DENSE_TYPES:
        raise StartupError(
            f"The model type {model_type!r} is not supported. "
            "Choose a Qwen3.5 (0.8B to 9B), Qwen3, Qwen2 or Llama model."
        )
    hybrid = model_type in HYBRID_TYPES
    text = raw.get("text_config") or raw
    if text.get("hidden_act", "silu") != "silu":
        raise StartupError(f"The activation {text['hidden_act']!r} is not supported. Choose a model that uses silu.")
    heads = int(text["num_attention_heads"])
    head_dim = int(text.get("head_dim") or text["hidden_size"] // heads)
    rotary = _rotary(text)
    share = rotary.get("partial_rotary_factor", text.get("partial_rotary_factor", 0.25 if hybrid else 1.0))
    attention = AttentionSpec(
        heads=heads,
        kv_heads=int(text.get("num_key_value_heads") or heads),
        head_dim=head_dim,
        gated=hybrid,
        qk_norm=hybrid or model_type == "qwen3",
        qkv_bias=model_type == "qwen2" or bool(text.get("attention_bias")),
        out_bias=model_type != "qwen2" and bool(text.get("attention_bias")),
    )
    mlp = _experts(text) if model_type in MOE_TYPES else _mlp(text)
    mixers = [_deltanet(text) if recurrent else attention for recurrent in _layers(text, hybrid)]
    return ModelConfig(
        vocab_size=int(text["vocab_size"]),
        width=int(text["hidden_size"]),
        blocks=tuple(block for mixer in mixers for block in (mixer, mlp)),
        mtp_blocks=(attention, mlp) if hybrid else (),
        tied_head=bool(raw.get("tie_word_embeddings", text.get("tie_word_embeddings", False))),
        eps=float(text.get("rms_norm_eps", 1e-6)),
        norm_offset=1 if hybrid else 0,
        max_positions=int(text["max_position_embeddings"]),
        rotary_dim=int(head_dim * share),
        rotary=rotary,
        quantization=raw.get("quantization_config") or text.get("quantization_config"),
    )


def _layers(text: dict[str, Any], hybrid: bool) -> tuple[bool, ...]:
    interval = text.get("full_attention_interval", 4) if hybrid else 1
    kinds = text.get("layer_types") or [
        "linear_attention" if (index + 1) % interval else "full_attention" for index in range(text["num_hidden_layers"])
    ]
    if text.get("use_sliding_window") or set(kinds) - {"linear_attention", "full_attention"}:
        raise StartupError("Sliding-window attention is not supported. Choose a model with full attention.")
    if "full_attention" not in kinds:
        raise StartupError("A model with no attention layer is not supported. Choose a published Qwen3.5 shape.")
    return tuple(kind == "linear_attention" for kind in kinds)


def _rotary(text: dict[str, Any]) -> dict[str, Any]:
    given = text.get("rope_scaling") or text.get("rope_parameters") or {}
    kind = given.get("rope_type") or given.get("type") or "default"
    if kind not in ROTARY_TYPES:
        raise StartupError(
            f"The rotary type {kind!r} is not supported. Use a config.json with one of: {', '.join(ROTARY_TYPES)}."
        )
    return {
        "rope_theta": text.get("rope_theta", 10000.0),
        **(text.get("rope_parameters") or {}),
        **given,
        "rope_type": kind,
    }


def _mlp(text: dict[str, Any]) -> MlpSpec:
    return MlpSpec(int(text["intermediate_size"]), bool(text.get("mlp_bias")))


def _experts(text: dict[str, Any]) -> ExpertsSpec:
    keys = "num_experts", "num_experts_per_tok", "moe_intermediate_size", "shared_expert_intermediate_size"
    spec = ExpertsSpec(*(int(text[key]) for key in keys))
    if not 0 < spec.top_k <= spec.count or any(
        size < 1 or size % 32 for size in (spec.routed_inner, spec.shared_inner)
    ):
        raise StartupError(
            "A token needs from 1 to num_experts experts, and experts' widths must be multiples of 32. "
            "Choose a published Qwen3.5 shape."
        )
    return spec


def _deltanet(text: dict[str, Any]) -> DeltaNetSpec:
    if text["linear_key_head_dim"] != text["linear_value_head_dim"] or text["linear_conv_kernel_dim"] != 4:
        raise StartupError(
            "DeltaNet layers need equal key and value head sizes and a convolution of width 4. "
            "Choose a published Qwen3.5 shape."
        )
    return DeltaNetSpec(text["linear_num_key_heads"], text["linear_num_value_heads"], text["linear_key_head_dim"])
