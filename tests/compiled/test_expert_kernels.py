"""What the compiler makes of the router and the experts, at the 35B-A3B's shape."""

from dataclasses import replace

import pytest
import torch
from binaries import CAPABILITIES, compile_all, loop_of, uses_tensor_cores, uses_tf32, widest_load
from rigs import META, rig_of

from pagemill.engine.tuning.selftest.compiling import distinct, recorded
from pagemill.engine.weights.layout import Scheme
from pagemill.kernels.triton import TritonKernels
from pagemill.kernels.triton.token_ranges import LEAST_EXPERT_TOKENS
from pagemill.kernels.triton.tuning import for_target
from pagemill.kernels.weights import MatrixFormat

SCHEMES = {
    "bfloat16": Scheme(),
    "FP8": Scheme(MatrixFormat.FP8, 128, block_rows=128),
    "int8": Scheme(MatrixFormat.INT8, 32),
    "int4": Scheme(MatrixFormat.INT4, 32),
    "AWQ": Scheme(MatrixFormat.INT4, 128, zeros=True),
}


def block_of(name):
    block = rig_of("35B-A3B", layers=4).model.decoder.blocks[1]
    gate_up, down = (SCHEMES[name].allocate(m.rows, m.columns, torch.bfloat16, META) for m in block.matrices)
    return replace(block, stacks=(replace(block.stacks[0], gate_up=gate_up, down=down),))


def launches(block, tuning, counts=LEAST_EXPERT_TOKENS):
    kernels = TritonKernels(META, tuning=tuning)

    def call(tokens):
        x = torch.empty((tokens, block.router.matrix.columns), dtype=torch.bfloat16, device=META)
        kernels.experts(*kernels.route(x, block.router, x.new_empty(tokens, dtype=torch.int32)), block.stacks, x)

    return distinct(recorded(lambda: list(map(call, counts))))


@pytest.mark.parametrize(
    ("name", "capability"),
    [(name, each) for name in SCHEMES for each in CAPABILITIES if each in (86, 90) or name in ("bfloat16", "FP8")],
)
def test_every_variant_fits_and_multiplies_on_the_tensor_cores(name, capability):
    block = block_of(name)
    kernels = compile_all(launches(block, for_target(capability)), capability)
    kernels += compile_all(launches(block, for_target(capability, deterministic=True), [1, 17]), capability)
    assert [kernel for kernel in kernels if not kernel.fits or uses_tf32(kernel)] == []
    gemms = [kernel for kernel in kernels if kernel.name == "expert_gemm"]
    assert len(gemms) >= 12 and all(uses_tensor_cores(kernel) and widest_load(kernel) == 16 for kernel in gemms)
    assert [kernel for kernel in kernels if kernel.spilled_bytes and capability in (86, 90)] == []


@pytest.mark.parametrize("name", SCHEMES)
def test_a_decode_steps_loops_fetch_every_load_ahead(name, tmp_path):
    for each in launches(block_of(name), for_target(90), [1, 16, 256]):
        if each.kernel.fn.__name__ == "_expert_gemm":
            loop = loop_of(each, 90, tmp_path)
            assert "LDGSTS" in loop and "LDG" not in loop, each.options


@pytest.mark.parametrize("capability", CAPABILITIES)
def test_the_copy_from_host_memory_loads_16_bytes_at_a_time(capability):
    block = rig_of("35B-A3B", layers=4, quantization="int4", cpu_offload_gb=2).model.decoder.blocks[-1]
    copies = [each for each in launches(block, for_target(capability), [17]) if "copy" in each.kernel.fn.__name__]
    [kernel] = compile_all(copies, capability)
    assert kernel.fits and not kernel.spilled_bytes and widest_load(kernel) == 16 and "ld.global.b8" not in kernel.ptx
