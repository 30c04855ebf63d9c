"""Finds the vision tower's settings and tensors, in an `mmproj` file or, as Ollama has it, in the model's own."""

import re
from dataclasses import replace
from typing import Any

from pagemill.engine.checkpoint.gguf.config import keys_under
from pagemill.engine.checkpoint.gguf.header import Header
from pagemill.engine.checkpoint.gguf.tensors import GgufTensor, Shape, Swap, TensorTable
from pagemill.engine.checkpoint.vision import UnusableTower
from pagemill.engine.models.vision_spec import VisionSpec

PROJECTOR = "qwen3vl_merger"
# This maps a checkpoint's modules to their names after `v.` or `v.blk.N.`: first llama.cpp's, and then Ollama's.
MODULES = {
    "patch_embed.proj": ("patch_embd", "patch_embed"),
    "pos_embed": ("position_embd", "pos_embed"),
    "norm1": ("ln1", "norm1"),
    "norm2": ("ln2", "norm2"),
    "attn.qkv": ("attn_qkv",),
    "attn.proj": ("attn_out",),
    "mlp.linear_fc1": ("ffn_up", "mlp.linear_fc1"),
    "mlp.linear_fc2": ("ffn_down", "mlp.linear_fc2"),
    "merger.norm": ("post_ln", "merger.norm"),
}
# llama.cpp's names of these two do not start with `v.`
MERGER = {"merger.linear_fc1": "mm.0", "merger.linear_fc2": "mm.2"}


def has_tower(header: Header) -> bool:
    return any(name.startswith("v.") for name in header.tensors)


def tower_settings(table: TensorTable) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the `vision_config` and the image processor's settings. Sizes that files may omit come from tensors."""
    metadata = table.header.metadata
    architecture = metadata["general.architecture"]
    own = keys_under(metadata, f"{architecture}.vision.")
    projector = metadata.get("clip.projector_type") or own.get("projector_type")
    deepstack = any(own.get("is_deepstack_layers", [])) or own.get("deepstack_visual_indexes")
    if deepstack or (architecture == "clip" and projector != PROJECTOR):
        raise UnusableTower(f"the vision tower in {table.header.path} is not of Qwen3.5's kind")
    config = {
        "depth": own["block_count"],
        "hidden_size": own["embedding_length"],
        "num_heads": own["attention.head_count"],
        "patch_size": own["patch_size"],
        "spatial_merge_size": own.get("spatial_merge_size", 2),
        "temporal_patch_size": 2,
        "intermediate_size": table.rows(_stored_name(table, "blocks.0.mlp.linear_fc1.weight")),
        "out_hidden_size": table.rows(_stored_name(table, "merger.linear_fc2.weight")),
        "num_position_embeddings": table.rows(_stored_name(table, "pos_embed.weight")),
    }
    if config["depth"] > len(table.header.tensors):
        raise ValueError(f"{config['depth']} blocks in {len(table.header.tensors)} tensors")
    # A setting that the file lacks is None, which gives the value of the published checkpoints.
    processor = {key: own.get(key) for key in ("image_mean", "image_std")}
    processor["min_pixels"] = own.get("image_min_pixels") or own.get("shortest_edge")
    processor["max_pixels"] = own.get("image_max_pixels") or own.get("longest_edge")
    return config, processor


def tower_tensors(table: TensorTable, spec: VisionSpec) -> dict[str, GgufTensor]:
    return {name: _take(table, _stored_name(table, name), shape) for name, shape in spec.shapes.items()}


def _stored_name(table: TensorTable, name: str) -> str:
    module, _, suffix = name.rpartition(".")
    if module in MERGER:
        return table.first_of(f"{MERGER[module]}.{suffix}", f"v.{name}")
    prefix = "v."
    if block := re.fullmatch(r"blocks\.(\d+)\.(.*)", module):
        prefix, module = f"v.blk.{block[1]}.", block[2]
    return table.first_of(*(f"{prefix}{stored}.{suffix}" for stored in MODULES[module]))


def _take(table: TensorTable, name: str, shape: Shape) -> GgufTensor:
    # llama.cpp stores the patch embedding as one tensor for each frame.
    if f"{name}.1" in table:
        outputs, colours, frames, height, _ = shape
        return replace(table.joined([name, f"{name}.1"], shape), row_swap=Swap(frames, outputs * colours, height))
    # Ollama stores queries, keys and values apart.
    if "attn_qkv" in name and name not in table:
        names = [name.replace("qkv", each) for each in "qkv"]
        return replace(table.joined(names, shape if len(shape) > 1 else (3, shape[0] // 3)), shape=shape)
    return table.take(name, shape)
