"""All that a runner is told: plain data, so that it can be recorded, or sent to several runners.

A step is two messages. `StepInput` starts the forward pass. `Masks` follows, because a mask depends on the tokens of
the step before, which are known only once this one has been launched.
"""

from dataclasses import dataclass, field

import numpy as np

from pagemill.engine.ipc.messages import Image, Sampling

LOGIT_ROWS = 512  # samples whose logits exist at one time: 254 MB in 16 bits, at Qwen3.5's vocabulary

# A row's masks, one for each sample: int32[ceil(vocab_size / 32)], in which bit t % 32 of word t // 32 allows token t.
# None allows all. The list may end early, and the row's drafts from there on are then rejected. With an empty list the
# row gets no token, and the runner keeps its logits for a `LateRow`.
RowMasks = list[np.ndarray | None]
Masks = dict[int, RowMasks]  # by row, for rows that have `Extras`; the others are not masked


@dataclass(slots=True)
class NewSequence:
    """A sequence takes a seat, for the first time or again."""

    slot: int
    seed: int
    sampling: Sampling
    history: tuple[list[int], list[int]] | None = None  # its prompt and its output, if it has a penalty
    adapter: int = -1  # a slot of the model's bank


@dataclass(slots=True)
class Extras:
    """What a row wants beside its token."""

    logit_bias: dict[int, float]
    logprobs: int | None  # how many alternatives


@dataclass(slots=True)
class Scoring:
    """Logprobs of prompt tokens. `targets[i]` follows the row's token `first + i`."""

    row: int
    first: int
    targets: list[int]
    top: int


@dataclass(slots=True)
class Encode:
    """The next pieces of an image's way through the vision tower."""

    key: bytes
    pieces: int
    image: Image | None  # with its first piece


@dataclass(slots=True)
class ImageRows:
    """From `offset` on, `count` tokens of a prefill row are those of an image from `first` on."""

    row: int
    offset: int
    first: int
    count: int
    key: bytes
    rows: int  # of the whole image, in tokens
    columns: int


@dataclass(slots=True)
class ImageInput:
    """The runner forgets `dropped`, and runs `encodes`, before it computes the rows."""

    dropped: list[bytes] = field(default_factory=list)
    encodes: list[Encode] = field(default_factory=list)
    # For each row of a sequence with images: the sum of `Image.shift` over those that end before the row.
    shifts: dict[int, int] = field(default_factory=dict)
    spans: list[ImageRows] = field(default_factory=list)


@dataclass(slots=True)
class StepInput:
    """The runner applies `seated`, the edits and `copies`, computes the rows, and then applies `saves`."""

    # An entry for each row. Decode rows come first.
    slots: list[int] = field(default_factory=list)
    starts: list[int] = field(default_factory=list)  # the first token's position
    counts: list[int] = field(default_factory=list)  # tokens; in a decode row, one and its drafts
    samples: list[bool] = field(default_factory=list)  # after each token of a decode row, or a prefill row's last
    # An entry for each decode row: its token. With FROM_SLOT, the device knows the token and the position.
    decode_tokens: list[int] = field(default_factory=list)
    prefill_tokens: list[list[int]] = field(default_factory=list)  # an entry for each prefill row

    ngram_drafts: dict[int, tuple[int, ...]] = field(default_factory=dict)  # by row; other drafts are the MTP head's
    reports_drafts: bool = False  # `Launched.drafts` will be asked for
    extras: dict[int, Extras] = field(default_factory=dict)  # by row
    scoring: list[Scoring] = field(default_factory=list)
    images: ImageInput | None = None  # a step that has some may have no rows

    admitted: list[NewSequence] = field(default_factory=list)
    kv_edits: list[tuple[int, int, int]] = field(default_factory=list)  # (seat, index in its block table, block)
    state_edits: list[tuple[int, int, int]] = field(default_factory=list)
    copies: list[tuple[int, int]] = field(default_factory=list)  # (source, destination) blocks
    saves: list[tuple[int, int]] = field(default_factory=list)

    @property
    def decode_rows(self) -> int:
        return len(self.decode_tokens)

    def add_row(self, slot: int, start: int, tokens: list[int], prefill: bool) -> None:
        """One that samples. For steps that are made by hand: a decode row's tokens after the first only hold places."""
        for column, value in zip((self.slots, self.starts, self.counts), (slot, start, len(tokens))):
            column.append(value)
        self.samples.append(True)
        self.prefill_tokens += [tokens] * prefill
        self.decode_tokens += tokens[: not prefill]


@dataclass(slots=True)
class LateRow:
    """Samples from the logits that were kept for a seat. No row has run in that seat since."""

    slot: int
    position: int  # of the token that the logits follow
    masks: RowMasks
    extras: Extras
