"""Every GGUF block type keeps its values, bit for bit against the gguf package, and its size."""

import gguf
import numpy as np
import pytest
import torch

from pagemill.engine.errors import StartupError
from pagemill.engine.weights import layout
from pagemill.engine.weights.gguf_blocks import BLOCK_TYPES, block_source, dequantise_blocks
from pagemill.engine.weights.layout import Slice


def random_blocks(name, rows, columns):
    """Returns random bytes, with scales of every size, and the package's values for them."""
    kind = gguf.GGMLQuantizationType[name]
    weights, nbytes = gguf.GGML_QUANT_SIZES[kind]
    raw = np.random.default_rng(0).integers(256, size=(rows, columns // weights * nbytes), dtype=np.uint8)
    halves = raw.view(np.float16)
    raw.view(np.uint16)[~np.isfinite(halves)] ^= 0x4000
    return torch.tensor(raw), torch.tensor(gguf.dequantize(raw, kind))


def loaded(name, raw, tp_slice, stored_columns=None):
    source = block_source(name, lambda rows: raw[rows.start : rows.stop], tp_slice, stored_columns)
    matrix = source.scheme.allocate(tp_slice.height, len(tp_slice.columns), torch.float32, raw.device)
    source.fill(matrix)
    return matrix


@pytest.mark.parametrize("name", BLOCK_TYPES)
def test_values_are_the_packages(name, monkeypatch):
    monkeypatch.setattr(layout, "CPU_SLAB", 1)
    raw, expected = random_blocks(name, 17, 768)
    assert torch.equal(loaded(name, raw, Slice.whole(17, 768)).dense(), expected)
    assert torch.equal(
        dequantise_blocks(name, raw[:1, : BLOCK_TYPES[name].nbytes]), expected[:1, : BLOCK_TYPES[name].weights]
    )


@pytest.mark.parametrize("name", BLOCK_TYPES)
@pytest.mark.parametrize("columns", [range(512, 1024), range(384, 768), range(64, 128), range(288, 384)], ids=str)
def test_a_rank_gets_its_slice_even_within_a_block(name, columns):
    raw, expected = random_blocks(name, 12, 1536)
    matrix = loaded(name, raw, Slice([range(2, 4), range(8, 11)], columns))
    assert torch.equal(matrix.dense(), expected[[2, 3, 8, 9, 10]][:, columns])


@pytest.mark.parametrize("name", BLOCK_TYPES)
@pytest.mark.parametrize("columns", [range(768), range(384, 768)], ids=str)
def test_heads_are_put_back_in_order(name, columns):
    raw, expected = random_blocks(name, 3, 768)
    heads = [range(128 * head, 128 * head + 128) for head in (0, 2, 4, 1, 3, 5)]
    matrix = loaded(name, raw, Slice([range(3)], columns), heads)
    assert torch.equal(matrix.dense(), torch.cat([expected[:, head] for head in heads], 1)[:, columns])


def test_heads_that_are_in_order_already():
    raw, expected = random_blocks("Q4_K", 3, 512)
    assert torch.equal(loaded("Q4_K", raw, Slice.whole(3, 512), [range(128), range(128, 512)]).dense(), expected)


def test_a_slice_within_a_group_is_refused():
    with pytest.raises(StartupError, match="48 columns"):
        loaded("Q4_K", random_blocks("Q4_K", 1, 256)[0], Slice([range(1)], range(48)))


@pytest.mark.parametrize("name", BLOCK_TYPES)
def test_weights_keep_their_size(name):
    """The widths are those of the 35B-A3B's experts, the 0.8B, the 4B and the 27B."""
    kind = BLOCK_TYPES[name]
    for columns in (512, 1024, 2560, 5120, 17408):
        stored, own = columns // kind.weights * kind.nbytes, kind.layout(columns)
        if 8 * stored >= 4 * columns:
            assert own.row_bytes <= 1.06 * stored
        else:
            assert own.bits == 4
    heads = [range(start, start + 128) for start in reversed(range(0, 4096, 128))]
    reordered = block_source(name, None, Slice.whole(1, 4096), heads).scheme.layout
    assert reordered.row_bytes <= 1.03 * kind.layout(4096).row_bytes
