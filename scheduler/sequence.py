"""One stream of tokens, from its arrival to its end.

Any module reads a sequence, but each field is written by one alone, which the comment above it names. The methods here
change only how the tokens are stored, and what is cached from them.
"""

from bisect import bisect_left
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from pagemill.kernels.layout import BLOCK_TOKENS
from pagemill.scheduler.ngram import Lookup
from pagemill.scheduler.prefix_cache import Node, block_key
from pagemill.scheduler.tokens import SharedPrompt, Shelved

Finish = Literal["stop", "length", "error", "abort"]


class Rank(NamedTuple):
    """A place in the queue. Lower goes first."""

    priority: int  # the sequence's own, unless it has been promoted
    turn: int
    arrival: int


class ImageSpan(NamedTuple):
    """The tokens of a prompt that stand for an image."""

    start: int
    end: int
    key: bytes  # of one length, and equal only for equal images
    work: tuple[float, ...]  # the gigaflops of each piece in which it is encoded


@dataclass(eq=False, slots=True)
class Sequence:
    # Written by nobody.
    id: int
    # Written by scheduler.py.
    tokens: list[int] | Shelved  # the prompt, and then each committed output token; a list while it has a seat
    # Written by nobody.
    max_tokens: int  # with 0, the sequence ends when its prompt is computed
    stop_tokens: frozenset[int] = frozenset()
    priority: int = 0
    group: int = 0  # the call that it belongs to
    salt: str = ""
    hints: tuple[int, ...] = ()  # positions from which a later prompt is likely to go on
    images: tuple[ImageSpan, ...] = ()
    reads_cache: bool = True  # False when every prompt token needs its logits
    prompt_length: int = 0
    last: int = 0  # the position of the last token that it may sample, which is never computed

    # Written by scheduler.py.
    awaits_mask: bool = False  # the engine raises it when a token could not be sampled; no row until `commit_late`
    finish: Finish | None = None
    shared: SharedPrompt | None = None  # if it is one of several choices
    reached: int = 0  # how far it had come when it was preempted
    resumes_after: int = -1  # once preempted: the steps that must be committed before all its tokens are known

    # Written by rows.py.
    computed: int = 0  # where its next row starts, if every draft in flight is accepted

    # Written by seating.py.
    slot: int = -1  # its row in the device's tables while it runs
    prompt_end: int = 0  # where its prefill rows end
    blocks: list[int] = field(default_factory=list)  # its block table of KV
    state: list[int] = field(default_factory=list)  # the blocks of its recurrent state
    inherited: int = 0  # leading blocks that another sequence computed
    tip: Node | None = None  # the last of its blocks that is in the cache

    # Written by snapshots.py.
    snapshots_due: dict[int, bool] = field(default_factory=dict)  # by position: whether another prompt wants it

    # Written by waiting.py.
    rank: Rank = Rank(0, 0, 0)  # noqa: RUF009
    sheltered_until: int = 0  # the length below which no higher priority may take its seat

    # Written by ordering.py.
    uncached: int = 0  # while it waits: the tokens that the cache lacked when last asked; 0 before that
    passed: int = 0  # steps in which others went first
    follows: "tuple[Sequence, int] | None" = None  # who is computing its prefix, and up to where

    # Written by admission.py.
    cached_tokens: int = 0
    # Written by fairness.py.
    losses: int = 0  # of its seat, to another call
    # Written by images.py.
    held_images: frozenset[bytes] = frozenset()  # that must stay encoded, for as long as it is in prefill
    # Written by drafts.py.
    lookup: Lookup | None = None
    # Written by sequence.py.
    keys: list[bytes] = field(default_factory=list)  # the cache's, for its leading blocks

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)
        self.last = self.prompt_length + self.max_tokens - 1

    @property
    def preempted(self) -> bool:
        return self.resumes_after >= 0

    @property
    def sheltered(self) -> bool:
        return len(self.tokens) < self.sheltered_until

    def shelve(self) -> None:
        """While a choice waits, it holds nothing that grows with its prompt."""
        if self.shared:
            self.tokens = Shelved(self.shared.tokens, self.tokens[self.prompt_length :])
            self.keys, self.lookup = [], None

    def unshelve(self) -> None:
        if isinstance(self.tokens, Shelved):
            self.tokens = self.tokens.prompt + self.tokens.output

    def block_keys(self, count: int) -> list[bytes]:
        """The cache's keys for at least the first `count` blocks."""
        if shared := self.shared:
            common = min(count, self.prompt_length // BLOCK_TOKENS)
            shared.keys += (self.block_key(index) for index in range(len(shared.keys), common))
            self.keys += shared.keys[len(self.keys) : common]
        self.keys += (self.block_key(index) for index in range(len(self.keys), count))
        return self.keys

    def block_key(self, index: int) -> bytes:
        """All images have the same placeholders, so the block in which one starts names it. No salt holds 0xFF."""
        key = block_key(self.tokens, index, self.salt)
        if self.images:
            first, last = (bisect_left(self.images, (at * BLOCK_TOKENS,)) for at in (index, index + 1))
            key += b"".join(bytes((0xFF, each.start % BLOCK_TOKENS)) + each.key for each in self.images[first:last])
        return key
