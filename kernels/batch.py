"""Device tensors that last between steps, and the batch of one step. All are contiguous and 16-byte aligned."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from pagemill.kernels.layout import BLOCK_TOKENS, Layout

# In `Batch.token` and `Batch.start`, this asks for the value in the slot's table, which only the device knows.
FROM_SLOT = -1
# The sampler returns this if the logits held a NaN or +inf, or no finite value.
INVALID = -1
# This replaces a sampled token that followed a rejected draft.
REJECTED = -2
# A token's count in `Slots.token_counts` saturates here.
MAX_COUNT = 2**14 - 1
# For each draft, this many logits are recomputed with the model's own output head.
RESCORED = 64


@dataclass(frozen=True)
class Pool:
    """The blocks of KV and state. A byte that a block's owner has not written is arbitrary, and may be NaN."""

    layout: Layout
    # [blocks, items per block] in the pool's dtype. It may have more than 2**31 items.
    data: Tensor

    @cached_property
    def words(self) -> Tensor:
        """The pool, viewed as float32 [blocks, block_words]."""
        return self.data.view(torch.float32)

    @cached_property
    def kv_items(self) -> Tensor:
        """The pool in KV's storage type: bytes for FP8 KV, and otherwise `data` itself."""
        return self.data.view(torch.uint8) if self.layout.fp8_kv else self.data

    @cached_property
    def kv(self) -> Tensor:
        """The pool, viewed as KV: [blocks, kv_layers, 2, kv_heads, 64, head_dim]."""
        shape = (self.layout.kv_layers, 2, self.layout.kv_heads, BLOCK_TOKENS, self.layout.head_dim)
        items = self.data.view(torch.float8_e4m3fn) if self.layout.fp8_kv else self.data
        return items[:, : torch.Size(shape).numel()].unflatten(1, shape)

    @cached_property
    def for_drafter(self) -> "Pool":
        """The same memory, with a block drafter's layout."""
        return Pool(self.layout.for_drafter(), self.data)


@dataclass(frozen=True)
class Slots:
    """Per-request tables on the device, so that a step never waits for the one before. All are int32 unless noted."""

    kv_blocks: Tensor  # [slots, max blocks]. Entries past a sequence's length are stale.
    state_blocks: Tensor  # [slots, layout.state_blocks]
    pieces: Tensor  # [2 (matrix, auxiliary state), state_layers, value_heads]: the offsets in `Layout.pieces`.
    length: Tensor  # [slots]: the number of tokens that are computed and accepted.
    token: Tensor  # [slots]: the last sampled token.
    num_updates: Tensor  # [slots]: the number of entries in the state's update buffer.
    seed: Tensor  # [slots, 2]
    top_k: Tensor  # [slots]. 0 turns top-k off.
    # float32 [slots, 6]: temperature, top_p, min_p, and the presence, frequency and repetition penalties.
    sampling_params: Tensor
    # int16 [slots, vocabulary]: twice a token's count in the output, plus 1 if it is in the prompt.
    # Only the rows of requests with a penalty are read and updated. The other rows are uninitialised.
    token_counts: Tensor


@dataclass(frozen=True)
class Chunk:
    """A host-side copy of one prefill row's fields."""

    slot: int
    offset: int
    count: int
    start: int


@dataclass(frozen=True)
class DraftFields:
    """The batch for one draft position, from `Kernels.begin_draft`. Each field is int32 [rows], one token a row."""

    # This is the token that the draft follows.
    token: Tensor
    position: Tensor
    row: Tensor
    count: Tensor
    # This is `arange(rows)`.
    index: Tensor
    # This is the index, in the step's batch, of the token that the draft follows. It is -1 for padding.
    logits_indices: Tensor


@dataclass(frozen=True)
class Batch:
    """A ragged batch in int32. The first `decode_rows` rows are decode rows, and the rest are prefill rows.

    A CUDA graph replays a batch's shapes with other values, so no launch may depend on a value. Any row may be padding:
    its `count` is 0, its other fields are 0 or stale but in range, and it writes nothing. The real rows' tokens are in
    row order, possibly with gaps. A padding token has `row` -1, token 0 and position 0. Its activations are arbitrary,
    may be NaN, and must not affect a real token.
    """

    decode_rows: int
    token: Tensor  # [tokens]
    position: Tensor  # [tokens]. `begin_step` fills it in.
    row: Tensor  # [tokens]
    slot: Tensor  # [rows]
    offset: Tensor  # [rows]: the index of the row's first token.
    count: Tensor  # [rows]: the number of tokens, which is at most 1 + layout.max_drafts in a decode row.
    start: Tensor  # [rows]: the position of the row's first token, which is at least 1 in a decode row.
    first_sample: Tensor  # [rows]: the index of the row's first sample in the step, or -1 if it samples nothing.
    adapter: Tensor | None = None  # [tokens]: each token's LoRA slot, or -1. It is None if LoRA is off.
    # [tokens]: the same for adapters of the shared expert, its gate, the embedding or the head, and -1 for any other.
    # It is set only if the step has such an adapter.
    extra_adapter: Tensor | None = None
    # This has an entry for each prefill row if `Kernels.needs_eager` is true for the step, and is otherwise empty.
    chunks: tuple[Chunk, ...] = ()
    # float32 [tokens, 2 (cos, sin), pairs]: M-RoPE values that replace the lookup in the rotary table at `position`.
    # It is set only if some sequence in the step has an image.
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
