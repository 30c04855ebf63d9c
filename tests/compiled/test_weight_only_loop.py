"""The weight-only GEMM waits only for memory, in each format and with each tile that a start may choose."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from binaries import loop_of, uses_tensor_cores
from rigs import META

from pagemill.engine.tuning.candidates import gemm_candidates
from pagemill.engine.tuning.selftest.cases import copied, make_matrix
from pagemill.engine.tuning.selftest.compiling import compile_for, parallel_map, recorded
from pagemill.engine.tuning.selftest.gemms import GemmUse
from pagemill.kernels.triton.tiles import WeightOnlyTile
from pagemill.kernels.triton.tuning import for_target
from pagemill.kernels.triton.weight_only_gemm import weight_only_gemm
from pagemill.kernels.weights import MatrixFormat

FORMATS = {
    "int8": {"format": MatrixFormat.INT8},
    "int4": {"format": MatrixFormat.INT4},
    "AWQ": {"format": MatrixFormat.INT4, "group": 128, "zeros": True},
    "int4 with zeros": {"format": MatrixFormat.INT4, "zeros": True},
    "int8 by rows": {"format": MatrixFormat.INT8, "group": 2560},
    "FP8": {"format": MatrixFormat.FP8, "group": 128, "block_rows": 128, "tail_rows": 96},
    "FP8 by rows": {"format": MatrixFormat.FP8, "group": 2560},
}


def launches(form, tuning, dtype=torch.bfloat16, **changes):
    """A tall matrix with SwiGLU and a short one, in each range of tokens."""
    small, found = copied(make_matrix(128, 2560, dtype, **form), META), []
    for rows, swiglu in ((18432, True), (2560, False)):
        parts = {name: part for name, part in vars(small).items() if torch.is_tensor(part)}
        matrix = replace(small, **{name: part.new_empty(rows, part.shape[1]) for name, part in parts.items()})
        matrix = replace(matrix, tail=None) if swiglu else matrix
        for _, (tile, *_), _ in gemm_candidates([GemmUse(matrix, "plain", 32)], dtype, tuning):
            assert isinstance(tile, WeightOnlyTile)
            x, tile = torch.empty(tile.tokens, 2560, dtype=dtype, device=META), replace(tile, **changes)
            found += recorded(partial(weight_only_gemm, x, matrix, swiglu, None, tile, tuning))
    return found


@pytest.mark.parametrize("capability", [86, 90])
@pytest.mark.parametrize("form", FORMATS)
def test_the_loop_spills_nothing_and_fetches_every_load_ahead(form, capability, tmp_path):
    def check(launch):
        kernel, loop = compile_for(launch, capability), loop_of(launch, capability, tmp_path)
        assert kernel.fits and uses_tensor_cores(kernel) and not kernel.spilled_bytes, kernel
        # Every load is an asynchronous copy to shared memory.
        assert "LDGSTS" in loop and "LDG" not in loop, kernel
        # A scale and a zero point may pass through shared memory, but no weight may.
        assert loop.count("STS") <= 2, kernel

    parallel_map(check, launches(FORMATS[form], for_target(capability)))


@pytest.mark.parametrize("capability", [80, 100, 120])
def test_the_assembly_compiles_for_the_other_cards(capability):
    for dtype in (torch.bfloat16, torch.float16):
        first = [launches(FORMATS[form], for_target(capability), dtype)[0] for form in ("int8", "AWQ", "FP8")]
        assert all(kernel.fits for kernel in parallel_map(partial(compile_for, capability=capability), first))


def test_a_loop_that_waits_for_its_loads_is_caught(tmp_path):
    assert "LDG" in loop_of(launches(FORMATS["int8"], for_target(90), stages=1)[0], 90, tmp_path)
