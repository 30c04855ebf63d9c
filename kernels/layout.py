"""The layout of KV and recurrent state in the pool's blocks. It imports no torch, so that the planner can use it.

A KV block is `[kv_layers, 2 (keys, values), kv_heads, 64, head_dim]` in the pool's dtype, or in FP8. FP8 KV is E4M3
with no scale, and saturates.

A sequence's state spans `state_blocks` blocks, scattered in the pool. Offsets into the state are in 4-byte
words, and no piece straddles two blocks. Each value head of each DeltaNet layer owns two pieces:

    matrix     state dtype [key dim, value dim]
    auxiliary  conv state     pool dtype [conv_len, 3 (query, key, value), dim]
               update buffer  state dtype [buffer_len, 2 (key, corrected value), dim]
               decays         float32 [buffer_len]

The conv state holds the convolution's recent inputs, at index `position % conv_len`. The update buffer holds the
updates that have not been applied to the matrix yet.

The state's dtype is float32 or float16. Arithmetic is in float32 either way, and a float16 value saturates.
A float16 update buffer is [buffer_len, dim, 2] instead, because a GPU thread prefetches at least a 4-byte word.

Value heads that share a key head each keep their own copy of its channels, so no two programs touch the same bytes.
With an MTP head, one more piece holds the last hidden state, as float32 [hidden].

A block drafter has heads of its own, and sees a block as an array of pages. A page is one of its layers' KV for 64
tokens. Its full layers have the pages after the target's KV, in each KV block. Its sliding layers need only the last
tokens, so their pages form a ring, `[ring pages, sliding layers]`, which fills the last of the state's blocks.
"""

from dataclasses import dataclass, replace
from functools import cache, cached_property

BLOCK_TOKENS = 64
CONV_WIDTH = 4
# Each separately stored part of a recurrent state starts on a cache line.
ALIGN_WORDS = 16
FLOAT16_MAX = 65504.0


@dataclass(frozen=True)
class Capacity:
    """The limits of the pool, the block tables and one step. The scheduler stays within them."""

    blocks: int  # This includes block 0, which is never allocated.
    state_blocks: int  # Each sequence's state takes this many blocks. It is 0 without DeltaNet layers.
    slots: int
    max_length: int  # This limits prompt plus output. One sequence of this length fits in the pool.
    max_step_tokens: int  # This is at least `slots`, and at least `max_length` if prefill is not chunked.
    max_prefill_rows: int = 32
    max_drafts: int = 0  # One row has at most this many draft tokens.


@dataclass(frozen=True)
class DraftKv:
    """The shape of a block drafter's KV."""

    kv_heads: int
    head_dim: int
    full_layers: int
    sliding_layers: int
    window: int


@dataclass(frozen=True)
class Ring:
    """A sliding layer's KV. Position `p` is in page `first + p // 64 % pages * stride` of its sequence's state."""

    window: int  # A query sees no key that is this many positions before it, or more.
    first: int
    pages: int
    stride: int
    block_pages: int  # A block holds this many pages.


