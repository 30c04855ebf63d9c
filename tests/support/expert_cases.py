"""Stacks of experts in each format, for the tests of both kernel sets."""

import torch

from pagemill.engine.tuning.selftest.cases import make_matrix
from pagemill.kernels.weights import Experts, MatrixFormat

ROUTED, TOP_K, WIDTH = 4, 2, 128
FORMATS = {
    "dense": {},
    "int8": {"format": MatrixFormat.INT8},
    "int4": {"format": MatrixFormat.INT4},
    "int4 with zeros": {"format": MatrixFormat.INT4, "group": 64, "zeros": True},
    "FP8 by rows": {"format": MatrixFormat.FP8, "group": 64},
    "FP8 by blocks": {"format": MatrixFormat.FP8, "group": 64, "block_rows": 64},
}


def stacks_of(name, dtype=torch.float32, apart=False):
    """With `apart`, the shared expert has a size and a format of its own."""

    def stack(first, count, slots, inner, **form):
        shapes = (count * 2 * inner, WIDTH), (count * WIDTH, inner)
        return Experts(first, count, slots, *(make_matrix(*shape, dtype, **form) for shape in shapes))

    if not apart:
        return (stack(0, ROUTED + 1, range(TOP_K + 1), 64, **FORMATS[name]),)
    return stack(0, ROUTED, range(TOP_K), 64, **FORMATS[name]), stack(ROUTED, 1, range(TOP_K, TOP_K + 1), 96)
