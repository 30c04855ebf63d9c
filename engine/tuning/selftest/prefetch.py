"""Detects a race in prefetching experts, by comparing a forward pass that prefetches with one that does not."""

from dataclasses import replace

from torch import Tensor

from pagemill.engine.host_weights.prefetch import PREFETCH_TOKENS, staged_stack
from pagemill.engine.model import Model
from pagemill.engine.models.layers import ForwardContext
from pagemill.engine.runner.graphs import capture_briefly
from pagemill.engine.tuning.selftest.cases import RowCase, bulk_case
from pagemill.engine.tuning.selftest.comparison import Errors, compare, worst
from pagemill.kernels.interface import Kernels
from pagemill.kernels.layout import Layout

LAYERS = 4  # With this many layers, each of the two staging buffers is overwritten once.


def prefetch_errors(model: Model, layout: Layout, in_graph: bool, kernels: Kernels) -> Errors:
    blocks = [block for block in model.decoder.blocks if staged_stack(block)][:LAYERS]
    decoder = replace(model.decoder, blocks=blocks)
    case = bulk_case(layout, model.dtype, [], [RowCase(0, PREFETCH_TOKENS)], model.device)
    case.batch.token.remainder_(decoder.embedding.rows)
    step = ForwardContext(kernels, *case.parts)

    def work() -> Tensor:
        return decoder(step)[0]

    wanted = replace(decoder, prefetch=None)(step)[0]
    runs = [work, capture_briefly(model.device, work)] if in_graph else [work]
    return worst([compare(run(), wanted) for run in runs])
