"""The vision tower: from an image's pixels to an embedding for each of its tokens, a piece at a time.

It runs on torch's own operations, outside the graphs. A token is a square of patches, which lie side by side.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from pagemill.engine.models.rotary import ThreeAxes
from pagemill.engine.models.vision_spec import VisionSpec

EPS, THETA = 1e-6, 10_000.0
# Not cuDNN's, which plans anew for each size of image.
BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Affine(NamedTuple):
    weight: Tensor
    bias: Tensor

    def linear(self, x: Tensor) -> Tensor:
        return F.linear(x, *self)

    def norm(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, x.shape[-1:], *self, EPS)


class VisionBlock(NamedTuple):
    """q, k, v = W norm(x);  x += W_out softmax(rotary(q) rotary(k)' / sqrt(d)) v;  x += W_down gelu(W_up norm(x))"""

    attention_norm: Affine
    qkv: Affine  # in a head of queries or keys, the two dimensions that turn together are neighbours
    out: Affine
    mlp_norm: Affine
    up: Affine
    down: Affine


@dataclass(frozen=True)
class Tower:
    spec: VisionSpec
    patch: Affine  # over a patch's rows, columns and channels, in that order
    table: Tensor  # float32 [1, width, side, side]: the learned positions
    scale: Tensor  # float32 [3], and `shift` likewise: from a channel's byte to its input
    shift: Tensor
    blocks: list[VisionBlock]
    merger: tuple[Affine, Affine, Affine]  # a norm and two projections
    text_rotary: ThreeAxes

    @property
    def dtype(self) -> torch.dtype:
        return self.patch.weight.dtype

    @property
    def nbytes(self) -> int:
        parts = [self.patch, *self.merger, *(part for block in self.blocks for part in block)]
        return self.table.nbytes + sum(part.weight.nbytes + part.bias.nbytes for part in parts)


class Encoding:
    """One image on its way through the tower. `embeddings` are whole once it is `finished`."""

    def __init__(self, tower: Tower, pixels: Tensor) -> None:
        """`pixels` is uint8 [height, width, 3], in whole tokens, on the tower's device."""
        spec, device = tower.spec, pixels.device
        rows, columns, merge = pixels.shape[0] // spec.side, pixels.shape[1] // spec.side, spec.merge
        self._tower, self._pieces, self._done = tower, spec.pieces(rows * columns, device.type), 0
        squares = pixels.view(rows, merge, spec.patch, columns, merge, spec.patch, 3)
        self._pixels = squares.permute(0, 3, 1, 4, 2, 5, 6).reshape(-1, spec.patch**2, 3)
        count, dim = len(self._pixels), spec.width // spec.heads

        axes = (torch.arange(merge * side, dtype=torch.float32, device=device) for side in (rows, columns))
        places = torch.cartesian_prod(*axes).view(rows, merge, columns, merge, 2).transpose(1, 2).reshape(count, 2)
        speeds = 1 / THETA ** (torch.arange(0, dim // 2, 2, dtype=torch.float32, device=device) / (dim // 2))
        angles = (places[:, :, None] * speeds).flatten(1)  # half of the pairs turn by row, and half by column
        self._turns = torch.complex(angles.cos(), angles.sin())
        self._in_table = (2 * places / places[-1].clamp(min=1) - 1).flip(1)  # corners on corners, as (x, y)

        self._stream = pixels.new_empty((count, spec.width), dtype=tower.dtype)
        # A stage reads one of the two, and writes the other.
        self._qkv = pixels.new_empty((2, 3, spec.heads, count, dim), dtype=tower.dtype)
        self.embeddings = pixels.new_empty((rows * columns, spec.out_width), dtype=tower.dtype)

    @property
    def finished(self) -> bool:
        return self._done == len(self._pieces)

    def advance(self, pieces: int) -> None:
        with sdpa_kernel(BACKENDS):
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
            merged = norm.norm(self._stream[patches]).view(-1, each * tower.spec.width)
            self.embeddings[tokens] = down.linear(F.gelu(up.linear(merged)))

    def _embed(self, patches: slice) -> None:
        tower = self._tower
        x = torch.addcmul(tower.shift, self._pixels[patches].float(), tower.scale).flatten(1).to(tower.dtype)
        learned = F.grid_sample(tower.table, self._in_table[None, None, patches], "bilinear", "border", True)
        self._stream[patches] = tower.patch.linear(x) + learned[0, :, 0].T

    def _project(self, block: VisionBlock, qkv: Tensor, patches: slice) -> None:
        x = block.attention_norm.norm(self._stream[patches])
        mixed = block.qkv.linear(x).view(len(x), 3, self._tower.spec.heads, -1)
        pairs = torch.view_as_complex(mixed[:, :2].float().unflatten(-1, (-1, 2)))
        turned = torch.view_as_real(pairs.mul_(self._turns[patches, None, None])).flatten(-2)
        qkv[:2, :, patches] = turned.permute(1, 2, 0, 3)
        qkv[2, :, patches] = mixed[:, 2].transpose(0, 1)

    def _attend_and_mix(self, block: VisionBlock, qkv: Tensor, patches: slice) -> None:
        x = self._stream[patches]
        seen = F.scaled_dot_product_attention(qkv[:1, :, patches], qkv[1:2], qkv[2:])
        x += block.out.linear(seen[0].transpose(0, 1).flatten(1))
        x += block.down.linear(F.gelu(block.up.linear(block.mlp_norm.norm(x)), approximate="tanh"))
