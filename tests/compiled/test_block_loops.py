"""What the compiler makes of the kernels that read the block format, at the widths of the 27B and the 35B-A3B."""

from dataclasses import replace

import pytest
import torch
from binaries import compile_all, loop_of, uses_tensor_cores, uses_tf32, widest_load
from block_cases import chain_of
from rigs import META

from pagemill.engine.tuning.candidates import gemm_candidates
from pagemill.engine.tuning.selftest.compiling import compile_for, parallel_map, recorded
from pagemill.engine.tuning.selftest.gemms import GemmUse
from pagemill.kernels.triton import TritonKernels
from pagemill.kernels.triton.tuning import for_target
from pagemill.kernels.weights import Experts

WIDTH = 5120


def kernels_for(capability, **changes):
    return TritonKernels(META, tuning=replace(for_target(capability), **changes))


def launches(kernels, parts, tokens, dtype=torch.bfloat16, **named):
    x, matrix = torch.empty(tokens, WIDTH, dtype=dtype), chain_of(dict.fromkeys(parts, 32), WIDTH, dtype)
    return recorded(lambda: kernels.linear(x, matrix, **named))


def assert_sound(kernels):
    assert kernels and [each for each in kernels if not each.fits or each.spilled_bytes or uses_tf32(each)] == []
    assert all(uses_tensor_cores(each) and widest_load(each) == 16 for each in kernels if each.name.endswith("gemm"))


# The other types differ from one of these only in constants.
@pytest.mark.parametrize("name", ["Q8_0", "Q5_1", "Q2_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS", "NVFP4"])
def test_the_decode_loop_prefetches_every_load_and_unpacks_in_registers(name, tmp_path):
    (launch,) = launches(kernels_for(86), [name], 1)
    assert_sound([compile_for(launch, 86)])
    loop = loop_of(launch, 86, tmp_path)
    assert "LDGSTS" in loop and "LDG" not in loop and "STS" not in loop
    weights_per_thread = launch.options["ROWS"] * launch.options["LOOP0"].depth // (32 * launch.options["num_warps"])
    assert len(loop) < 7.5 * weights_per_thread


@pytest.mark.parametrize(("capability", "counts"), [(90, [1, 32, 128]), (86, [16, 64, 2048])])
def test_a_gate_and_an_up_projection_of_different_types(capability, counts):
    """This kernel holds the most values at once, and these are the types with the most to unpack."""
    kernels = kernels_for(capability)
    found = [each for tokens in counts for each in launches(kernels, ["Q6_K", "Q5_K"], tokens, swiglu=True)]
    assert_sound(compile_all(found, capability))


@pytest.mark.parametrize(("capability", "dtype"), [(80, torch.float16), (100, torch.bfloat16), (120, torch.bfloat16)])
def test_the_other_cards(capability, dtype):
    kernels = kernels_for(capability)
    found = launches(kernels, ["NVFP4", "IQ4_XS", "dense"], 1, dtype) + launches(kernels, ["Q5_K"], 128, dtype)
    assert_sound(compile_all(found, capability))


def test_the_largest_candidates_fit_the_smallest_card():
    use, tuning, found = GemmUse(chain_of({"Q8_0": 32}, WIDTH), "plain", 64), for_target(86), []
    for key, gemms, _ in gemm_candidates([use], torch.bfloat16, tuning):
        largest = max(gemms, key=lambda tile: (tile.rows + tile.tokens) * tile.depth * tile.stages)
        found += launches(kernels_for(86, gemms={key: largest}), ["Q8_0"], key[3])
    assert_sound(compile_all(found, 86))


@pytest.mark.parametrize(("capability", "counts"), [(86, [1, 512]), (90, [16, 2048])])
def test_experts(capability, counts):
    stack = Experts(0, 1, range(8), chain_of({"Q4_K": 1024}, 2048), chain_of({"Q6_K": 2048}, 512))

    def call(tokens):
        x, ids = torch.empty(tokens, 2048, dtype=torch.bfloat16), torch.empty(tokens, 9, dtype=torch.int32)
        launches = recorded(lambda: kernels_for(capability).experts(x, ids, ids.float(), (stack,), x))
        return [each for each in launches if each.kernel.fn.__name__ == "_expert_gemm"]

    assert_sound(compile_all([each for tokens in counts for each in call(tokens)], capability))


def test_the_embedding_the_drafts_rescoring_and_float32():
    kernels, head, x = kernels_for(86), chain_of({"Q6_K": 256}, WIDTH), torch.empty(2, WIDTH, dtype=torch.bfloat16)
    found = recorded(lambda: kernels.embed(torch.empty(2, dtype=torch.int32), head, x.dtype))
    found += recorded(lambda: kernels.rescore(x.new_empty(2, 256), x, head))
    assert_sound(parallel_map(lambda each: compile_for(each, 86), found))
    (exact,) = compile_all(launches(kernels, ["Q4_K"], 1, torch.float32), 86)
    assert exact.fits and not uses_tensor_cores(exact)
