"""Parses a `config.json` into a `ModelConfig`. All differences between model families are decided here."""

import difflib
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pagemill.engine.checkpoint.encoding import read_object
from pagemill.engine.checkpoint.files import MODELOPT_FILE
from pagemill.engine.checkpoint.quantisers import translated
from pagemill.engine.errors import StartupError
from pagemill.engine.models.spec import AttentionSpec, DeltaNetSpec, ExpertsSpec, MlpSpec, ModelConfig

MOE_TYPES = ("qwen3_5_moe", "qwen3_5_moe_text")
HYBRID_TYPES = ("qwen3_5", "qwen3_5_text", *MOE_TYPES)
DENSE_TYPES = ("llama", "qwen2", "qwen3")
ROTARY_TYPES = ("default", "linear", "llama3", "yarn")
ROPE_KEYS = ("rope_parameters", "rope_scaling")
# float32 cannot represent every integer beyond this.
MOST_POSITIONS = 2**24


def read_config(folder: str | Path, overrides: dict[str, Any] | None = None) -> ModelConfig:
    """`overrides` is the value of --hf-overrides."""
    with explained(folder, overrides):
        return parse_config(raw_config(folder, overrides))


def raw_config(folder: str | Path, overrides: dict[str, Any] | None = None) -> dict[str, Any]:
    path = Path(folder) / "config.json"
    if not os.path.exists(path):
        raise StartupError(f"{folder} has no config.json. Name a model's folder or its name on the hub.")
    raw = read_object(path)
    if not raw.get("quantization_config") and (settings := read_object(path.with_name(MODELOPT_FILE))):
        raw["quantization_config"] = settings
    with explained(folder, overrides):
        return _overridden(raw, overrides) if overrides else raw


@contextmanager
def explained(folder: str | Path, overrides: dict[str, Any] | None) -> Iterator[None]:
    source, remedy = str(Path(folder) / "config.json"), "Download the model again"
    if overrides:
        source, remedy = f"{source} with --hf-overrides", "Check that flag"
    try:
        yield
    except KeyError as error:
        raise StartupError(f"{source} lacks the key {error}. {remedy}.") from None
    except (TypeError, AttributeError, ValueError, ArithmeticError) as error:
        raise StartupError(f"{source} holds a value of the wrong kind ({error}). {remedy}.") from None


