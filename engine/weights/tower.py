"""From a checkpoint's tensors to a `Tower`. It is never quantised."""

import math
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from pagemill.engine.checkpoint.vision import tower_tensors
from pagemill.engine.models.rotary import ThreeAxes
from pagemill.engine.models.vision import Affine, Tower, VisionBlock
from pagemill.engine.models.vision_spec import VisionSpec
from pagemill.engine.options import EngineOptions
from pagemill.engine.weights.dummy import dummy_vector
from pagemill.kernels.cpu.build import runnable_paths

BLOCK_PARTS = ("norm1", "attn.qkv", "attn.proj", "norm2", "mlp.linear_fc1", "mlp.linear_fc2")
MERGER_PARTS = ("norm", "linear_fc1", "linear_fc2")


def tower_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """torch's 16-bit products are very slow on a CPU that has no instructions for them."""
    native = device.type != "cpu" or (dtype == torch.bfloat16 and "avx512_bf16" in runnable_paths())
    return dtype if native else torch.float32


def load_tower(options: EngineOptions, spec: VisionSpec, dtype: torch.dtype, rotary: Tensor) -> Tower:
    device, tensors = rotary.device, {}
    for name, tensor in _random(spec) if options.load_format == "dummy" else _stored(options.folder, spec):
        wanted = torch.float32 if name == "pos_embed.weight" else tower_dtype(dtype, device)
        tensors[name] = _arranged(name, tensor, spec).to(device, wanted, copy=True).contiguous()

    def affine(name: str) -> Affine:
        return Affine(tensors[f"{name}.weight"], tensors[f"{name}.bias"])

    mean, std = torch.tensor([spec.mean, spec.std], device=device)
    norm, up, down = (affine(f"merger.{part}") for part in MERGER_PARTS)
    return Tower(
        spec,
        patch=affine("patch_embed.proj"),
        table=tensors["pos_embed.weight"],
        scale=1 / (255 * std),
        shift=-mean / std,
        blocks=[VisionBlock(*(affine(f"blocks.{at}.{part}") for part in BLOCK_PARTS)) for at in range(spec.depth)],
        merger=(norm, up, down),
        text_rotary=ThreeAxes.over(rotary, spec.sections),
    )


def _stored(folder: str, spec: VisionSpec) -> Iterator[tuple[str, Tensor]]:
    places = sorted((path, stored, name) for name, (path, stored) in tower_tensors(Path(folder), spec).items())
    for path, run in groupby(places, lambda place: place[0]):
        with safe_open(path, "pt") as file:
            yield from ((name, file.get_tensor(stored)) for _, stored, name in run)


def _random(spec: VisionSpec) -> Iterator[tuple[str, Tensor]]:
    for name, shape in spec.shapes.items():
        yield name, dummy_vector(name, shape) / math.sqrt(math.prod(shape[1:]))


def _arranged(name: str, tensor: Tensor, spec: VisionSpec) -> Tensor:
    """In the order that `Tower` describes."""
    if name == "patch_embed.proj.weight":  # a still image's frames are equal, so their weights add up
        return tensor.float().sum(2).permute(0, 2, 3, 1).flatten(1)
    if name == "pos_embed.weight":
        return tensor.T.unflatten(1, (spec.table_side, spec.table_side))[None]
    if ".attn.qkv." in name:
        turned = tensor[: 2 * spec.width].unflatten(0, (2 * spec.heads, 2, -1)).transpose(1, 2).flatten(0, 2)
        return torch.cat((turned, tensor[2 * spec.width :]))
    return tensor
