"""A block drafter's own operations. None reads a value on the host, so a CUDA graph can capture them."""

import torch
from torch import Tensor

from pagemill.kernels.batch import Batch
from pagemill.kernels.weights import Convolution, Selector


def begin(batch: Batch, tokens: int, mask_token: int) -> tuple[Tensor, Tensor, Tensor]:
    row, index = batch.row[:tokens], torch.arange(tokens, dtype=torch.int32, device=batch.row.device)
    ahead = index - batch.offset[row.long()]
    real = (row >= 0) & (row < batch.decode_rows) & (ahead < batch.count[row.long()])
    token = torch.where(ahead == 0, batch.token[:tokens], mask_token) * real
    return token, torch.where(real, row, -1), torch.where(real & (ahead > 0), index - 1, -1)


def convolve(x: Tensor, offsets: Tensor, layer: Convolution, token_rows: Tensor) -> Tensor:
    taps, width = layer.base.shape
    offsets = offsets.float().unflatten(1, (2, taps, -1))[:, layer.side]
    weights = layer.base + offsets.repeat_interleave(width // offsets.shape[-1], -1)
    earlier = torch.arange(len(x), device=x.device)[:, None] - torch.arange(taps, device=x.device)
    at = earlier.clamp(min=0)
    in_row = (earlier >= 0) & (token_rows[at] == token_rows[:, None])
    return (weights * torch.where(in_row[:, :, None], x[at].float(), 0)).sum(1)


def select(logits: Tensor, candidates: Tensor, projected: Tensor, selector: Selector, batch: Batch, depth: int) -> None:
    offset, count = batch.offset[: batch.decode_rows].long(), batch.count[: batch.decode_rows]
    previous = batch.token[offset].long() * (count > 1)
    for ahead in range(1, 1 + depth):
        real = ahead < count
        at = (offset + ahead) * real
        context = selector.predecessor[previous].float() * projected[at]
        scores = logits[at] + (selector.successor[candidates[at]].float() * context[:, None]).sum(-1)
        previous = candidates[at].gather(1, scores.argmax(1, keepdim=True))[:, 0] * real
        batch.token.index_copy_(0, torch.where(real, at, batch.tokens - 1), previous.int())
