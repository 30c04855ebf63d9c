"""Every family, through the whole engine, against transformers."""

import pytest
from checkpoints import KINDS
from engines import assert_greedy, engine_for, finish, prompt_of, request_for


@pytest.mark.parametrize("kernels", ["torch", "cpu"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_ragged_batch_matches_transformers(kind, kernels):
    engine = engine_for(kind, kernels=kernels, max_num_batched_tokens=100)
    requests = [request_for(prompt_of(length), 6) for length in (1, 2, 3, 63, 64, 130)] + [request_for([7] * 70, 3)]
    for request, reply in zip(requests, finish(engine, requests)):
        assert_greedy(kind, request, reply, tolerance=2e-4)


@pytest.mark.parametrize("kind, speculation", [("hybrid", "mtp"), ("llama", "off")])
def test_the_triton_kernels_serve_a_mixed_batch(kind, speculation):
    engine = engine_for(kind, overlaps=True, kernels="triton", speculation=speculation, max_num_batched_tokens=48)
    requests = [request_for(prompt_of(length), 4) for length in (1, 67)]
    for request, reply in zip(requests, finish(engine, requests)):
        assert_greedy(kind, request, reply)
