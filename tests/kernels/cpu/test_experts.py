from dataclasses import replace

import pytest
import torch
from expert_cases import FORMATS, ROUTED, TOP_K, WIDTH, stacks_of

from pagemill.engine.tuning.selftest.cases import copied, make_block_matrix, noise
from pagemill.engine.tuning.selftest.expert_tests import clear_choices, make_router, make_routing
from pagemill.engine.weights.gguf_blocks import BLOCK_TYPES
from pagemill.kernels.reference import ReferenceKernels
from pagemill.kernels.weights import Experts, chained


def packed(kernels, stacks):
    return tuple(replace(s, gate_up=kernels.pack(s.gate_up), down=kernels.pack(s.down)) for s in copied(stacks))


def expert_by_expert(kernels, x, ids, weights, stacks):
    """Computes each expert with the backend's own `linear`, which quantises activations in the same way."""
    total = torch.zeros_like(x)
    for stack in stacks:
        for expert in range(stack.first, stack.first + stack.count):
            gate_up, down = (kernels.pack(copied(matrix)) for matrix in stack.matrices(expert))
            share = (weights * (ids == expert)).sum(1, keepdim=True)
            total += share * kernels.linear(kernels.linear(x, gate_up, swiglu=True), down)
    return total


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(("dtype", "apart"), [(torch.float32, False), (torch.bfloat16, True)])
def test_experts_match_their_separate_gemms(kernels, name, dtype, apart):
    stacks = stacks_of(name, dtype, apart)
    for tokens in (2, 9, 120):
        x, routing = noise(tokens, WIDTH), make_routing(tokens, ROUTED, TOP_K, tokens)
        found = kernels.experts(x, *routing, packed(kernels, stacks), x.flip(1))
        torch.testing.assert_close(found, x.flip(1) + expert_by_expert(kernels, x, *routing, stacks))
        if "int" not in name and not apart:
            torch.testing.assert_close(found, ReferenceKernels().experts(x, *routing, stacks, x.flip(1)))


@pytest.mark.parametrize("inputs", [["Q4_K"], ["Q4_K", "IQ4_XS"]], ids=["fused", "gate and up differ"])
def test_experts_in_the_block_format(kernels, inputs):
    count, inner = ROUTED + 1, 64
    gate_up = [make_block_matrix(count * 2 * inner // len(inputs), BLOCK_TYPES[name].layout(WIDTH)) for name in inputs]
    down = make_block_matrix(count * WIDTH, BLOCK_TYPES["Q6_K"].layout(inner))
    stacks = (Experts(0, count, range(TOP_K + 1), chained(gate_up), down),)
    x, routing = noise(30, WIDTH), make_routing(30, ROUTED, TOP_K, 30)
    found = kernels.experts(x, *routing, packed(kernels, stacks), torch.zeros_like(x))
    torch.testing.assert_close(found, expert_by_expert(kernels, x, *routing, stacks))


def test_a_tokens_bits_do_not_depend_on_its_batch(kernels):
    stacks, tokens = packed(kernels, stacks_of("int4")), 1100
    x, (ids, weights) = noise(tokens, WIDTH), make_routing(tokens, ROUTED, TOP_K, tokens)
    together = kernels.experts(x, ids, weights, stacks, x.clone())
    for part in (slice(0, 1), slice(5, 8), slice(1020, 1100)):
        assert torch.equal(kernels.experts(x[part], ids[part], weights[part], stacks, x[part].clone()), together[part])


def test_routing_matches_the_reference_with_ties_padding_and_nan(kernels):
    router = make_router(70, 8, WIDTH, torch.float32)
    x = clear_choices(router, torch.float32)
    x[1], x[2] = 0, torch.nan
    rows, fast = (
        torch.arange(len(x), dtype=torch.int32) % 5,
        replace(router, matrix=kernels.pack(copied(router.matrix))),
    )
    rows[3] = -1
    found, wanted = kernels.route(x, fast, rows), ReferenceKernels().route(x, router, rows)
    torch.testing.assert_close(found, wanted, equal_nan=True)
    assert found[1][1].tolist() == found[1][2].tolist() == [*range(8), 70] and set(found[1][3].tolist()) == {-1}


def test_activations_of_another_width_are_refused(kernels):
    stacks, x = packed(kernels, stacks_of("dense")), noise(2, WIDTH // 2)
    with pytest.raises(ValueError, match="do not fit"):
        kernels.experts(x, *make_routing(2, ROUTED, TOP_K, 2), stacks, x)
