"""Loads the vision `Tower` from a checkpoint. The tower is never quantised."""

import math
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import groupby
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from pagemill.engine.checkpoint.files import is_gguf
from pagemill.engine.checkpoint.vision import tower_tensors
from pagemill.engine.models.vision_spec import VisionSpec
from pagemill.engine.multimodal.mrope import MRope
from pagemill.engine.multimodal.tower import LayerNorm, Tower, VisionBlock
from pagemill.engine.options import EngineOptions
from pagemill.engine.weights.dummy import dummy_vector
from pagemill.engine.weights.gguf_shards import GgufTowerShards
from pagemill.engine.weights.loader import Overlay
from pagemill.kernels.interface import Kernels
from pagemill.kernels.reference import ReferenceKernels
from pagemill.kernels.weights import Matrix


def load_tower(
    options: EngineOptions,
    spec: VisionSpec,
    kernels: Kernels,
    dtype: torch.dtype,
    rotary: Tensor,
    overlay: Overlay | None = None,
) -> Tower:
    """Loads the vision tower.

    On a GPU the tower uses torch's GEMMs, since Triton would compile for new shapes while requests are running.
    """
    if kernels.name != "cpu":
        kernels = ReferenceKernels()
    device, tensors = rotary.device, {}
    for name, tensor in _random(spec) if options.load_format == "dummy" else _stored(options.folder, spec):
        wanted = dtype if tensor.dim() > 1 else kernels.activations(dtype)
        if name == "pos_embed.weight":
            wanted = torch.float32
        merged = overlay.tensor(f"visual.{name}", tensor) if overlay else tensor
        tensors[name] = _arranged(name, merged, spec).to(device, wanted, copy=True).contiguous()

    def norm(name: str) -> LayerNorm:
        return LayerNorm(tensors[f"{name}.weight"], tensors[f"{name}.bias"])

    def matrix(name: str) -> Matrix:
        return kernels.pack(Matrix(tensors[f"{name}.weight"], bias=tensors[f"{name}.bias"]))

    def block(name: str) -> VisionBlock:
        attention = norm(f"{name}.norm1"), matrix(f"{name}.attn.qkv"), matrix(f"{name}.attn.proj")
        mlp = norm(f"{name}.norm2"), matrix(f"{name}.mlp.linear_fc1"), matrix(f"{name}.mlp.linear_fc2")
        return VisionBlock(*attention, *mlp)

    mean, std = torch.tensor([spec.mean, spec.std], device=device)
    return Tower(
        spec,
        patch=matrix("patch_embed.proj"),
        table=tensors["pos_embed.weight"],
        scale=1 / (255 * std),
        shift=-mean / std,
        blocks=[block(f"blocks.{index}") for index in range(spec.depth)],
        merger=(norm("merger.norm"), matrix("merger.linear_fc1"), matrix("merger.linear_fc2")),
        mrope=MRope.over(rotary, spec.sections),
        kernels=kernels,
        dtype=dtype,
        nbytes=sum(tensor.nbytes for tensor in tensors.values()),
    )


def _stored(folder: str, spec: VisionSpec) -> Iterator[tuple[str, Tensor]]:
    if is_gguf(folder):
        with ExitStack() as resources:
            shards = GgufTowerShards(Path(folder), torch.device("cpu"), resources)
            yield from ((name, shards.read_floats(stored)) for name, stored in shards.tensors.items())
        return
    places = sorted((path, stored, name) for name, (path, stored) in tower_tensors(Path(folder), spec).items())
    for path, run in groupby(places, lambda place: place[0]):
        # The file is not memory-mapped, because mapped pages would count as a second copy.
        with safe_open(path, "pt", backend="pread") as file:
            yield from ((name, file.get_tensor(stored)) for _, stored, name in run)


def _random(spec: VisionSpec) -> Iterator[tuple[str, Tensor]]:
    for name, shape in spec.shapes.items():
        yield name, dummy_vector(name, shape) / math.sqrt(math.prod(shape[1:]))


def _arranged(name: str, tensor: Tensor, spec: VisionSpec) -> Tensor:
    """Reorders a stored tensor into the layout that `Tower` and `VisionBlock` describe."""
    # A still image's frames are all equal, so their weights are summed.
    if name == "patch_embed.proj.weight":
        return tensor.float().sum(2).permute(0, 2, 3, 1).flatten(1)
    if name == "pos_embed.weight":
        return tensor.T.unflatten(1, (spec.table_side, spec.table_side))[None]
    if ".attn.qkv." in name:
        rotated = tensor[: 2 * spec.hidden_size].unflatten(0, (2 * spec.heads, 2, -1)).transpose(1, 2).flatten(0, 2)
        return torch.cat((rotated, tensor[2 * spec.hidden_size :]))
    return tensor
