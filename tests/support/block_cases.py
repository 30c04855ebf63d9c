"""Matrices in the block format, by the names of the types that they hold."""

import zlib
from dataclasses import replace
from unittest.mock import patch

import torch

from pagemill.engine.tuning.selftest.cases import make_block_matrix, make_matrix
from pagemill.engine.weights import Weights
from pagemill.engine.weights.gguf_blocks import BLOCK_TYPES, block_source
from pagemill.kernels.blocks import nvfp4_layout
from pagemill.kernels.weights import chained

TYPES = [*BLOCK_TYPES, "NVFP4"]


# Unsloth's Q4_K_M of the 27B has about these shares of each type, and mixes them within fused projections.
MIX = ["Q5_K", "IQ4_XS", "Q4_K", "Q5_K", "Q4_K", "IQ4_XS", "Q6_K", "Q5_K", "IQ4_XS", "Q4_K", "Q8_0"]
FIXED = {"embed_tokens": "Q4_K", "lm_head": "Q6_K", "in_proj_a": "Q8_0", "in_proj_b": "Q8_0"}


def type_in_the_mix(module):
    """Experts are as in Unsloth's 35B-A3B."""
    if ".experts." in module:
        return "Q5_K" if module.endswith("down_proj") else "Q4_K"
    if ".shared_expert." in module:
        return "Q8_0"
    return FIXED.get(module.rpartition(".")[2]) or MIX[zlib.crc32(module.encode()) % len(MIX)]


def as_q4_k_m():
    """Makes `--load-format dummy` convert uninitialised blocks of the mix, as it would a file's."""
    plain = Weights.source

    def source(weights, module, rows, columns, tp_slice):
        if module.endswith(("mlp.gate", "shared_expert_gate")):
            return plain(weights, module, rows, columns, tp_slice)
        name = type_in_the_mix(module)
        row_bytes = columns // BLOCK_TYPES[name].weights * BLOCK_TYPES[name].nbytes
        heads = [range(start, start + 128) for start in reversed(range(0, columns, 128))]

        def read(run):
            return torch.empty((len(run), row_bytes), dtype=torch.uint8, device=weights._device)

        found = block_source(name, read, tp_slice, heads if module.endswith("out_proj") else None)
        # Meta tensors have no bytes to convert.
        return replace(found, fill=lambda matrix: None) if weights._device.type == "meta" else found

    return patch.object(Weights, "source", source)


def file_bytes(matrix):
    """Returns what a matrix and its tails take in a GGUF file."""
    total = 0
    for part in matrix.chain:
        own = replace(part.layout, columns=0, block=0)
        (kind,) = [kind for kind in BLOCK_TYPES.values() if replace(kind.one_block, columns=0, block=0) == own]
        total += part.rows * part.columns // kind.weights * kind.nbytes
    return total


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
