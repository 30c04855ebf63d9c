"""FP8 arithmetic and FP8 KV at the 27B's shape, on every card."""

import re
from dataclasses import replace
from functools import partial

import pytest
import torch
from binaries import CAPABILITIES, loop_of
from rigs import META, launches_for

from pagemill.engine.tuning.candidates import FP8_TILES
from pagemill.engine.tuning.selftest.compiling import compile_for, parallel_map, recorded
from pagemill.kernels.triton.fp8_gemm import fp8_gemm, rounded
from pagemill.kernels.triton.tuning import for_target
from pagemill.kernels.weights import Matrix, MatrixFormat

ATTENTION = ("rotate_and_keep", "attend_splits", "_gather")


def gemms(tile, tuning):
    """DeltaNet's projection and the MLP's `gate_up` have block scales, and its `down` has row scales."""
    found = []
    for rows, columns, block_rows, role in (
        (16384, 5120, 128, ""),
        (34816, 5120, 128, "swiglu"),
        (5120, 17408, 1, "add"),
    ):
        x = torch.empty(600, columns, dtype=torch.bfloat16, device=META)
        scales = torch.empty(rows // block_rows, columns // 128 if block_rows > 1 else 1, device=META)
        matrix = Matrix(x.new_empty(rows, columns, dtype=torch.uint8), MatrixFormat.FP8, scales, block_rows=block_rows)
        matrix = matrix if role else replace(matrix, tail=Matrix(x[:96]))
        add_to = x.new_empty(600, rows) if role == "add" else None
        found += recorded(partial(fp8_gemm, x, matrix, role == "swiglu", add_to, tile, tuning))[1:]
    return found


@pytest.mark.parametrize("capability", [89, 90, 100, 120])
def test_every_tile_multiplies_in_fp8_and_fetches_ahead(capability, tmp_path):
    def check(launch):
        kernel, loop = compile_for(launch, capability), loop_of(launch, capability, tmp_path)
        assert kernel.fits and re.search(r"mma\S*(e4m3|f8f6f4)", kernel.ptx), kernel
        assert "LDGSTS" in loop and "LDL" not in loop, kernel

    tuning = for_target(capability)
    others = [gemms(tile, tuning)[0] for tile in (tuning.fp8_tile(65), *FP8_TILES)]
    parallel_map(check, gemms(tuning.fp8_tile(600), tuning) + others)


@pytest.mark.parametrize("group", [128, 17408])
def test_rounding_the_widest_activations_spills_nothing(group):
    x = torch.empty(600, 17408, dtype=torch.bfloat16, device=META)
    assert not compile_for(recorded(lambda: rounded(x, group, for_target(90)))[0], 90).spilled_bytes


@pytest.mark.parametrize("capability", CAPABILITIES)
def test_fp8_kv_fits_and_is_read_in_whole_vectors(capability, tmp_path):
    def check(launch):
        kernel = compile_for(launch, capability)
        assert kernel.fits, kernel
        if kernel.name == "attend_splits" and kernel.constants["TILE"] <= 32:  # decoding
            loop = loop_of(launch, capability, tmp_path)
            assert "LDGSTS" in loop and "LDL" not in loop and loop.count("LDS") < 32, kernel

    launches = launches_for(capability, candidates=True, shape="27B", kv_cache_dtype="fp8")
    parallel_map(check, [each for each in launches if each.kernel.fn.__name__ in ATTENTION])