@dataclass(frozen=True)
class Layout:
    item_bytes: int  # This is the item size of the pool's dtype.
    kv_layers: int  # This includes the MTP head's layer, which comes last.
    kv_heads: int
    head_dim: int
    state_layers: int = 0
    key_heads: int = 0
    value_heads: int = 0
    state_dim: int = 0
    max_drafts: int = 0
    # A decode row writes the matrix back if its tokens would take the update buffer past this many entries.
    max_updates: int = 0
    hidden: int = 0  # This is the size of the hidden state that is kept for a drafter, or 0.
    state_item_bytes: int = 4  # This is 2 for a float16 state.
    fp8_kv: bool = False
    draft_kv: DraftKv | None = None
    least_block_bytes: int = 0

    @property
    def kv_item_bytes(self) -> int:
        return 1 if self.fp8_kv else self.item_bytes

    @property
    def token_bytes(self) -> int:
        """The bytes of one token's KV, over all layers except a block drafter's."""
        return self.kv_layers * 2 * self.kv_heads * self.head_dim * self.kv_item_bytes

    @cached_property
    def block_bytes(self) -> int:
        kv = BLOCK_TOKENS * self.token_bytes
        if self.draft_kv:
            pages = self.draft_page(self.draft_kv.full_layers) if self.draft_kv.full_layers else 1
            kv = max(kv, pages * self._page_bytes)
        return max(kv, 4 * self.matrix_words, 4 * self.aux_words, 4 * _aligned(self.hidden), self.least_block_bytes)

    @property
    def block_words(self) -> int:
        return self.block_bytes // 4

    @property
    def conv_len(self) -> int:
        """The conv state's length. The last three inputs must not be overwritten by drafts that may be rejected."""
        return CONV_WIDTH - 1 + self.max_drafts

    @property
    def buffer_len(self) -> int:
        """The update buffer's length. A row that writes the matrix back leaves its drafts in the buffer."""
        return max(self.max_updates, self.max_drafts)

    @property
    def matrix_words(self) -> int:
        return self.state_dim**2 * self.state_item_bytes // 4

    @property
    def updates_at(self) -> int:
        """The update buffer's offset within a value head's auxiliary state, in 4-byte words."""
        return self.conv_len * 3 * self.state_dim * self.item_bytes // 4

    @property
    def decays_at(self) -> int:
        return self.updates_at + self.buffer_len * 2 * self.state_dim * self.state_item_bytes // 4

    @property
    def aux_words(self) -> int:
        return _aligned(self.decays_at + self.buffer_len)

    @cached_property
    def pieces(self) -> tuple[int, ...]:
        """The word offsets of all matrices, all auxiliary pieces, the hidden state and the state's end, in that order.

        The matrices and the auxiliary pieces are each ordered as `[state_layers, value_heads]`.
        """
        heads = self.state_layers * self.value_heads
        return _packed(heads, self.matrix_words, self.aux_words, _aligned(self.hidden), self.block_words)

    @property
    def hidden_at(self) -> int:
        return self.pieces[-2]

    @cached_property
    def state_blocks(self) -> int:
        return self._blocks_before_ring + self.ring_blocks

    @property
    def ring_blocks(self) -> int:
        if not self.draft_kv:
            return 0
        ring = self.draft_ring(0)
        return -(-ring.pages * ring.stride // ring.block_pages)

    def draft_page(self, layer: int) -> int:
        """Returns the page of one of the drafter's full layers, in a KV block."""
        return -(-BLOCK_TOKENS * self.token_bytes // self._page_bytes) + layer

    def draft_ring(self, layer: int) -> Ring:
        """Returns the ring of one of the drafter's sliding layers. Rejected drafts must not overwrite its window."""
        assert self.draft_kv
        window, block_pages = self.draft_kv.window, self.block_bytes // self._page_bytes
        pages = -(-(window + self.max_drafts) // BLOCK_TOKENS)
        first = self._blocks_before_ring * block_pages + layer
        return Ring(window, first, pages, self.draft_kv.sliding_layers, block_pages)

    def for_drafter(self) -> "Layout":
        """Returns the same blocks as the drafter sees them: with its own heads, and a layer for each page."""
        assert self.draft_kv
        return replace(
            self,
            kv_layers=self.block_bytes // self._page_bytes,
            kv_heads=self.draft_kv.kv_heads,
            head_dim=self.draft_kv.head_dim,
            draft_kv=replace(self.draft_kv, full_layers=0),
            least_block_bytes=self.block_bytes,
        )

    @property
    def _page_bytes(self) -> int:
        assert self.draft_kv
        return 2 * self.draft_kv.kv_heads * BLOCK_TOKENS * self.draft_kv.head_dim * self.kv_item_bytes

    @property
    def _blocks_before_ring(self) -> int:
        return -(-self.pieces[-1] // self.block_words)


@cache
def _packed(heads: int, matrix_words: int, aux_words: int, hidden_words: int, block_words: int) -> tuple[int, ...]:
    """Computes `Layout.pieces`. It is cached, because fitting a model to a GPU builds the same layout many times."""
    offsets, at = [], 0
    for words in [matrix_words] * heads + [aux_words] * heads + [hidden_words]:
        if at % block_words + words > block_words:
            at += -at % block_words
        offsets.append(at)
        at += words
    return (*offsets, at)


def _aligned(words: int) -> int:
    return words + -words % ALIGN_WORDS
