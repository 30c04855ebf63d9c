"""Matrices in the block format, by the names of the types that they hold."""

from pagemill.engine.tuning.selftest.cases import make_block_matrix, make_matrix
from pagemill.engine.weights.gguf_blocks import BLOCK_TYPES
from pagemill.kernels.blocks import nvfp4_layout
from pagemill.kernels.weights import chained

TYPES = [*BLOCK_TYPES, "NVFP4"]


def layout_of(name, columns):
    return nvfp4_layout(columns) if name == "NVFP4" else BLOCK_TYPES[name].layout(columns)


def chain_of(parts, columns, dtype=None):
    """`parts` maps each type to its rows. The type "dense" is unquantised, in `dtype`."""
    return chained(
        [
            make_matrix(rows, columns, dtype) if name == "dense" else make_block_matrix(rows, layout_of(name, columns))
            for name, rows in parts.items()
        ]
    )
