"""The device's memory between steps, and one step's description. Every tensor is contiguous and 16-byte aligned."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from pagemill.kernels.layout import BLOCK_TOKENS, Layout

FROM_SLOT = -1  # in `Batch.token` and `Batch.start`: only the device knows this value
INVALID = -1  # a sampled token whose logits held a NaN or +inf, or no finite value
REJECTED = -2  # a sampled token that followed a wrong draft
MAX_COUNT = 2**14 - 1  # where a token's count in `Slots.seen` stops
RESCORED = 64  # logits of each draft that are computed again from the model's own head


@dataclass(frozen=True)
class Pool:
    """Blocks may hold any bytes, NaN included, wherever their present owner has not written."""

    layout: Layout
    data: Tensor  # [blocks, block items] in the pool's dtype; may have more than 2**31 items

    @cached_property
    def words(self) -> Tensor:
        """float32 [blocks, block_words]"""
        return self.data.view(torch.float32)

    @cached_property
    def kv_items(self) -> Tensor:
        """`data`, or its bytes where KV is in FP8."""
        return self.data.view(torch.uint8) if self.layout.fp8_kv else self.data

    @cached_property
    def kv(self) -> Tensor:
        """[blocks, kv_layers, 2, kv_heads, 64, head_dim]"""
        shape = (self.layout.kv_layers, 2, self.layout.kv_heads, BLOCK_TOKENS, self.layout.head_dim)
        items = self.data.view(torch.float8_e4m3fn) if self.layout.fp8_kv else self.data
        return items[:, : torch.Size(shape).numel()].unflatten(1, shape)


@dataclass(frozen=True)
class Slots:
    """What running sequences keep on the device, so that a step never waits for the one before. int32 unless noted."""

    kv_blocks: Tensor  # [seats, most blocks]; entries past a sequence's length are stale
    state_blocks: Tensor  # [seats, layout.state_blocks]
    pieces: Tensor  # [2 (matrix, side), state_layers, value_heads]: `Layout.pieces`
    length: Tensor  # [seats] tokens computed and kept
    token: Tensor  # [seats] the last token sampled
    num_updates: Tensor  # [seats] entries in the state's log
    seed: Tensor  # [seats, 2]
    top_k: Tensor  # [seats]; 0 is off
    sampling_params: (
        Tensor  # float32 [seats, 6]: temperature, top_p, min_p, and the presence, frequency and repetition penalties
    )
    # int16 [seats, vocabulary]: twice a token's count in the output, plus 1 if it is in the prompt.
    # Read and kept up only for a seat that has a penalty; the other rows hold anything.
    token_counts: Tensor


@dataclass(frozen=True)
class Chunk:
    """A prefill row, as the host knows it."""

    slot: int
    offset: int
    count: int
    start: int


@dataclass(frozen=True)
class DraftFields:
    """One depth of `Kernels.begin_drafts`: a batch with one token for each row, as int32 [rows]."""

    token: Tensor  # the row's first, which only the first draft follows
    position: Tensor
    row: Tensor
    count: Tensor
    index: Tensor  # 0, 1, 2 and so on
    logits_indices: Tensor  # the token of the whole batch that the draft follows; -1 for padding


@dataclass(frozen=True)
class Batch:
    """A ragged batch, all int32. Rows are `decode_rows` decode rows and then prefill rows.

    A CUDA graph replays a batch's shapes with other values, so no launch may depend on a value. Any row may be padding:
    its `count` is 0, its other fields are 0 or stale but in range, and it writes nothing. The real rows' tokens are
    packed in row order, not always without gaps. A padding token has `row` -1, token 0 and position 0; its activations
    may be anything, NaN included, and must not reach a real token.
    """

    decode_rows: int
    token: Tensor  # [tokens]
    position: Tensor  # [tokens], written by `begin_step`
    row: Tensor  # [tokens]
    slot: Tensor  # [rows]
    offset: Tensor  # [rows] index of the row's first token
    count: Tensor  # [rows]; at most 1 + layout.max_drafts in a decode row
    start: Tensor  # [rows] position of the row's first token; at least 1 in a decode row
    first_sample: Tensor  # [rows] index of the row's first sample among the step's samples; -1 if it takes none
    adapter: Tensor | None = None  # [tokens] each one's slot in a `Lora`, or -1; None if the model has no slots
    chunks: tuple[Chunk, ...] = ()  # one for each prefill row, but only in a step that `Kernels.needs_eager`
    # float32 [tokens, 2 (cos, sin), pairs], in place of the rotary table's at `position`. Only in a step where some
    # sequence has an image, since its tokens do not turn by their indexes.
    angles: Tensor | None = None

    @property
    def tokens(self) -> int:
        return self.token.shape[0]

    @property
    def rows(self) -> int:
        return self.slot.shape[0]

    @property
    def prefill_rows(self) -> int:
        return self.rows - self.decode_rows
