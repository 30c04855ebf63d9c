"""One choice of one prompt, from its arrival to its end. Only the scheduler's own modules modify a `Sequence`."""

from bisect import bisect_left
from collections import abc
from dataclasses import dataclass, field
from enum import IntEnum, auto
from typing import Any, NamedTuple, final

from pagemill.kernels.layout import BLOCK_TOKENS
from pagemill.scheduler.prefix_cache import Node, block_key


class Status(IntEnum):
    WAITING = auto()
    PREEMPTED = auto()
    PREFILLING = auto()
    DECODING = auto()
    # The sequence keeps its slot, but gets no row until `Scheduler.commit_late` delivers its next token.
    WAITING_FOR_BITMASK = auto()
    # The finished statuses must come last, because `Sequence.finished` compares against the first of them.
    FINISHED_STOPPED = auto()
    FINISHED_LENGTH = auto()
    FINISHED_ERROR = auto()
    FINISHED_ABORTED = auto()


class ImageSpan(NamedTuple):
    """The placeholder tokens that stand for one image in a prompt."""

    start: int
    end: int
    key: bytes  # All image keys have the same length, and only identical images share a key.
    work: tuple[float, ...]  # An image is encoded in pieces, and this holds the gigaflops of each piece.


@dataclass(eq=False, slots=True)
class SharedPrompt:
    """The prompt of a request with n > 1 and its prefix cache keys, stored once for all the choices."""

    tokens: list[int]
    keys: list[bytes] = field(default_factory=list)


@dataclass(eq=False, slots=True)
class SharedTokens(abc.Sequence[int]):
    """Reads like `prompt + output` without copying the prompt. A choice uses it for as long as it is not running."""

    prompt: list[int]
    output: list[int]

    def __len__(self) -> int:
        return len(self.prompt) + len(self.output)

    def __getitem__(self, index: Any) -> Any:
        at, edge = range(len(self))[index], len(self.prompt)
        if isinstance(at, int):
            return self.prompt[at] if at < edge else self.output[at - edge]
        assert at.step == 1
        return self.prompt[at.start : at.stop] + self.output[max(at.start - edge, 0) : max(at.stop - edge, 0)]

    def append(self, token: int) -> None:
        """Appends an output token. A step that was in flight when the choice was preempted can still add a token."""
        self.output.append(token)


@dataclass(slots=True)
class CacheState:
    """What the KV cache manager records about one sequence."""

    keys: list[bytes] = field(default_factory=list)  # The prefix cache keys of the leading blocks are memoised here.
    last_node: Node | None = None  # This is the last block of the block table that is indexed in the prefix cache.
    num_shared_blocks: int = 0  # Another sequence computed this many leading blocks.
    # The recurrent state is to be snapshotted at these positions. Each has a flag that says whether another prompt is
    # known to share it.
    snapshots_due: dict[int, bool] = field(default_factory=dict)


@dataclass(slots=True)
class QueueState:
    """What the request queue and the scheduling policy record about one sequence."""

    # The queue is sorted by these three, lowest first. A promotion can make `priority` differ from the request's own.
    priority: int = 0
    turn: int = 0
    arrival: int = 0
    num_uncached_tokens: int = 0  # This is the result of the last prefix cache lookup, or 0 before the first.
    skipped_steps: int = 0  # Other prompts were scheduled ahead of this one in this many consecutive steps.
    # The sequence named here is computing this one's prefix, up to the given position.
    leader: "tuple[Sequence, int] | None" = None
    times_displaced: int = 0  # The sequence was preempted this often to make room for another request.
    protected_until: int = 0  # A higher priority cannot preempt the sequence until it has this many tokens.
    resume_step: int = -1  # A preempted sequence's tokens are all known once this many steps have been committed.
    recompute_until: int = 0  # The tokens before this position had been computed before a preemption.


@final
@dataclass(eq=False, slots=True)
class Sequence:
    id: int
    tokens: list[int] | SharedTokens  # This holds the prompt, followed by each committed output token.
    max_tokens: int  # With 0, the sequence ends as soon as its prompt has been computed.
    stop_tokens: frozenset[int] = frozenset()
    priority: int = 0
    group: int = 0  # All sequences of one API request share a group.
    salt: str = ""
    hints: tuple[int, ...] = ()  # A later prompt is likely to share this prompt up to one of these positions.
    images: tuple[ImageSpan, ...] = ()
    reads_cache: bool = True  # Prompt logprobs need the logits of every token, so they skip the prefix cache.

    prompt_length: int = 0
    last_position: int = 0  # The last output token has this position. It is sampled, but its KV is never computed.
    status: Status = Status.WAITING
    slot: int = -1  # This is the sequence's row in the device's tables, or -1 if it is not running.
    num_computed_tokens: int = 0  # This includes the steps in flight, and assumes that their drafts are accepted.
    num_cached_tokens: int = 0
    block_table: list[int] = field(default_factory=list)
    state_blocks: list[int] = field(default_factory=list)
    shared_prompt: SharedPrompt | None = None
    cache: CacheState = field(default_factory=CacheState)
    queue: QueueState = field(default_factory=QueueState)

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)
        self.last_position = self.prompt_length + self.max_tokens - 1

    @property
    def finished(self) -> bool:
        return self.status >= Status.FINISHED_STOPPED

    @property
    def was_preempted(self) -> bool:
        return self.queue.resume_step >= 0

    @property
    def protected(self) -> bool:
        return len(self.tokens) < self.queue.protected_until

    def share_prompt(self) -> None:
        """Frees everything that grows with the prompt, so that many waiting choices take little memory."""
        if self.shared_prompt:
            self.tokens = SharedTokens(self.shared_prompt.tokens, self.tokens[self.prompt_length :])
            self.cache.keys = []

    def copy_prompt(self) -> None:
        """Gives a choice that is about to run a plain list of tokens, which is faster to read in each step."""
        if isinstance(self.tokens, SharedTokens):
            self.tokens = self.tokens.prompt + self.tokens.output

    def block_keys(self, count: int) -> list[bytes]:
        """Returns the prefix cache keys of at least the first `count` blocks."""
        keys = self.cache.keys
        if shared := self.shared_prompt:
            common = min(count, self.prompt_length // BLOCK_TOKENS)
            shared.keys += (self.block_key(index) for index in range(len(shared.keys), common))
            keys += shared.keys[len(keys) : common]
        keys += (self.block_key(index) for index in range(len(keys), count))
        return keys

    def block_key(self, index: int) -> bytes:
        """Images share one placeholder token, so a block's key includes the hash of each image that starts in it.

        The byte 0xFF marks an image, because it never occurs in a UTF-8 salt.
        """
        key = block_key(self.tokens, index, self.salt)
        if self.images:
            first = bisect_left(self.images, (index * BLOCK_TOKENS,))
            last = bisect_left(self.images, ((index + 1) * BLOCK_TOKENS,))
            key += b"".join(bytes((0xFF, each.start % BLOCK_TOKENS)) + each.key for each in self.images[first:last])
        return key
