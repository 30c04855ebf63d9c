"""Gated DeltaNet as its recurrence, one row and one token at a time."""

import torch
import torch.nn.functional as F
from torch import Tensor

from pagemill.kernels.batch import Batch, Pool, Slots
from pagemill.kernels.layout import CONV_WIDTH, FLOAT16_MAX
from pagemill.kernels.reference.dense import rms_norm
from pagemill.kernels.reference.rows import Row, piece, real_rows
from pagemill.kernels.weights import DeltaNet

L2_EPS = 1e-6


class State:
    """A copy of one sequence's state in one layer, with the value head as the first dimension."""

    def __init__(self, layer: int, slot: int, slots: Slots, pool: Pool) -> None:
        layout, blocks, dim = pool.layout, slots.state_blocks[slot].tolist(), pool.layout.state_dim
        matrices, auxes = slots.pieces[:, layer].tolist()
        dtype = torch.float32 if layout.state_item_bytes == 4 else torch.float16
        self._matrices = [piece(blocks, at, layout.matrix_words, pool).view(dtype).view(dim, dim) for at in matrices]
        self._auxes = [piece(blocks, at, layout.aux_words, pool) for at in auxes]
        self._aux = aux = torch.stack(self._auxes)
        self.matrix, self.max_updates = torch.stack(self._matrices), layout.max_updates
        self.conv_state = aux[:, : layout.updates_at].view(pool.data.dtype).unflatten(1, (layout.conv_len, 3, dim))
        updates = aux[:, layout.updates_at : layout.decays_at].view(dtype)
        if dtype == torch.float16:
            self.updates = updates.unflatten(1, (layout.buffer_len, dim, 2)).mT
        else:
            self.updates = updates.unflatten(1, (layout.buffer_len, 2, dim))
        self.decays = aux[:, layout.decays_at : layout.decays_at + layout.buffer_len]

    def rounded(self, x: Tensor) -> Tensor:
        """Rounds the float32 `x` to the precision of the state."""
        return x if self.updates.dtype == torch.float32 else x.clamp(-FLOAT16_MAX, FLOAT16_MAX).half().float()

    def put_back(self) -> None:
        for target, value in zip(self._matrices + self._auxes, [*self.matrix, *self._aux]):
            target.copy_(value)


def deltanet(mixed: Tensor, layer: DeltaNet, batch: Batch, slots: Slots, pool: Pool) -> Tensor:
    heads, dim, channels = pool.layout.value_heads, pool.layout.state_dim, layer.conv.shape[1]
    qkv, z, a, b = mixed.split((channels, heads * dim, heads, heads), 1)
    # The inputs are rounded to the conv state's dtype, so that the result does not depend on how a prompt is chunked.
    inputs = _by_value_head(qkv.to(pool.data.dtype), pool)
    taps = _by_value_head(layer.conv, pool)
    decay = torch.exp(layer.rate * F.softplus(a.float() + layer.dt_bias))
    beta = b.float().sigmoid()
    out = torch.zeros_like(z, dtype=torch.float32).unflatten(1, (heads, dim))
    for row in real_rows(batch):
        state = State(layer.layer, row.slot, slots, pool)
        q, k, v = _convolved(inputs[row.tokens], taps, state, row.start).unbind(2)
        q, k = _unit(q) * dim**-0.5, _unit(k)
        buffered = int(slots.num_updates[row.slot]) if row.decoding else 0
        out[row.tokens] = _recur(q, k, v, decay[row.tokens], beta[row.tokens], state, row, buffered)
        state.put_back()
    return (rms_norm(out, layer.norm).flatten(1) * F.silu(z.float())).to(mixed.dtype)


def _by_value_head(x: Tensor, pool: Pool) -> Tensor:
    """Regroups channels by value head: [n, channels] -> [n, value_heads, 3 (query, key, value), dim]."""
    keys, values = pool.layout.key_heads, pool.layout.value_heads
    q, k, v = x.unflatten(1, (-1, pool.layout.state_dim)).split((keys, keys, values), 1)
    return torch.stack((q.repeat_interleave(values // keys, 1), k.repeat_interleave(values // keys, 1), v), 2)


def _convolved(inputs: Tensor, taps: Tensor, state: State, start: int) -> Tensor:
    size, count = state.conv_state.shape[1], len(inputs)
    positions = range(start - CONV_WIDTH + 1, start)
    earlier = [state.conv_state[:, at % size] if at >= 0 else torch.zeros_like(inputs[0]) for at in positions]
    window = torch.cat((torch.stack(earlier), inputs)).float()
    for index in range(max(0, count - size), count):
        state.conv_state[:, (start + index) % size] = inputs[index]
    return F.silu(torch.stack([window[tap : tap + count] * taps[tap] for tap in range(CONV_WIDTH)]).sum(0))


def _unit(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + L2_EPS)


def _recur(q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor, state: State, row: Row, used: int) -> Tensor:
    """Runs the recurrence over one row. `used` is the number of entries in the update buffer."""
    matrix = state.matrix.float() if row.start else torch.zeros_like(state.matrix, dtype=torch.float32)
    for entry in range(used):
        key, correction = state.updates[:, entry].float().unbind(1)
        matrix = matrix * state.decays[:, entry, None, None] + key[:, :, None] * correction[:, None]

    # The row's first `settled` tokens are written to the matrix, and the rest are appended to the update buffer.
    # A decode row writes its first token to the matrix only if the buffer would overflow.
    settled = row.size if not row.decoding else int(used + row.size > state.max_updates)
    if settled:
        used = 0
    # A decode token's update is rounded to the buffer's precision, whether or not it is stored there.
    rounded = state.rounded if row.decoding else lambda x: x
    k, out = rounded(k), torch.empty_like(v)
    for t in range(row.size):
        matrix = matrix * decay[t, :, None, None]
        correction = rounded(beta[t, :, None] * (v[t] - (k[t, :, None] @ matrix)[:, 0]))
        matrix = matrix + k[t, :, :, None] * correction[:, None]
        out[t] = (q[t, :, None] @ matrix)[:, 0]
        if t == settled - 1:
            state.matrix = state.rounded(matrix)
        elif t >= settled:
            entry = used + t - settled
            state.updates[:, entry, 0], state.updates[:, entry, 1], state.decays[:, entry] = k[t], correction, decay[t]
    return out
