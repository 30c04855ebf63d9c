"""The scheduler's interface: its configuration, the plan that it makes for each step, and its statistics."""

from dataclasses import dataclass, field
from typing import NamedTuple

from pagemill.kernels.layout import BLOCK_TOKENS, Capacity
from pagemill.kernels.sparsity import Sparsity
from pagemill.scheduler.sequence import Sequence

NGRAM = "ngram"


class DraftSource(NamedTuple):
    """A source of draft tokens: n-gram lookup, or a drafter on the device."""

    name: str
    max_drafts: int
    # A block drafter makes all of a row's drafts in one pass. Any other drafter takes a pass for each draft.
    whole_block: bool = False


@dataclass(frozen=True, kw_only=True)
class SchedulerConfig(Capacity):
    prefix_caching: bool = True
    chunked_prefill: bool = True
    target_step_seconds: float | None = None  # With None, the target follows the measured decode step time.
    deterministic: bool = False
    draft_sources: tuple[DraftSource, ...] = ()
    # If True, each step chooses its source and its number of draft tokens, which may be zero.
    adaptive_drafts: bool = False
    sparsity: Sparsity = field(default_factory=Sparsity)
    image_tokens: int = 0  # The largest image has this many tokens.

    @property
    def kept_image_tokens(self) -> int:
        """The encoder cache holds the embeddings of the longest chunk, plus an image that overhangs each end."""
        return min(self.max_step_tokens + 2 * self.image_tokens, 2 * self.max_length)

    @property
    def encoding_image_tokens(self) -> int:
        """This limits the partly encoded images. It leaves room for small images to overtake the largest."""
        return self.image_tokens + self.image_tokens // 4

    def __post_init__(self) -> None:
        if self.deterministic and self.max_step_tokens < min(BLOCK_TOKENS, self.max_length):
            raise ValueError(f"A deterministic step needs room for {BLOCK_TOKENS} tokens, not {self.max_step_tokens}.")


@dataclass(slots=True)
class Row:
    """One sequence's share of a step: `count` tokens from position `start`.

    A prefill row computes `sequence.tokens[start : start + count]`, and from position 0 starts with an empty state.

    A decode row computes one token and `count - 1` drafts. The device knows its true position, and `start`
    assumes that every draft in flight is accepted. Its token is `sequence.tokens[start]` if `known`, and otherwise
    the one that the step in flight leaves in the slot. A sequence's first row after an admission is a prefill row,
    unless it was preempted while decoding and has got its live state back.
    """

    sequence: Sequence
    slot: int
    start: int
    count: int
    samples: bool  # A prefill row samples after its last token, and a decode row after each token.
    known: bool = True
    ngram_drafts: tuple[int, ...] = ()  # This is empty when the drafts are made on the device.


@dataclass(slots=True)
class Encode:
    """Runs the vision encoder on one of a sequence's images, for `count` pieces from piece `first`."""

    sequence: Sequence
    key: bytes
    first: int
    count: int
    gigaflops: float


@dataclass(slots=True)
class Plan:
    """The work of one step, like vLLM's `SchedulerOutput`.

    The runner applies `admitted`, `state_edits`, `kv_edits` and `copies`, computes the rows, and then applies `saves`.
    Steps reach the device in order, so a block or a slot may be reused while its last step is still in flight.
    """

    decode: list[Row] = field(default_factory=list)
    prefill: list[Row] = field(default_factory=list)
    drafter: DraftSource | None = None  # This makes the drafts of the rows that have no n-gram drafts.
    admitted: list[Sequence] = field(default_factory=list)  # These are new, or resume after a preemption.
    # An edit is (slot, index in the slot's table, block). No (slot, index) occurs twice in a list.
    state_edits: list[tuple[int, int, int]] = field(default_factory=list)
    kv_edits: list[tuple[int, int, int]] = field(default_factory=list)
    # A copy is (source block, destination block). A list is copied in parallel, so each destination occurs in it once,
    # and never as a source.
    copies: list[tuple[int, int]] = field(default_factory=list)
    saves: list[tuple[int, int]] = field(default_factory=list)
    # The runner frees these images, and runs these encodes, before it computes the rows. A sequence may be admitted
    # only to encode its images, with no row yet.
    dropped_images: list[bytes] = field(default_factory=list)
    encodes: list[Encode] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.decode or self.prefill or self.encodes or self.admitted)


@dataclass(slots=True)
class EngineStats:
    """The engine's statistics after a step. The scheduler keeps most of them, and the engine adds the rest."""

    # These are gauges.
    running: int = 0
    waiting: int = 0
    kv_blocks: int = 0  # Unfinished sequences hold these blocks.
    state_blocks: int = 0
    cached_blocks: int = 0  # Only the prefix cache holds these blocks.
    longest_step_seconds: float = 0.0  # The cost model predicts this for the largest step that could run now.
    adapter_stall_seconds: float = 0.0  # The loading of an adapter has made no progress for this long.
    host_bytes: int = 0  # The host tier holds this much.
    disk_bytes: int = 0  # The disk tier's folder holds this much, for all ranks and servers.
    pending_transfers: int = 0  # These copies to and from the tiers are under way or queued.

    # These count up from the engine's start.
    steps: int = 0
    step_seconds: float = 0.0
    bytes_moved: int = 0  # This is computed from the weights, state and KV that the steps had to touch.
    computed_tokens: int = 0  # Draft tokens are not included.
    prefilled_tokens: int = 0  # These are the computed tokens that were in prefill chunks.
    recomputed_tokens: int = 0  # These were computed again after a preemption.
    preemptions: int = 0
    prefix_queries: int = 0  # Prefix cache queries and hits are counted in tokens.
    prefix_hits: int = 0
    host_hits: int = 0  # These tokens of `prefix_hits` were loaded from the host tier alone.
    disk_hits: int = 0  # These were loaded wholly or partly from the disk tier.
    host_loaded_bytes: int = 0
    host_stored_bytes: int = 0
    disk_loaded_bytes: int = 0
    disk_stored_bytes: int = 0
    drafts: int = 0
    draft_tokens: int = 0
    accepted_tokens: int = 0
    accepted_by_position: list[int] = field(default_factory=list)  # The first entry counts each row's first draft.
    encoded_images: int = 0
    encoded_pieces: int = 0  # The vision encoder works on an image in pieces, which may be spread over steps.
    late_masks: int = 0  # These rows were sampled after their step, because their bitmask was late.
    # This counts the times that nothing could run until a grammar had compiled or produced a bitmask.
    grammar_waits: int = 0

    @property
    def copied_bytes(self) -> int:
        return self.host_loaded_bytes + self.host_stored_bytes + self.disk_loaded_bytes + self.disk_stored_bytes
