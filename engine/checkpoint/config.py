"""A model's shape, read from its `config.json`."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pagemill.engine.errors import StartupError

HYBRID_TYPES = ("qwen3_5", "qwen3_5_text")
DENSE_TYPES = ("llama", "qwen2", "qwen3")
ROTARY_TYPES = ("default", "linear", "llama3")


@dataclass(frozen=True)
class ModelConfig:
    family: str  # "qwen3_5", "llama", "qwen2" or "qwen3"
    vocab_size: int
    width: int
    mlp_width: int
    recurrent: tuple[bool, ...]  # for each layer: DeltaNet, or else attention
    heads: int
    kv_heads: int
    head_dim: int
    rotary_dim: int
    rotary: dict[str, Any]  # `rope_type`, `rope_theta`, and what that type needs
    eps: float
    max_positions: int
    tied_head: bool
    qkv_bias: bool
    out_bias: bool
    mlp_bias: bool
    key_heads: int = 0  # these four describe the DeltaNet layers
    value_heads: int = 0
    state_dim: int = 0
    conv_width: int = 0
    quantization: dict[str, Any] | None = None

    @property
    def hybrid(self) -> bool:
        return self.family == "qwen3_5"

    @property
    def recurrent_layers(self) -> int:
        return sum(self.recurrent)

    @property
    def attention_layers(self) -> int:
        return len(self.recurrent) - self.recurrent_layers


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
    return ModelConfig(
        family="qwen3_5" if hybrid else model_type,
        vocab_size=int(text["vocab_size"]),
        width=int(text["hidden_size"]),
        mlp_width=int(text["intermediate_size"]),
        recurrent=_layers(text, hybrid),
        heads=heads,
        kv_heads=int(text.get("num_key_value_heads") or heads),
        head_dim=head_dim,
        rotary_dim=int(head_dim * share),
        rotary=rotary,
        eps=float(text.get("rms_norm_eps", 1e-6)),
        max_positions=int(text["max_position_embeddings"]),
        tied_head=bool(raw.get("tie_word_embeddings", text.get("tie_word_embeddings", False))),
        qkv_bias=model_type == "qwen2" or bool(text.get("attention_bias")),
        out_bias=model_type != "qwen2" and bool(text.get("attention_bias")),
        mlp_bias=bool(text.get("mlp_bias")),
        quantization=raw.get("quantization_config") or text.get("quantization_config"),
        **(_deltanet(text) if hybrid else {}),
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


def _deltanet(text: dict[str, Any]) -> dict[str, int]:
    if text["linear_key_head_dim"] != text["linear_value_head_dim"] or text["linear_conv_kernel_dim"] != 4:
        raise StartupError(
            "DeltaNet layers need equal key and value head sizes and a convolution of width 4. "
            "Choose a published Qwen3.5 shape."
        )
    return {
        "key_heads": text["linear_num_key_heads"],
        "value_heads": text["linear_num_value_heads"],
        "state_dim": text["linear_key_head_dim"],
        "conv_width": text["linear_conv_kernel_dim"],
    }
