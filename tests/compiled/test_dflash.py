"""What the compiler makes of a block drafter's own kernel variants, at the 4B's shapes."""

import pytest
from binaries import CAPABILITIES, compile_all, uses_tensor_cores, uses_tf32
from rigs import launches_for

from pagemill.kernels.triton import block_drafts


@pytest.mark.parametrize("capability", CAPABILITIES)
def test_they_compile_and_fit_without_spills(capability):
    launches = launches_for(capability, drafter="dflash", speculation="dflash")
    launches += launches_for(capability, drafter="dflash2", speculation="dflash", kv_cache_dtype="fp8")
    # With `candidates`, small batches take attention's tile for long drafts.
    launches += launches_for(capability, candidates=True, drafter="dflash", speculation="dflash")
    own = [each for each in launches if each.kernel.fn.__module__ == block_drafts.__name__ or is_the_drafters(each)]
    kernels = compile_all(own, capability)
    names = {"begin_block", "convolve", "select", "rotate_and_keep", "attend_splits", "merge_splits"}
    assert {kernel.name for kernel in kernels} == names
    assert [each for each in kernels if not each.fits or uses_tf32(each) or each.spilled_bytes] == []
    assert all(uses_tensor_cores(kernel) for kernel in kernels if kernel.name == "attend_splits")


def is_the_drafters(launch):
    return (launch.options.get("KV_HEADS"), launch.options.get("DIM")) == (8, 128)
