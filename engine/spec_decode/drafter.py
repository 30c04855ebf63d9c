"""The interface of a drafter that runs on the device. To add one, write a class and list it in `DRAFTERS`."""

from collections.abc import Callable, Collection
from typing import Protocol

from torch import Tensor

from pagemill.engine.models.decoder import Decoder
from pagemill.engine.models.drafter_spec import DrafterSpec
from pagemill.engine.models.layers import Block, ForwardContext, Linear
from pagemill.engine.models.tp_group import TpGroup
from pagemill.engine.spec_decode.dflash_loading import load_dflash
from pagemill.engine.spec_decode.draft_pass import DraftPass
from pagemill.engine.spec_decode.mtp import load_mtp
from pagemill.engine.weights.build import Builder
from pagemill.kernels.layout import Capacity


class Drafter(Protocol):
    """`observe` and `draft` are captured in CUDA graphs, so they must not read a tensor's values on the host."""

    @property
    def whole_block(self) -> bool:
        """Whether one pass makes all of a row's drafts. Otherwise a step runs a pass for each draft."""

    @property
    def target_layers(self) -> tuple[int, ...]:
        """`observe` gets the residual after each of these numbers of layers, in this order. 0 means the embeddings."""

    @property
    def blocks(self) -> list[Block]:
        """The self-test covers these decoder blocks along with the model's."""

    def gemms(self, limits: Capacity) -> list[tuple[Linear, str, int]]:
        """Lists the projections outside `blocks` for autotuning, each with its fused operation and its most tokens."""

    def with_group(self, group: TpGroup) -> "Drafter":
        """Returns a copy whose blocks all-reduce their results over `group`."""

    def observe(self, step: ForwardContext, hidden: Tensor, layers: list[Tensor]) -> None:
        """Receives the hidden states that the model has just computed, in every step, whoever drafted for it.

        They cover all of the step's tokens, including prompts, padding and drafts that will be rejected.
        Other drafters get the same tensors, so they must not be modified.
        """

    def draft(self, model: Decoder, step: ForwardContext, draft_pass: DraftPass) -> Tensor:
        """Runs one pass, writes its drafts to `batch.token`, and returns that tensor.

        A decode row wants `count - 1` drafts after its first token. No other token may be written, except the batch's
        last. A row's `count` is 1 here if its drafts come from elsewhere.
        """


# A loader gets the target's builder, and what --draft-model named.
DRAFTERS: dict[str, Callable[[Builder, DrafterSpec | None], Drafter]] = {
    "mtp": lambda builder, _: load_mtp(builder),
    "dflash": load_dflash,
}


def run_model(
    model: Decoder, drafters: Collection[Drafter], step: ForwardContext, embedded: Tensor | None = None
) -> Tensor:
    """Runs the forward pass, and passes its hidden states to every drafter."""
    wanted = tuple(sorted({layer for drafter in drafters for layer in drafter.target_layers}))
    hidden, kept = model(step, embedded, wanted)
    for drafter in drafters:
        drafter.observe(step, hidden, [kept[wanted.index(layer)] for layer in drafter.target_layers])
    return hidden
