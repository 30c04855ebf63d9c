"""What the compiler makes of the adapters' kernels, at the 4B's shapes and, for one target, the 35B-A3B's."""

import pytest
from binaries import uses_tensor_cores, uses_tf32
from rigs import launches_for

from pagemill.engine.check.cli import TARGETS
from pagemill.engine.tuning.selftest.compiling import compile_for, parallel_map
from pagemill.kernels.triton import lora


@pytest.mark.parametrize("capability", [int(target.removeprefix("sm_")) for target in TARGETS])
def test_they_compile_fit_and_use_the_tensor_cores(capability):
    rank = 64 if capability == 90 else 16
    launches = launches_for(capability, enable_lora=True, max_lora_rank=rank)
    if capability == 90:
        launches += launches_for(capability, shape="35B-A3B", enable_lora=True, max_lora_rank=16)
    own = [each for each in launches if each.kernel.fn.__module__ == lora.__name__]
    kernels = parallel_map(lambda each: compile_for(each, capability), own)
    assert {kernel.name for kernel in kernels} == {"shrink", "expand"}
    assert [
        each
        for each in kernels
        if not each.fits or uses_tf32(each) or each.spilled_bytes or not uses_tensor_cores(each)
    ] == []
