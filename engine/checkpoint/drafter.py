"""Parses a block drafter's `config.json`. A wrong drafter would only be slower, so anything unknown is refused."""

from pathlib import Path
from typing import Any

from pagemill.engine.checkpoint.config import explained, parse_config, raw_config
from pagemill.engine.errors import StartupError
from pagemill.engine.models.drafter_spec import DFlash2Spec, DrafterSpec
from pagemill.engine.models.shard import Shard
from pagemill.engine.models.spec import ModelConfig

DFLASH, DFLASH2 = "DFlashDraftModel", "DFlash2DraftModel"
SLIDING, FULL = "sliding_attention", "full_attention"
# These are the other block drafters, each with a word that is in its config or in its tensors' names.
OTHER_KINDS = {"DSpine": ("dspine", "selected_prefix"), "DSpark": ("dspark", "markov_w")}
# Drafters for other families of models set these, which are supported only with the values that do nothing.
NEUTRAL = {"input_embedding_scale": 1, "output_multiplier": 1, "final_logit_softcapping": 0}
NEUTRAL |= {"attention_value_scale": 1, "rope_is_neox_style": True, "use_swa": False}


def read_drafter(folder: str | Path) -> DrafterSpec:
    raw = raw_config(folder)
    with explained(folder, None):
        return parse_drafter(folder, raw)


def parse_drafter(folder: str | Path, raw: dict[str, Any]) -> DrafterSpec:
    values = raw | (raw.get("dflash_config") or {})
    architecture = (raw.get("architectures") or [raw.get("model_type")])[0]
    keys = [key for key, value in values.items() if value]
    refuse_other_kinds(folder, [str(architecture), str(raw.get("speculators_model_type")), *keys])
    if "speculators_model_type" in raw:
        raise other_kind(folder, f"{raw['speculators_model_type']} in the speculators layout")
    if architecture not in (DFLASH, DFLASH2):
        raise other_kind(folder, str(architecture))
    for key, neutral in NEUTRAL.items():
        if values.get(key) not in (None, neutral):
            raise other_kind(folder, f"DFlash with {key}")
    return _parsed(str(folder), values, architecture == DFLASH2)


def refuse_unused(folder: str | Path, tensors: list[str]) -> None:
    refuse_other_kinds(folder, tensors)
    if tensors:
        more = f" and {len(tensors) - 1} more" if len(tensors) > 1 else ""
        raise StartupError(
            f"The drafter {folder} has tensors that its config does not account for: {min(tensors)}{more}. "
            "Name a DFlash or DFlash 2 drafter, with the config that came with it."
        )


def refuse_other_kinds(folder: str | Path, names: list[str]) -> None:
    """`names` are words of a drafter's config, or the names of its tensors."""
    for kind, words in OTHER_KINDS.items():
        if any(word in name.lower() for name in names for word in words):
            raise other_kind(folder, kind)


def check_fit(spec: DrafterSpec, target: ModelConfig, ranks: int) -> None:
    own, depth = spec.config, len(target.blocks) // 2
    sizes = {
        "hidden_size": (own.hidden_size, target.hidden_size),
        "vocab_size": (own.vocab_size, target.vocab_size),
        "num_target_layers": (spec.target_depth or depth, depth),
    }
    faults = [
        f"its {key} is {ours} and the model's is {theirs}" for key, (ours, theirs) in sizes.items() if ours != theirs
    ]
    if not all(0 <= layer < depth for layer in spec.target_layer_ids):
        faults.append(f"its target_layer_ids are {list(spec.target_layer_ids)} and the model has {depth} layers")
    if faults:
        raise StartupError(
            f"The drafter {spec.folder} does not fit the model: {'; '.join(faults)}. "
            "Name a drafter that was trained for this model."
        )
    try:
        Shard(0, ranks).config(own)
    except StartupError as error:
        raise StartupError(f"The drafter {spec.folder} cannot be split. {error}") from None


def _parsed(folder: str, values: dict[str, Any], is_dflash2: bool) -> DrafterSpec:
    kinds = values.get("layer_types") or [FULL] * values["num_hidden_layers"]
    if unknown := set(kinds) - {SLIDING, FULL}:
        raise other_kind(folder, f"DFlash with {min(unknown)} layers")
    # The drafter's layers are parsed as a Qwen3 model's. Their windows are kept in the spec instead.
    dense = {"model_type": "qwen3", "layer_types": [FULL] * len(kinds), "use_sliding_window": False}
    sliding = tuple(kind == SLIDING for kind in kinds)
    causal = values.get("causal") if values.get("is_causal") is None else values["is_causal"]
    keys = "conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k"
    spec = DrafterSpec(
        folder=folder,
        config=parse_config(values | dense),
        target_layer_ids=tuple(map(int, values["target_layer_ids"])),
        target_depth=values.get("num_target_layers"),
        block_size=int(values["block_size"]),
        mask_token=int(values["mask_token_id"]),
        window=int(values["sliding_window"]) if any(sliding) else 0,
        sliding=sliding,
        # Unless the config says otherwise, the sliding layers are causal and the full ones are not.
        causal=sliding if causal is None else (bool(causal),) * len(kinds),
        dflash2=DFlash2Spec(*(int(values[key]) for key in keys)) if is_dflash2 else None,
    )
    if spec.block_size < 2 or (any(sliding) and spec.window < spec.block_size):
        raise ValueError("block_size must be from 2 to sliding_window")
    if not spec.target_layer_ids:
        raise ValueError("target_layer_ids must not be empty")
    if not 0 <= spec.mask_token < spec.config.vocab_size:
        raise ValueError("mask_token_id must be below vocab_size")
    if spec.dflash2 and (min(spec.dflash2) < 1 or spec.config.hidden_size % spec.dflash2.conv_group):
        raise ValueError(f"{', '.join(keys)} must be positive, and conv_group_size must divide hidden_size")
    return spec


def other_kind(folder: str | Path, kind: str) -> StartupError:
    return StartupError(f"The drafter {folder} is {kind}, which is not supported. Name a DFlash or DFlash 2 drafter.")
