"""What the scheduler is given, and what it hands to the runner for each step."""

from dataclasses import dataclass, field

from pagemill.kernels.layout import BLOCK_TOKENS, Capacity
from pagemill.kernels.sparsity import Sparsity
from pagemill.scheduler.sequence import Sequence


@dataclass(frozen=True, kw_only=True)
class SchedulerConfig(Capacity):
    prefix_caching: bool = True
    chunked_prefill: bool = True
    target_step_seconds: float | None = None  # None derives it from the measured decode step
    deterministic: bool = False
    drafts: str = "off"  # This is "off", "ngram", or the name of a drafter on the device.
    adaptive_drafts: bool = False  # pick each step's depth, zero included; otherwise always draft
    sparsity: Sparsity = field(default_factory=Sparsity)
    image_tokens: int = 0  # of the largest image

    @property
    def kept_image_tokens(self) -> int:
        """Whose embeddings the runner has room for: the longest row, and an image that overhangs each of its ends."""
        return min(self.max_step_tokens + 2 * self.image_tokens, 2 * self.max_length)

    @property
    def encoding_image_tokens(self) -> int:
        """Of images that are half encoded. Small ones may pass the largest."""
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
    the one that the step in flight leaves in the seat. A sequence's first row after it takes a seat is a prefill row.
    """

    sequence: Sequence
    slot: int
    start: int
    count: int
    samples: bool  # a prefill row samples after its last token, a decode row after each
    known: bool = True
    ngram_drafts: tuple[int, ...] = ()  # n-gram drafts; the MTP head's are made on the device


@dataclass(slots=True)
class Encode:
    """`count` pieces of the encoding of one of a sequence's images, from piece `first`."""

    sequence: Sequence
    key: bytes
    first: int
    count: int
    gigaflops: float


@dataclass(slots=True)
class Plan:
    """The runner applies `seated`, `state_edits`, `kv_edits` and `copies`, computes the rows, then applies `saves`.

    Steps reach the device in order, so a block or a seat may be handed on while its last step is still in flight.
    """

    decode: list[Row] = field(default_factory=list)
    prefill: list[Row] = field(default_factory=list)
    admitted: list[Sequence] = field(default_factory=list)  # took a seat for this step, for the first time or again
    # (seat, index in the seat's table, block). No (seat, index) occurs twice in a list.
    state_edits: list[tuple[int, int, int]] = field(default_factory=list)
    kv_edits: list[tuple[int, int, int]] = field(default_factory=list)
    # (source, destination) blocks. A list is copied in parallel: a destination occurs in it once, and not as a source.
    copies: list[tuple[int, int]] = field(default_factory=list)
    saves: list[tuple[int, int]] = field(default_factory=list)
    # Both come before the rows, in this order. A sequence may be seated for its images, and have no row yet.
    dropped_images: list[bytes] = field(default_factory=list)
    encodes: list[Encode] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.decode or self.prefill or self.encodes or self.admitted)
