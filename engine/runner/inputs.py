"""The runner's inputs. They are plain data, so that they can be recorded, or sent to the other ranks.

A step is two messages. `StepInput` starts the forward pass. `Masks` follows, because a mask depends on the previous
step's tokens, which are read only after this step has been launched.
"""

from dataclasses import dataclass, field

import numpy as np

from pagemill.engine.ipc.messages import Image, Sampling

# Logits exist for at most this many samples at a time, which is 254 MB in 16 bits at Qwen3.5's vocabulary.
LOGIT_ROWS = 512

# A row's grammar masks, one for each sample. In a mask, int32 [ceil(vocab_size / 32)], bit t % 32 of word t // 32
# allows token t, and None allows every token. If the list ends early, the row's remaining drafts are rejected. If it is
# empty, the row gets no token, and the runner keeps its logits for a `LateRow`.
RowMasks = list[np.ndarray | None]
# The keys are row indexes. Only a row that has `Extras` can be masked.
Masks = dict[int, RowMasks]


@dataclass(slots=True)
class NewSequence:
    """Assigns a slot to a sequence that is newly admitted, or resumed after preemption."""

    slot: int
    seed: int
    sampling: Sampling
    # These are the prompt and the output so far. They are sent only if the request has a penalty.
    history: tuple[list[int], list[int]] | None = None
    # This is the LoRA slot, or -1 for the base model.
    adapter: int = -1
    # This is true if the adapter changes the shared expert, its gate, the embedding or the head.
    extra_targets: bool = False


@dataclass(slots=True)
class Extras:
    """A row's logit bias and logprobs options."""

    logit_bias: dict[int, float]
    # This is the number of top logprobs, or None for no logprobs.
    logprobs: int | None
    # If there are any, the logprobs of these tokens are returned instead of the top ones.
    logprob_token_ids: list[int] = field(default_factory=list)
    # This has the request's settings if it gets processed logprobs, and is None if it gets raw ones.
    processed: Sampling | None = None


@dataclass(slots=True)
class Scoring:
    """Asks for logprobs of prompt tokens. `targets[i]` is the token after the row's token `first + i`."""

    row: int
    first: int
    targets: list[int]
    top: int


@dataclass(slots=True)
class Encode:
    """Asks the vision tower to encode the next pieces of an image."""

    key: bytes
    pieces: int
    # The pixels are sent only in the step that begins encoding the image.
    image: Image | None


@dataclass(slots=True)
class ImageRows:
    """Maps `count` tokens of a prefill row, from `offset` on, to an image's tokens from `first` on."""

    row: int
    offset: int
    first: int
    count: int
    key: bytes
    # These two are the whole image's size in tokens.
    rows: int
    columns: int


@dataclass(slots=True)
class ImageInput:
    """The runner frees the `dropped` images and runs `encodes` before it computes the rows."""

    dropped: list[bytes] = field(default_factory=list)
    encodes: list[Encode] = field(default_factory=list)
    # For each row of a sequence with images, this is the sum of `Image.shift` over the images that end before the row.
    shifts: dict[int, int] = field(default_factory=dict)
    spans: list[ImageRows] = field(default_factory=list)


@dataclass(slots=True)
class StepInput:
    """The runner applies `admitted`, the edits and `copies`, computes the rows, and then applies `saves`."""

    # These have an entry for each row. Decode rows come first.
    slots: list[int] = field(default_factory=list)
    starts: list[int] = field(default_factory=list)  # This is the position of the row's first token.
    counts: list[int] = field(default_factory=list)  # A decode row's count is one plus its drafts.
    # If true, a decode row samples after each of its tokens, and a prefill row after its last.
    samples: list[bool] = field(default_factory=list)
    # This has each decode row's token. FROM_SLOT means that the token and its position are in the device's tables.
    decode_tokens: list[int] = field(default_factory=list)
    prefill_tokens: list[list[int]] = field(default_factory=list)  # This has each prefill row's tokens.

    ngram_drafts: dict[int, tuple[int, ...]] = field(default_factory=dict)  # The keys are row indexes.
    # This names the drafter that makes the other rows' drafts. With None, the runner uses its first one.
    drafter: str | None = None
    skip_rare: bool = False  # If true, the drafter may leave the vocabulary's `RARE_TOKENS` out.
    reports_drafts: bool = False  # This is true if the engine will call `Launched.drafts`.
    extras: dict[int, Extras] = field(default_factory=dict)  # The keys are row indexes.
    scoring: list[Scoring] = field(default_factory=list)
    images: ImageInput | None = None  # A step that only encodes images has no rows.

    admitted: list[NewSequence] = field(default_factory=list)
    # An edit is (slot, index in its block table, block).
    kv_edits: list[tuple[int, int, int]] = field(default_factory=list)
    state_edits: list[tuple[int, int, int]] = field(default_factory=list)
    # A copy or a save is (source block, destination block).
    copies: list[tuple[int, int]] = field(default_factory=list)
    saves: list[tuple[int, int]] = field(default_factory=list)

    @property
    def decode_rows(self) -> int:
        return len(self.decode_tokens)

    @property
    def device_drafts(self) -> int:
        """The most drafts that a row wants from a drafter on the device."""
        counts = self.counts[: self.decode_rows]
        if self.ngram_drafts:
            counts = [count for row, count in enumerate(counts) if row not in self.ngram_drafts]
        return max(counts, default=1) - 1

    def add_row(self, slot: int, start: int, tokens: list[int], prefill: bool) -> None:
        """Adds a row that samples, for dummy steps. A decode row's tokens after the first only count its drafts."""
        self.slots.append(slot)
        self.starts.append(start)
        self.counts.append(len(tokens))
        self.samples.append(True)
        if prefill:
            self.prefill_tokens.append(tokens)
        else:
            self.decode_tokens.append(tokens[0])


@dataclass(slots=True)
class LateRow:
    """Samples from the logits that were kept because a slot's mask was late. The slot has run no row since."""

    slot: int
    # This is the position of the token that the logits follow.
    position: int
    masks: RowMasks
    extras: Extras
