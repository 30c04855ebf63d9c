"""Small seeded inputs for comparing a kernel with its reference: scattered blocks in a pool that is otherwise NaN."""

from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from pagemill.engine.model import Model
from pagemill.engine.models.layers import AttentionBlock
from pagemill.engine.models.spec import input_rows
from pagemill.kernels.batch import Batch, Chunk, Pool, Slots
from pagemill.kernels.blocks import BlockLayout
from pagemill.kernels.layout import BLOCK_TOKENS, CONV_WIDTH, Layout
from pagemill.kernels.reference.deltanet import State
from pagemill.kernels.reference.rows import saved_hidden
from pagemill.kernels.weights import Attention, DeltaNet, Matrix, MatrixFormat, Norm

T = TypeVar("T")
# A case cuts a drafter's window to this length, which changes no variant and saves most of each row's ring.
MOST_WINDOW = 600


@dataclass(frozen=True)
class RowCase:
    start: int
    # A count of 0 makes a padding row.
    count: int
    num_updates: int = 0


Rows = list[RowCase]


@dataclass(frozen=True)
class Case:
    """A batch after `begin_step`. Each row has a random context, and samples greedily."""

    batch: Batch
    slots: Slots
    pool: Pool

    @property
    def parts(self) -> tuple[Batch, Slots, Pool]:
        """The trailing arguments that most kernels take."""
        return self.batch, self.slots, self.pool


def copied(value: T, device: torch.device | str | None = None) -> T:
    """Deep-copies a tensor, or a tuple or dataclass of tensors, to `device`. A read-only `Matrix` may be shared."""
    item: Any = value
    if isinstance(item, Matrix) and item.data.device == device:
        return value
    if isinstance(item, Tensor):
        item = item.to(device or item.device, copy=True)
    elif isinstance(item, tuple):
        item = tuple(copied(part, device) for part in item)
    elif hasattr(item, "__dataclass_fields__"):
        item = replace(item, **{field.name: copied(getattr(item, field.name), device) for field in fields(item)})
    return item


def token_counts(ranges: Iterable[int], most: int) -> list[int]:
    """Returns a token count to test in each tuning range up to `most`. Under 7 tokens, an RMS error is too noisy."""
    return [max(least, 7) for least in sorted(set(ranges)) if least <= most]


