"""Multimodal RoPE (M-RoPE), which gives a token separate positions in time, height and width."""

from typing import NamedTuple

import torch
from torch import Tensor


class MRope(NamedTuple):
    """Each rotary pair is rotated by a token's position on one axis: time, height or width. In text all are equal."""

    table: Tensor
    # int64 [pairs]: the axis of each rotary pair.
    axes: Tensor

    @classmethod
    def over(cls, table: Tensor, sections: tuple[int, ...]) -> "MRope":
        axes = [pair % 3 if pair < 3 * sections[pair % 3] else 0 for pair in range(table.shape[2])]
        return cls(table, torch.tensor(axes, device=table.device))

    def __call__(self, index: Tensor, shifts: Tensor) -> Tensor:
        """Returns the cosines and sines, as float32 [tokens, 2, pairs].

        The inputs are the tokens' indexes [tokens], and each axis's offset from them [tokens, 3].
        """
        positions = shifts.index_select(1, self.axes) + index[:, None]
        # Padding tokens have arbitrary offsets.
        positions.clamp_(0, len(self.table) - 1)
        return self.table.gather(0, positions.long()[:, None].expand(-1, 2, -1))
