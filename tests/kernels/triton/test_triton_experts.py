import pytest
import torch
from expert_cases import FORMATS, ROUTED, TOP_K, WIDTH, stacks_of

from pagemill.engine.tuning.selftest.cases import make_matrix, noise
from pagemill.engine.tuning.selftest.comparison import LIMITS, compare
from pagemill.engine.tuning.selftest.expert_tests import clear_choices, make_router, make_routing
from pagemill.engine.tuning.selftest.rounding import RoundingReference
from pagemill.kernels.reference import ReferenceKernels
from pagemill.kernels.triton import TritonKernels, routing
from pagemill.kernels.triton.interpreter import interpret
from pagemill.kernels.triton.launch import intercepted
from pagemill.kernels.weights import Experts, MatrixFormat

CPU, REFERENCE = torch.device("cpu"), ReferenceKernels()
KERNELS = TritonKernels(CPU)
BY_TOKEN = "_add_experts", "_round_to_fp8"


@pytest.fixture(autouse=True)
def fresh_memory_is_garbage():
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


def run(kernels, stacks, x, ids, weights, order=iter):
    """Padding holds NaN, and gets no programs of its own here, since each would take the interpreter's time."""

    def launch(each):
        grid = (int((ids[:, 0] >= 0).sum()), 1) if each.kernel.fn.__name__ in BY_TOKEN else each.grid
        interpret(each.kernel, grid, each.args, each.options, order)

    with intercepted(launch):
        return kernels.experts(x, ids, weights, stacks, torch.zeros_like(x))


def case(tokens, real, dtype, width=WIDTH):
    x, (ids, weights) = noise(tokens, width, dtype=dtype), make_routing(8 * tokens, ROUTED, TOP_K, 8 * tokens)
    ids, weights = ids[ids[:, 0] >= 0][:tokens], weights[:tokens]
    x[real:], ids[real:] = torch.nan, -1
    return x, ids, weights


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(("tokens", "real"), [(1, 1), (17, 17), (513, 3)], ids=["alone", "grouped", "wide tiles"])
def test_each_format_matches_the_reference(name, tokens, real):
    dtype = torch.float16 if "zeros" in name else torch.bfloat16
    stacks, inputs = stacks_of(name, dtype, apart="int4" in name), case(tokens, real, dtype)
    assert compare(run(KERNELS, stacks, *inputs), run(REFERENCE, stacks, *inputs)).within(LIMITS[dtype])


@pytest.mark.parametrize(("block_rows", "inner", "tokens"), [(128, 128, 513), (1, 96, 1537)])
def test_many_tokens_take_fp8_arithmetic(block_rows, inner, tokens):
    def matrix(rows, columns):
        group = 128 if block_rows > 1 else columns
        return make_matrix((ROUTED + 1) * rows, columns, torch.bfloat16, MatrixFormat.FP8, group, block_rows=block_rows)

    stacks = (Experts(0, ROUTED + 1, range(TOP_K + 1), matrix(2 * inner, 256), matrix(256, inner)),)
    inputs, limits = case(tokens, 3, torch.bfloat16, 256), LIMITS[torch.bfloat16]
    found = run(KERNELS, stacks, *inputs)
    assert compare(found, run(RoundingReference(KERNELS.tuning), stacks, *inputs)).within(limits)
    assert limits.rms < compare(found, run(REFERENCE, stacks, *inputs)).rms < 0.06


def test_a_deterministic_tokens_bits_depend_on_neither_its_batch_nor_the_order_of_programs():
    kernels, stacks = TritonKernels(CPU, deterministic=True), stacks_of("int8", torch.bfloat16)
    inputs = case(20, 20, torch.bfloat16)
    together = run(kernels, stacks, *inputs)
    assert torch.equal(run(kernels, stacks, *inputs, order=reversed), together)
    assert torch.equal(run(kernels, stacks, *(part[7:10] for part in inputs), order=reversed), together[7:10])


@pytest.mark.parametrize("routed", ["spread", "all alike", "padding"])
def test_each_pair_is_in_one_tile_of_its_expert(routed):
    ids = make_routing(800, ROUTED, TOP_K, 0 if routed == "padding" else 800)[0]  # more pairs than one scan holds
    ids = ids[ids[:, 0] >= 0][:1].repeat(800, 1) if routed == "all alike" else ids
    for stack in stacks_of("dense", apart=True):
        groups, found = routing.group(ids, stack, 16, KERNELS.tuning), []
        for expert, size, pairs in zip(*(part.tolist() for part in groups)):
            found += [(pair, expert) for pair in pairs[: max(size, 0)]]
        own = range(stack.first, stack.first + stack.count)
        assert sorted(found) == [(pair, expert) for pair, expert in enumerate(ids.flatten().tolist()) if expert in own]


@pytest.mark.parametrize("tokens", [4, 17])
def test_routing_matches_the_reference_with_ties_padding_and_nan(tokens):
    router = make_router(21, 8, WIDTH, torch.float32)
    x, rows = clear_choices(router, torch.float32)[:tokens], torch.arange(tokens, dtype=torch.int32)
    x[1], x[2], rows[3] = 0, torch.nan, -1
    torch.testing.assert_close(KERNELS.route(x, router, rows), REFERENCE.route(x, router, rows), equal_nan=True)
