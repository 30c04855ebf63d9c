"""The vision tower, which encodes an image's pixels into an embedding for each of its tokens, a piece at a time.

It runs outside the CUDA graphs. A token is a square of patches, and a token's patches are adjacent in memory.
"""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pagemill.engine.models.vision_spec import VisionSpec
from pagemill.engine.multimodal.mrope import MRope
from pagemill.engine.transfer import one_thread
from pagemill.kernels.interface import Kernels
from pagemill.kernels.weights import Matrix

EPS, THETA = 1e-6, 10_000.0


class LayerNorm(NamedTuple):
    weight: Tensor
    bias: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, x.shape[-1:], *self, EPS)


class VisionBlock(NamedTuple):
    """q, k, v = W norm(x);  x += W_out softmax(rotary(q) rotary(k)' / sqrt(d)) v;  x += W_down gelu(W_up norm(x))"""

    attention_norm: LayerNorm
    # Within a query or key head, the two dimensions of each rotary pair are adjacent.
    qkv: Matrix
    out: Matrix
    mlp_norm: LayerNorm
    up: Matrix
    down: Matrix


@dataclass(frozen=True)
class Tower:
    spec: VisionSpec
    # The patch embedding's inputs are ordered by row, column and channel.
    patch: Matrix
    # float32 [1, hidden_size, side, side]: the learned position embeddings.
    table: Tensor
    # float32 [3] each: a pixel's channel is normalised as `byte * scale + shift`.
    scale: Tensor
    shift: Tensor
    blocks: list[VisionBlock]
    merger: tuple[LayerNorm, Matrix, Matrix]
    mrope: MRope
    kernels: Kernels
    # This is the dtype of the matrices, the keys and values, and the embeddings.
    dtype: torch.dtype
    nbytes: int


class Encoding:
    """The state of one image's encoding. `embeddings` is complete once `finished` is true."""

    def __init__(self, tower: Tower, pixels: Tensor) -> None:
        """`pixels` is uint8 [height, width, 3] on the tower's device. Both sides are a whole number of tokens."""
        spec, device = tower.spec, pixels.device
        rows, columns, merge = pixels.shape[0] // spec.side, pixels.shape[1] // spec.side, spec.merge
        self._tower, self._pieces, self._done = tower, spec.pieces(rows * columns, device.type), 0
        squares = pixels.view(rows, merge, spec.patch, columns, merge, spec.patch, 3)
        self._pixels = squares.permute(0, 3, 1, 4, 2, 5, 6).reshape(-1, spec.patch**2, 3)
        count, dim = len(self._pixels), spec.hidden_size // spec.heads

        axes = (torch.arange(merge * side, dtype=torch.float32, device=device) for side in (rows, columns))
        places = torch.cartesian_prod(*axes).view(rows, merge, columns, merge, 2).transpose(1, 2).reshape(count, 2)
        inv_freq = 1 / THETA ** (torch.arange(0, dim // 2, 2, dtype=torch.float32, device=device) / (dim // 2))
        # Half of the rotary pairs encode the patch's row, and half its column.
        angles = (places[:, :, None] * inv_freq).flatten(1)
        self._rope = torch.complex(angles.cos(), angles.sin())
        # These are each patch's (x, y) in the position table for `grid_sample`, with the corners aligned.
        self._in_table = (2 * places / places[-1].clamp(min=1) - 1).flip(1)

        self._residual = pixels.new_empty((count, spec.hidden_size), dtype=tower.kernels.activations(tower.dtype))
        # Each stage reads one of these two buffers, and writes the other.
        self._qkv = pixels.new_empty((2, 3, spec.heads, count, dim), dtype=tower.dtype)
        self.embeddings = pixels.new_empty((rows * columns, spec.out_width), dtype=tower.dtype)

    @property
    def finished(self) -> bool:
        return self._done == len(self._pieces)

    def advance(self, pieces: int) -> None:
        # Between two operations, torch's threads would spin on the cores that the C++ kernels need.
        with one_thread() if self._tower.kernels.name == "cpu" else nullcontext():
            for index in range(self._done, self._done + pieces):
                self._run(*self._pieces[index])
        self._done += pieces

    def _run(self, stage: int, tokens: slice) -> None:
        tower, each = self._tower, self._tower.spec.merge**2
        patches = slice(each * tokens.start, each * tokens.stop)
        if stage:
            self._attend_and_mix(tower.blocks[stage - 1], self._qkv[(stage - 1) % 2], patches)
        else:
            self._embed(patches)
        if stage < len(tower.blocks):
            self._project(tower.blocks[stage], self._qkv[stage % 2], patches)
        else:
            norm, up, down = tower.merger
            merged = norm(self._residual[patches]).view(-1, each * tower.spec.hidden_size)
            self.embeddings[tokens] = tower.kernels.linear(F.gelu(tower.kernels.linear(merged, up)), down)

    def _embed(self, patches: slice) -> None:
        tower = self._tower
        x = torch.addcmul(tower.shift, self._pixels[patches].float(), tower.scale).flatten(1).to(self._residual.dtype)
        learned = F.grid_sample(tower.table, self._in_table[None, None, patches], "bilinear", "border", True)
        self._residual[patches] = tower.kernels.linear(x, tower.patch) + learned[0, :, 0].T

    def _project(self, block: VisionBlock, qkv: Tensor, patches: slice) -> None:
        x = block.attention_norm(self._residual[patches])
        mixed = self._tower.kernels.linear(x, block.qkv).view(len(x), 3, self._tower.spec.heads, -1)
        pairs = torch.view_as_complex(mixed[:, :2].float().unflatten(-1, (-1, 2)))
        rotated = torch.view_as_real(pairs.mul_(self._rope[patches, None, None])).flatten(-2)
        qkv[:2, :, patches] = rotated.permute(1, 2, 0, 3)
        qkv[2, :, patches] = mixed[:, 2].transpose(0, 1)

    def _attend_and_mix(self, block: VisionBlock, qkv: Tensor, patches: slice) -> None:
        kernels, x = self._tower.kernels, self._residual[patches]
        kernels.linear(kernels.full_attention(qkv, patches), block.out, add_to=x)
        kernels.linear(F.gelu(kernels.linear(block.mlp_norm(x), block.up), approximate="tanh"), block.down, add_to=x)
