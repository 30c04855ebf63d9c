"""One stream of tokens, from its arrival to its end."""

from dataclasses import dataclass, field
from typing import Literal

from pagemill.kernels.layout import BLOCK_TOKENS
from pagemill.scheduler.ngram import Lookup
from pagemill.scheduler.prefix_cache import Node, block_key
from pagemill.scheduler.tokens import SharedPrompt, Shelved

SHELTER_TOKENS = 256  # that a sequence may generate undisturbed, after it has starved or lost its seat again and again

Finish = Literal["stop", "length", "error", "abort"]


@dataclass(eq=False, slots=True)
class Sequence:
    id: int
    tokens: list[int] | Shelved  # the prompt, and then each committed output token; a list while it has a seat
    max_tokens: int  # with 0, the sequence ends when its prompt is computed
    stop_tokens: frozenset[int] = frozenset()
    priority: int = 0
    group: int = 0
    salt: str = ""
    hints: tuple[int, ...] = ()
    reads_cache: bool = True  # False when every prompt token needs its logits
    # The engine sets this when a row's token could not be sampled. It gets no row until `Scheduler.commit_late`.
    awaits_mask: bool = False

    # Kept by the scheduler.
    prompt_length: int = 0
    seat: int = -1  # its row in the device's tables while it runs
    cached_tokens: int = 0
    finish: Finish | None = None

    # Its progress, counting the steps in flight.
    computed: int = 0  # where its next row starts, if every draft in flight is accepted
    prompt_end: int = 0  # where its prefill rows end
    last: int = 0  # the position of the last token that it may sample, which is never computed
    reached: int = 0  # how far it had come when it was preempted
    lookup: Lookup | None = None

    # Its memory.
    blocks: list[int] = field(default_factory=list)  # KV
    state: list[int] = field(default_factory=list)
    inherited: int = 0  # leading blocks that another sequence computed
    tip: Node | None = None  # the last of its blocks that is in the cache
    saves: dict[int, int] = field(default_factory=dict)  # position of a state to save -> other prompts that want it
    keys: list[bytes] = field(default_factory=list)
    shared: SharedPrompt | None = None  # if it is one of several choices

    # Its place in line.
    rank: tuple[int, int, int] = (0, 0, 0)  # priority, turn, arrival
    work: int = 0  # prompt tokens that the cache could not give it, when last looked up; 0 before that
    passed: int = 0  # steps in which others went first
    awaits: "tuple[Sequence, int] | None" = None  # who is computing its prefix, and up to where
    resumes_after: int = -1  # once preempted: the steps that must be committed before all its tokens are known
    losses: int = 0  # of its seat, to another call
    sheltered_until: int = 0  # the length below which no higher priority may take its seat

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)
        self.last = self.prompt_length + self.max_tokens - 1

    @property
    def preempted(self) -> bool:
        return self.resumes_after >= 0

    @property
    def sheltered(self) -> bool:
        return len(self.tokens) < self.sheltered_until

    def shelter(self) -> None:
        """Let it generate some more before a higher priority may take its seat."""
        self.sheltered_until = len(self.tokens) + SHELTER_TOKENS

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
            shared.keys += (block_key(shared.tokens, index, self.salt) for index in range(len(shared.keys), common))
            self.keys += shared.keys[len(self.keys) : common]
        self.keys += (block_key(self.tokens, index, self.salt) for index in range(len(self.keys), count))
        return self.keys
