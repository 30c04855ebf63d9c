"""Multimodal RoPE (M-RoPE), which gives a token separate positions in time, height and width."""

from typing import NamedTuple

import torch
from torch import Tensor


class MRope(NamedTuple):
    """M-RoPE, for sequences with images: a pair turns by a token's time, height or width, which in text are equal."""

    table: Tensor
    axes: Tensor  # int64 [pairs]

    @classmethod
    def over(cls, table: Tensor, sections: tuple[int, ...]) -> "MRope":
        axes = [pair % 3 if pair < 3 * sections[pair % 3] else 0 for pair in range(table.shape[2])]
        return cls(table, torch.tensor(axes, device=table.device))

    def __call__(self, index: Tensor, shifts: Tensor) -> Tensor:
        """Tokens' indexes in their sequences, and what each axis adds to those -> float32 [tokens, 2, pairs]"""
        positions = shifts.index_select(1, self.axes) + index[:, None]
        positions.clamp_(0, len(self.table) - 1)  # padding has any shift
        return self.table.gather(0, positions.long()[:, None].expand(-1, 2, -1))