def _overridden(raw: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Applies overrides both at the top level and in `text_config`, so the same overrides fit either form of config."""
    text = raw.get("text_config") or raw
    changes = overrides | overrides.get("text_config", {})
    known = {*raw, *text, "text_config", *ROPE_KEYS}
    for key in changes.keys() - known:
        if close := difflib.get_close_matches(key, known, 1, 0.9):
            raise StartupError(f"{key!r} in --hf-overrides is not a key of config.json. Did you mean {close[0]!r}?")
    theta = {"rope_theta": changes["rope_theta"]} if "rope_theta" in changes else {}
    changes |= {"rope_scaling": None, "rope_parameters": _rope(text) | theta | _rope(changes)}
    return raw | changes | {"text_config": text | changes}


def parse_config(raw: dict[str, Any]) -> ModelConfig:
    model_type = raw.get("model_type")
    if model_type not in HYBRID_TYPES + DENSE_TYPES:
        raise StartupError(
            f"The model type {model_type!r} is not supported. "
            "Choose a model of Qwen3.5's architecture, or a dense Qwen3, Qwen2 or Llama."
        )
    hybrid = model_type in HYBRID_TYPES
    text = raw.get("text_config") or raw
    if text.get("hidden_act", "silu") != "silu":
        raise StartupError(f"The activation {text['hidden_act']!r} is not supported. Choose a model that uses silu.")
    heads = int(text["num_attention_heads"])
    head_dim = int(text.get("head_dim") or text["hidden_size"] // heads)
    rotary = _rotary(text)
    rotary_factor = rotary.get("partial_rotary_factor", text.get("partial_rotary_factor", 0.25 if hybrid else 1.0))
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
    # Only the config that is made for a GGUF file is sure about this. Other exports often misstate it.
    lacks_mtp = raw.get("has_mtp_head") is False
    return ModelConfig(
        vocab_size=int(text["vocab_size"]),
        hidden_size=int(text["hidden_size"]),
        blocks=tuple(block for mixer in mixers for block in (mixer, mlp)),
        mtp_blocks=(attention, mlp) if hybrid and not lacks_mtp else (),
        tied_head=bool(raw.get("tie_word_embeddings", text.get("tie_word_embeddings", False))),
        eps=float(text.get("rms_norm_eps", 1e-6)),
        norm_offset=1 if hybrid else 0,
        max_positions=_positions(text, rotary),
        rotary_dim=int(head_dim * rotary_factor),
        rotary=rotary,
        quantization=translated(raw.get("quantization_config") or text.get("quantization_config")),
    )


def _layers(text: dict[str, Any], hybrid: bool) -> tuple[bool, ...]:
    interval = text.get("full_attention_interval", 4) if hybrid else 1
    kinds = text.get("layer_types") or [
        "linear_attention" if (index + 1) % interval else "full_attention" for index in range(text["num_hidden_layers"])
    ]
    if text.get("use_sliding_window") or set(kinds) - {"linear_attention", "full_attention"}:
        raise StartupError("Sliding-window attention is not supported. Choose a model with full attention.")
    if len(kinds) != text.get("num_hidden_layers", len(kinds)):
        raise StartupError(
            f"The config has {text['num_hidden_layers']} in num_hidden_layers, and {len(kinds)} entries in "
            "layer_types. Make them agree."
        )
    if "full_attention" not in kinds:
        raise StartupError("A model with no attention layer is not supported. Choose a published Qwen3.5 shape.")
    return tuple(kind == "linear_attention" for kind in kinds)


def _rope(text: dict[str, Any]) -> dict[str, Any]:
    """Merges the RoPE settings from both of their keys. The older key wins, as in transformers."""
    settings: dict[str, Any] = {}
    for given in (text.get(key) or {} for key in ROPE_KEYS):
        kind = given.get("rope_type") or given.get("type")
        settings |= given | ({"rope_type": kind} if kind else {})
    return settings


def _rotary(text: dict[str, Any]) -> dict[str, Any]:
    rotary = {"rope_theta": text.get("rope_theta", 10000.0), **_rope(text)}
    rotary |= {key: float(value) for key, value in rotary.items() if key.endswith(("theta", "factor")) and value}
    if not rotary["rope_theta"] > 1:
        raise ValueError("rope_theta must be above 1")
    kind = rotary["rope_type"] = rotary.get("rope_type") or "default"
    if kind not in ROTARY_TYPES:
        raise StartupError(
            f"The rotary type {kind!r} is not supported. Use a config.json with one of: {', '.join(ROTARY_TYPES)}."
        )
    if kind == "yarn":
        rotary |= _yarn(rotary, text["max_position_embeddings"])
    return rotary


def _yarn(given: dict[str, Any], positions: int) -> dict[str, Any]:
    """Completes YaRN's settings with transformers' defaults."""
    original = int(given.get("original_max_position_embeddings") or positions)
    factor = positions / original if given["factor"] is None else float(given["factor"])
    fast, slow = float(given.get("beta_fast") or 32), float(given.get("beta_slow") or 1)
    if not (factor >= 1 and 0 < original * factor <= MOST_POSITIONS and fast > slow > 0):
        raise StartupError(
            f"YaRN needs a factor of at least 1 that leads to at most {MOST_POSITIONS:,} positions, and beta_fast "
            "above beta_slow. Check the rotary's settings."
        )
    weights = given.get("mscale") or 0, given.get("mscale_all_dim") or 0
    above, below = (1 + 0.1 * weight * math.log(factor) for weight in (weights if all(weights) else (1, 0)))
    return {
        "original_max_position_embeddings": original,
        "factor": factor,
        "beta_fast": fast,
        "beta_slow": slow,
        "attention_factor": float(given.get("attention_factor") or above / below),
    }


def _positions(text: dict[str, Any], rotary: dict[str, Any]) -> int:
    """Returns the longest context. Qwen's YaRN settings extend it without changing `max_position_embeddings`."""
    stretched = rotary["factor"] * rotary["original_max_position_embeddings"] if rotary["rope_type"] == "yarn" else 0
    return int(max(text["max_position_embeddings"], stretched))


def _mlp(text: dict[str, Any]) -> MlpSpec:
    return MlpSpec(int(text["intermediate_size"]), bool(text.get("mlp_bias")))


def _experts(text: dict[str, Any]) -> ExpertsSpec:
    keys = "num_experts", "num_experts_per_tok", "moe_intermediate_size", "shared_expert_intermediate_size"
    spec = ExpertsSpec(*(int(text[key]) for key in keys))
    widths = spec.routed_size, spec.shared_size, int(text["hidden_size"])
    if not 0 < spec.top_k <= spec.count or any(size < 1 or size % 32 for size in widths):
        raise StartupError(
            "A token needs from 1 to num_experts experts, and its width and theirs must be multiples of 32. "
            "Choose a published Qwen3.5 shape."
        )
    return spec


def _deltanet(text: dict[str, Any]) -> DeltaNetSpec:
    if text["linear_key_head_dim"] != text["linear_value_head_dim"] or text["linear_conv_kernel_dim"] != 4:
        raise StartupError(
            "DeltaNet layers need equal key and value head sizes and a convolution of width 4. "
            "Choose a published Qwen3.5 shape."
        )
    if (gate := text.get("output_gate_type") or "silu") not in ("silu", "swish"):
        raise StartupError(f"The DeltaNet gate {gate!r} is not supported. Choose a published Qwen3.5 shape.")
    return DeltaNetSpec(text["linear_num_key_heads"], text["linear_num_value_heads"], text["linear_key_head_dim"])
