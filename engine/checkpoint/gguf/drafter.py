"""Translates a block drafter's GGUF file to the config and the tensor names of its safetensors checkpoint."""

from typing import Any

from pagemill.engine.checkpoint.drafter import DFLASH, DFLASH2, FULL, SLIDING, other_kind, parse_drafter, refuse_unused
from pagemill.engine.checkpoint.gguf.config import MLP, ROPE, SIZES, keys_under
from pagemill.engine.checkpoint.gguf.header import Header
from pagemill.engine.checkpoint.gguf.tensors import GgufTensor, TensorTable
from pagemill.engine.checkpoint.gguf.text_model import Named, TextModel
from pagemill.engine.models.drafter_spec import DrafterSpec

# These tables map config.json's keys to the file's, without the architecture that each of those starts with.
REQUIRED = SIZES | MLP | {"num_hidden_layers": "block_count", "block_size": "block_size"}
OPTIONAL = {
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "sliding_window": "attention.sliding_window",
    "is_causal": "attention.causal",
    "attention_value_scale": "attention.value_scale",
    "input_embedding_scale": "embedding_scale",
    "output_multiplier": "logit_scale",
    **{key: key for key in ("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k")},
    "final_logit_softcapping": "final_logit_softcapping",
}


def drafter_checkpoint(header: Header) -> tuple[dict[str, Any], dict[str, GgufTensor]]:
    """Raises KeyError for a missing key, and TypeError, ValueError or ArithmeticError for an impossible value."""
    if (architecture := header.metadata["general.architecture"]) != "dflash":
        raise other_kind(header.path, architecture[:100])
    own = keys_under(header.metadata, "dflash.")
    if not 0 < own["block_count"] <= len(header.tensors):
        raise ValueError(f"{own['block_count']} layers in {len(header.tensors)} tensors")
    config = {key: own[stored] for key, stored in REQUIRED.items()}
    config |= {key: own[stored] for key, stored in OPTIONAL.items() if stored in own}
    config |= {
        "architectures": [DFLASH2 if "selector_rank" in own else DFLASH],
        "vocab_size": len(header.metadata["tokenizer.ggml.tokens"]),
        "mask_token_id": header.metadata["tokenizer.ggml.mask_token_id"],
        # The file counts the target's layers from 1.
        "target_layer_ids": [layer - 1 for layer in own["target_layers"]],
        "layer_types": [SLIDING if each else FULL for each in own.get("attention.sliding_window_pattern", [])],
        "rope_parameters": {key: own[stored] for key, stored in ROPE.items() if stored in own},
    }
    table = TensorTable(header)
    tensors = dict(_tensors(table, parse_drafter(header.path, config)))
    refuse_unused(header.path, sorted(table.unused))
    return config, tensors


def _tensors(table: TensorTable, spec: DrafterSpec) -> Named:
    width = spec.config.hidden_size
    yield from TextModel(table, spec.config).layers()
    yield "fc.weight", table.take("fc.weight", (width, len(spec.target_layer_ids) * width))
    yield "hidden_norm.weight", table.take("enc.output_norm.weight", (width,))
    if not spec.dflash2:
        return
    for index in range(len(spec.sliding)):
        for ours, theirs in (("attention", "attn"), ("mlp", "ffn")):
            module, stored = f"layers.{index}.{ours}_conv", f"blk.{index}.{theirs}_conv"
            yield f"{module}.base_kernel", table.take(f"{stored}_base", (2, spec.dflash2.conv_taps, width))
            yield f"{module}.kernel_projection.weight", table.take(f"{stored}_proj.weight", (spec.conv_offsets, width))
    rank = spec.dflash2.selector_rank
    yield "candidate_selector.hidden_projection.weight", table.take("selector_hidden.weight", (rank, width))
    for side in ("predecessor", "successor"):
        codebook = table.take(f"selector_{side}.weight", (spec.config.vocab_size, rank))
        yield f"candidate_selector.{side}_codebook", codebook
