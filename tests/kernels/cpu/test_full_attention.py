"""The vision tower's attention against the reference."""

import pytest
import torch

from pagemill.kernels.reference import ReferenceKernels


@pytest.mark.parametrize("dtype, tolerance", [(torch.float32, 1e-5), (torch.float16, 1e-5), (torch.bfloat16, 1e-2)])
@pytest.mark.parametrize("length, dim", [(4, 64), (512, 64), (533, 72)])
def test_it_matches_the_reference_however_the_queries_are_cut(kernels, dtype, tolerance, length, dim):
    qkv = torch.randn(3, 3, length, dim, generator=torch.Generator().manual_seed(0))
    qkv[0] *= 3
    qkv, queries = qkv.to(dtype), slice(1, min(length, 70))
    # This fills the scratch memory with NaN.
    kernels.full_attention(torch.full((3, 1, 300, 96), torch.nan, dtype=dtype), slice(0, 300))
    found = kernels.full_attention(qkv, queries)
    torch.testing.assert_close(found, ReferenceKernels().full_attention(qkv.float(), queries), atol=tolerance, rtol=0)
    assert torch.equal(kernels.full_attention(qkv, slice(2, 4)), found[1:3])
