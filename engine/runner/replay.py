"""On a CPU, steps of one token replay the decoder's kernel calls, because Python would take a tenth of their time."""

from collections.abc import Callable
from functools import partial
from typing import cast

from torch import Tensor

from pagemill.engine.models.decoder import Decoder
from pagemill.engine.models.layers import ForwardContext
from pagemill.engine.runner.upload import Shape
from pagemill.kernels.cpu import CpuKernels
from pagemill.kernels.interface import Kernels

ONE_TOKEN = Shape(tokens=1, decode_rows=1, prefill_rows=0)


def replayed_decoder(decoder: Decoder, kernels: Kernels) -> Decoder | None:
    """Returns what to call in plain steps of the shape ONE_TOKEN, if anything. A recording cannot hold collectives."""
    if isinstance(kernels, CpuKernels) and decoder.tp_group.shard.size == 1:
        return cast(Decoder, ReplayedDecoder(decoder, kernels))
    return None


class ReplayedDecoder:
    """Records its first call, and replays it from then on. Each result overwrites the one before it."""

    def __init__(self, decoder: Decoder, kernels: CpuKernels) -> None:
        self._decoder, self._kernels = decoder, kernels
        self._replay: Callable[[], tuple[Tensor, list[Tensor]]] | None = None

    def __call__(
        self, step: ForwardContext, embedded: Tensor | None, layers: tuple[int, ...]
    ) -> tuple[Tensor, list[Tensor]]:
        if self._replay:
            return self._replay()
        result, self._replay = self._kernels.record(partial(self._decoder, step, embedded, layers))
        return result
