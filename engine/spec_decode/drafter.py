"""The interface of a drafter that runs on the device. To add one, write a class and list it in `DRAFTERS`."""

from collections.abc import Callable
from typing import Protocol

from torch import Tensor

from pagemill.engine.models.decoder import Decoder
from pagemill.engine.models.layers import Block, ForwardContext, Linear
from pagemill.engine.models.tp_group import TpGroup
from pagemill.engine.spec_decode.mtp import load_mtp
from pagemill.engine.weights.build import Builder
from pagemill.kernels.batch import Batch
from pagemill.kernels.layout import Capacity


class Drafter(Protocol):
    """`observe` and `draft` are captured in CUDA graphs, so they must not read a tensor's values on the host."""

    @property
    def target_layers(self) -> tuple[int, ...]:
        """`observe` gets the residual after each of these numbers of layers. The number 0 means the embeddings."""

    @property
    def blocks(self) -> list[Block]:
        """The self-test covers these decoder blocks along with the model's."""

    def gemms(self, limits: Capacity) -> list[tuple[Linear, str, int]]:
        """Lists the projections outside `blocks` for autotuning, each with its fused operation and its most tokens."""

    def with_group(self, group: TpGroup) -> "Drafter":
        """Returns a copy whose blocks all-reduce their results over `group`."""

    def observe(self, step: ForwardContext, hidden: Tensor, layers: list[Tensor]) -> None:
        """Receives the hidden states that the model has just computed, whether or not the step drafted."""

    def draft(
        self,
        model: Decoder,
        step: ForwardContext,
        rows: int,
        count: int,
        token_count: int,
        with_mrope: Callable[[Batch], Batch] | None,
    ) -> Tensor:
        """Writes up to `count` drafts after the first token of each of the first `rows` rows. Returns `batch.token`.

        Those rows are decode rows or padding. `with_mrope` adds M-RoPE's angles to a batch, if some row has an image.
        """


DRAFTERS: dict[str, Callable[[Builder], Drafter]] = {"mtp": load_mtp}


def run_model(model: Decoder, drafter: Drafter | None, step: ForwardContext, embedded: Tensor | None = None) -> Tensor:
    """Runs the forward pass, and passes its hidden states to the drafter."""
    if drafter is None:
        return model(step, embedded)[0]
    hidden, layers = model(step, embedded, drafter.target_layers)
    drafter.observe(step, hidden, layers)
    return hidden
