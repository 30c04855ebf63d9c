"""Where KV and recurrent state lie in the pool's blocks. Integers only, so that a planner needs no torch.

A KV block is `[kv_layers, 2 (keys, values), kv_heads, 64, head_dim]` in the pool's dtype, or in FP8. That is E4M3
with no scale, and a value beyond its range saturates.

A sequence's state spans `state_blocks` blocks, scattered in the pool. Offsets into the state are in 4-byte
words, and no piece straddles two blocks. Each value head of each DeltaNet layer owns two pieces:

    matrix   state dtype [key dim, value dim]
    side     ring      pool dtype [ring, 3 (query, key, value), dim]      the convolution's inputs, at position % ring
             log       state dtype [log, 2 (key, corrected value), dim]   updates that the matrix does not hold yet
             decays    float32 [log]

The state's dtype is float32 or float16. Arithmetic is in float32 either way, and a float16 value saturates.
A float16 log is [log, dim, 2] instead, since a GPU fetches ahead no less than a word for each thread.

Value heads that share a key head each keep their own copy of its channels, so no two programs touch the same bytes.
With an MTP head one more piece holds the last hidden state, as float32 [hidden].
"""

from dataclasses import dataclass
from functools import cached_property

BLOCK_TOKENS = 64
CONV_WIDTH = 4
ALIGN_WORDS = 16  # pieces start on a cache line
FLOAT16_MAX = 65504.0


@dataclass(frozen=True)
class Capacity:
    """The most that the pool, the block tables and one step hold. The scheduler stays within it."""

    blocks: int  # in the pool, counting block 0, which is never handed out
    state_blocks: int  # for each sequence; 0 for a dense model
    slots: int
    max_length: int  # of a sequence, prompt and output together; one sequence of this length fits the pool
    max_step_tokens: int  # at least `slots`; at least `max_length` when prompts are not chunked
    max_prefill_rows: int = 32
    max_drafts: int = 0  # drafts in one row


@dataclass(frozen=True)
class Layout:
    item_bytes: int  # of the pool's dtype
    kv_layers: int  # counting the MTP head's, which comes last
    kv_heads: int
    head_dim: int
    state_layers: int = 0
    key_heads: int = 0
    value_heads: int = 0
    state_dim: int = 0
    max_drafts: int = 0
    max_updates: int = 0  # entries; at least `max_drafts`
    hidden: int = 0
    state_item_bytes: int = 4  # 2 for a float16 state
    fp8_kv: bool = False

    @property
    def token_bytes(self) -> int:
        """Of KV, in all layers."""
        return self.kv_layers * 2 * self.kv_heads * self.head_dim * (1 if self.fp8_kv else self.item_bytes)

    @cached_property
    def block_bytes(self) -> int:
        kv = BLOCK_TOKENS * self.token_bytes
        return max(kv, 4 * self.matrix_words, 4 * self.aux_words, 4 * _aligned(self.hidden))

    @property
    def block_words(self) -> int:
        return self.block_bytes // 4

    @property
    def conv_len(self) -> int:
        """The convolution's three earlier inputs must survive the drafts that are written after them."""
        return CONV_WIDTH - 1 + self.max_drafts

    @property
    def matrix_words(self) -> int:
        return self.state_dim**2 * self.state_item_bytes // 4

    @property
    def updates_at(self) -> int:
        """Words from the start of a side piece."""
        return self.conv_len * 3 * self.state_dim * self.item_bytes // 4

    @property
    def decays_at(self) -> int:
        return self.updates_at + self.max_updates * 2 * self.state_dim * self.state_item_bytes // 4

    @property
    def aux_words(self) -> int:
        return _aligned(self.decays_at + self.max_updates)

    @cached_property
    def pieces(self) -> tuple[int, ...]:
        """Each piece's offset: `[state_layers, value_heads]` matrices, as many sides, the hidden state, the end."""
        heads = self.state_layers * self.value_heads
        offsets, at = [], 0
        for words in [self.matrix_words] * heads + [self.aux_words] * heads + [_aligned(self.hidden)]:
            if at % self.block_words + words > self.block_words:
                at += -at % self.block_words
            offsets.append(at)
            at += words
        return (*offsets, at)

    @property
    def hidden_at(self) -> int:
        return self.pieces[-2]

    @property
    def state_blocks(self) -> int:
        return -(-self.pieces[-1] // self.block_words)


def _aligned(words: int) -> int:
    return words + -words % ALIGN_WORDS