def noise(*shape: int, seed: int = 0, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def uneven(tokens: int, width: int, seed: int = 0, dtype: torch.dtype = torch.float32) -> Tensor:
    """Returns an input for a norm. No token's RMS is 1, and every third one's is small enough for epsilon to matter."""
    sizes = torch.tensor([7.0, 0.2, 0.001]).repeat(tokens)[:tokens, None]
    return (noise(tokens, width, seed=seed) * sizes).to(dtype)


def make_case(
    layout: Layout, dtype: torch.dtype, decode: Rows, prompts: Rows, padding: int = 0, vocab: int = 640
) -> Case:
    """Builds a case on the host, with `padding` tokens after the real ones."""
    layout = _with_short_window(layout)
    batch, slots, blocks = _arrange(layout, decode, prompts, padding, vocab)
    # These bytes are NaN in every float type.
    data = torch.full((blocks, layout.block_bytes), 0xFF, dtype=torch.uint8)
    pool = Pool(layout, data.view(dtype))
    for slot, row in zip(batch.slot.tolist(), decode + prompts):
        if row.start:
            _write_past(row, slot, slots, pool)
    return Case(batch, slots, pool)


def bulk_case(
    layout: Layout, dtype: torch.dtype, decode: Rows, prompts: Rows, device: torch.device, padding: int = 0
) -> Case:
    """Builds a case that would be too slow to fill on the host. Its whole pool is noise, generated on the device."""
    layout = _with_short_window(layout)
    batch, slots, blocks = _arrange(layout, decode, prompts, padding, 640)
    data = device_noise(blocks, layout.block_bytes // dtype.itemsize, dtype=dtype, device=device)
    pool = Pool(layout, data)
    # Clearing the top exponent bit leaves no NaN or huge value, whether the bytes are read as KV or as a state.
    if layout.fp8_kv:
        pool.kv_items.bitwise_and_(0b10111111)
    # A model with LoRA slots needs each token's adapter.
    batch = replace(batch, adapter=torch.zeros_like(batch.token))
    return Case(copied(batch, device), copied(slots, device), pool)


def attention_inputs(model: Model, layout: Layout, decode: Rows, prompts: Rows) -> tuple[Any, ...]:
    """Returns the arguments of `Kernels.attention` for one layer, on the model's device."""
    layer, device = first_attention(model), model.device
    layout = replace(layout, kv_layers=1, state_layers=0, hidden=0, draft_kv=None)
    case = bulk_case(layout, model.dtype, decode, prompts, device)
    qkv = device_noise(case.batch.tokens, input_rows(model.config.attention), dtype=model.dtype, device=device)
    queries = 2 * qkv[:, : layer.heads * layout.head_dim].unflatten(1, (layer.heads, -1)).contiguous()
    return queries, qkv, replace(layer, layer=0, rotary=layer.rotary[:1]), *case.parts


def first_attention(model: Model) -> Attention:
    return next(block.attention for block in model.decoder.blocks if isinstance(block, AttentionBlock))


def device_noise(*shape: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    generator = None if device.type == "meta" else torch.Generator(device).manual_seed(0)
    return torch.randn(shape, dtype=dtype, device=device, generator=generator)


def _with_short_window(layout: Layout) -> Layout:
    kv = layout.draft_kv
    return replace(layout, draft_kv=replace(kv, window=min(kv.window, MOST_WINDOW))) if kv else layout


def _arrange(layout: Layout, decode: Rows, prompts: Rows, padding: int, vocab: int) -> tuple[Batch, Slots, int]:
    """Gives the rows shuffled slots and blocks. Returns the batch, its tables, and the pool's number of blocks."""
    rows, generator = decode + prompts, torch.Generator().manual_seed(0)
    needs = [-(-(row.start + row.count) // BLOCK_TOKENS) for row in rows]
    blocks = 2 + sum(needs) + len(rows) * layout.state_blocks
    free = iter((1 + torch.randperm(blocks - 1, generator=generator)).tolist())
    slots = _slots(layout, len(rows) + 1, max(needs) + 1, vocab)
    order = torch.randperm(len(rows) + 1, generator=generator).tolist()[1:]
    for slot, row, need in zip(order, rows, needs):
        slots.kv_blocks[slot, :need] = _ints([next(free) for _ in range(need)])
        slots.state_blocks[slot] = _ints([next(free) for _ in range(layout.state_blocks)])
        slots.length[slot], slots.num_updates[slot] = row.start, row.num_updates

    counts = _ints([row.count for row in rows])
    samples = _ints([row.count for row in decode] + [min(row.count, 1) for row in prompts])
    real = int(counts.sum())
    batch = Batch(
        decode_rows=len(decode),
        token=_ints(torch.randint(vocab // 2, (real,), generator=generator).tolist() + [0] * padding),
        position=_ints([row.start + index for row in rows for index in range(row.count)] + [0] * padding),
        row=_ints([index for index, row in enumerate(rows) for _ in range(row.count)] + [-1] * padding),
        slot=_ints(order),
        offset=(counts.cumsum(0) - counts).int() * (counts > 0),
        count=counts,
        start=_ints([row.start for row in rows]),
        first_sample=(samples.cumsum(0) - samples).int() * (counts > 0),
    )
    chunks = [Chunk(slot, at, row.count, row.start) for slot, at, row in zip(order, batch.offset.tolist(), rows)]
    return replace(batch, chunks=tuple(chunks[len(decode) :])), slots, blocks


def make_norm(width: int, seed: int = 0) -> Norm:
    return Norm(1 + 0.3 * noise(width, seed=seed), 1e-6)


def make_matrix(
    rows: int, columns: int, dtype: torch.dtype, format: MatrixFormat = MatrixFormat.DENSE, group: int = 32,
    zeros: bool = False, bias: bool = False, block_rows: int = 1, tail_rows: int = 0,
) -> Matrix:  # fmt: skip
    """Returns a random matrix, scaled so that standard normal inputs give outputs of about unit size."""
    biases = noise(rows, seed=6, dtype=dtype) if bias else None
    if format is MatrixFormat.DENSE:
        return Matrix((noise(rows, columns, seed=7) * columns**-0.5).to(dtype), bias=biases)
    generator, groups = torch.Generator().manual_seed(8), (rows // block_rows, columns // group)
    data = torch.randint(256, (rows, columns * format.bits // 8), generator=generator, dtype=torch.uint8)
    scales = noise(*groups, seed=9) * columns**-0.5 * 2 ** (1.5 - format.bits)
    tail = make_matrix(tail_rows, columns, dtype) if tail_rows else None
    if format is MatrixFormat.FP8:
        without_nan = data * (data & 127 < 127)
        return Matrix(without_nan, format, scales, None, biases, block_rows=block_rows, tail=tail)
    offsets = torch.randint(2**format.bits, groups, generator=generator, dtype=torch.uint8) if zeros else None
    return Matrix(data, format, scales.half(), offsets, biases, tail=tail)


def make_block_matrix(rows: int, layout: BlockLayout, seed: int = 0) -> Matrix:
    """Like `make_matrix`, for the block format. Codes and subscales take every value that they can."""
    generator = torch.Generator().manual_seed(8 + seed)
    words = torch.empty((rows, layout.row_bytes // 8), dtype=torch.int64)
    data = words.random_(-(2**63), None, generator=generator).view(torch.uint8)
    _, _, subscales, scales = layout.planes(data)
    if layout.subscales == "e4m3":
        subscales.view(torch.uint8).remainder_(127)  # They are positive, and 127 is NaN.
    elif layout.mins:
        subscales.bitwise_and_(63)
    peak = max(layout.table) if layout.table else 2 ** (layout.bits - 1)
    scales.copy_(
        noise(*scales.shape, seed=9 + seed) * 2 / peak / (64 if layout.subscales else 1) * layout.columns**-0.5
    )
    if layout.mins:
        scales[..., 1] *= peak
    return Matrix(data, MatrixFormat.BLOCKS, layout=layout)


def make_matrix_like(like: Matrix, rows: int, dtype: torch.dtype, seed: int = 0) -> Matrix:
    """Returns a random matrix of `rows` rows that is stored as `like` is, without a tail."""
    bias = like.bias is not None
    if like.layout:
        biases = noise(rows, seed=6, dtype=dtype) if bias else None
        return replace(make_block_matrix(rows, like.layout, seed), bias=biases)
    return make_matrix(
        rows, like.columns, dtype, like.format, like.group, like.zeros is not None, bias, like.block_rows
    )


def make_attention(
    layout: Layout, heads: int, pairs: int, gated: bool, normed: bool, positions: int = 1024
) -> Attention:
    angles = torch.arange(positions)[:, None] * 1e4 ** -(torch.arange(pairs) / pairs)
    query_norm, key_norm = (make_norm(layout.head_dim, seed) if normed else None for seed in (1, 2))
    rotary = torch.stack((angles.cos(), angles.sin()), 1)
    return Attention(layout.kv_layers - 1, heads, gated, query_norm, key_norm, rotary)


def make_deltanet(layout: Layout) -> DeltaNet:
    """Returns a layer whose heads range from almost no decay to forgetting everything in one token."""
    channels = (2 * layout.key_heads + layout.value_heads) * layout.state_dim
    rate = -torch.linspace(-10, 5, layout.value_heads).exp()
    conv, dt_bias = 0.5 * noise(CONV_WIDTH, channels, seed=3), 0.3 * noise(layout.value_heads, seed=4)
    return DeltaNet(layout.state_layers - 1, conv, rate, dt_bias, make_norm(layout.state_dim, 5))


def _ints(values: list[int]) -> Tensor:
    return torch.tensor(values, dtype=torch.int32)


def _slots(layout: Layout, count: int, kv_blocks: int, vocab: int) -> Slots:
    def zeros(*shape: int) -> Tensor:
        return torch.zeros((count, *shape), dtype=torch.int32)

    return Slots(
        kv_blocks=zeros(kv_blocks),
        state_blocks=zeros(layout.state_blocks),
        pieces=_ints(list(layout.pieces[:-2])).view(2, layout.state_layers, layout.value_heads),
        length=zeros(),
        token=zeros(),
        num_updates=zeros(),
        seed=torch.arange(2 * count, dtype=torch.int32).view(count, 2) * -77777,
        top_k=zeros(),
        sampling_params=torch.tensor([0.0, 1.0, 0.0, 0.0, 0.0, 1.0]).repeat(count, 1),
        token_counts=zeros(vocab).short(),
    )


def _write_past(row: RowCase, slot: int, slots: Slots, pool: Pool) -> None:
    layout, dtype = pool.layout, pool.data.dtype
    for index, first in enumerate(range(0, row.start, BLOCK_TOKENS)):
        past = pool.kv[int(slots.kv_blocks[slot, index]), :, :, :, : row.start - first]
        past.copy_(noise(*past.shape, seed=1000 * slot + index))
    for layer in range(layout.state_layers):
        state, seed = State(layer, slot, slots, pool), 1000 * slot + layer
        state.matrix = 0.1 * noise(*state.matrix.shape, seed=seed)
        for position in range(max(0, row.start - CONV_WIDTH + 1), row.start):
            inputs = noise(*state.conv_state[:, 0].shape, seed=seed + position, dtype=dtype)
            state.conv_state[:, position % layout.conv_len] = inputs
        # Value heads that share a key head hold equal copies of its channels.
        ratio = layout.value_heads // layout.key_heads
        state.conv_state[:, :, :2] = state.conv_state[::ratio, :, :2].repeat_interleave(ratio, 0)
        updates = noise(layout.value_heads, row.num_updates, 2, layout.state_dim, seed=seed + 1)
        state.updates[:, : row.num_updates] = 0.1 * updates
        state.decays[:, : row.num_updates] = (2 + noise(layout.value_heads, row.num_updates, seed=seed + 2)).sigmoid()
        state.put_back()
    if layout.hidden:
        saved_hidden(slot, slots, pool).copy_(noise(layout.hidden, seed=slot, dtype=dtype))
