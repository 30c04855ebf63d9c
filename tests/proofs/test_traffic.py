"""The launches and the bytes of a decode step of the 4B, and of the 35B-A3B.

The step runs on meta tensors. A torch operation counts as reading its inputs and writing its outputs. A Triton launch
counts the 32-byte sectors that it loads and that it stores, each once, as the interpreter sees them. That is measured
for one sequence and for two, and extended in a line: an upper bound, since a larger batch splits its contexts less.
"""

from dataclasses import replace
from functools import cache
from unittest.mock import patch

import numpy as np
import pytest
import torch
from block_cases import file_bytes
from rigs import META, Operations, rig_of

from pagemill.engine.start import warmup
from pagemill.engine.tuning.selftest.cases import (
    RowCase,
    make_attention,
    make_case,
    make_deltanet,
    make_norm,
    noise,
)
from pagemill.engine.tuning.selftest.compiling import recorded, variant
from pagemill.engine.tuning.selftest.expert_tests import make_router
from pagemill.engine.tuning.selftest.model_tests import noise_like
from pagemill.kernels.triton import TritonKernels, rowwise
from pagemill.kernels.triton.interpreter import builder
from pagemill.kernels.triton.launch import intercepted
from pagemill.kernels.weights import Experts, Matrix

CONTEXT, SECTOR = 320, 32
SETUPS = {
    # The default has an update buffer, and writes the MTP head's KV.
    "default": {},
    "no update buffer": {"speculation": "off", "kv_cache_memory_bytes": 2**34, "max_num_seqs": 300},
}
EXPERTS = {"experts": {"shape": "35B-A3B"}}
GGUF = {"Q4_K_M": {"shape": "27B", "gguf": True}}


def decode_step(runner, sequences):
    plan = warmup.dummy_step([1] * sequences, [], context=CONTEXT - 1)
    plan.admitted, plan.kv_edits = [], [(0, 4, 9)]
    with Operations() as operations:
        launches = recorded(lambda: warmup.run(runner, plan))
    return launches, operations.seen


def sectors_touched(launch):
    touched = {"create_masked_load": [], "create_masked_store": []}

    def watching(name, mask_at):
        def watch(pointers, *args, **named):
            addresses = pointers.data[np.broadcast_to(args[mask_at].data, pointers.data.shape).astype(bool)]
            touched[name].append(np.unique(addresses // SECTOR))
            return getattr(type(builder), name)(builder, pointers, *args, **named)

        return patch.object(builder, name, watch)

    if launch.kernel.fn.__name__ == "_expert_gemm" and launch.options["tokens"] == 1:
        slots = launch.options["SLOTS"]  # each expert has its own run of programs, and the first stands for them all
        launch = replace(launch, grid=(launch.grid[0] // slots,))
    else:
        slots = 1
    with watching("create_masked_load", 0), watching("create_masked_store", 1):
        launch.run()
    return slots * sum(len(np.unique(np.concatenate(parts))) for parts in touched.values() if parts)


def run_experts(kernels, spec, x):
    """For one token, in a stack of twice as many experts as it takes. No variant depends on their number."""
    width, count = x.shape[1], 2 * spec.top_k + 1
    kernels.route(x, make_router(spec.count, spec.top_k, width, x.dtype), torch.zeros(1, dtype=torch.int32))
    shapes = (count * 2 * spec.routed_size, width), (count * width, spec.routed_size)
    stack = Experts(0, count, range(spec.top_k + 1), *(Matrix(x.new_zeros(shape)) for shape in shapes))
    ids = torch.arange(0, count, 2, dtype=torch.int32)[None]
    kernels.experts(x, ids, ids.float(), (stack,), x.clone())


def kernel_bytes(rig, rows, buffered, everything):
    config, dtype, kernels = rig.config, rig.dtype, rig.kernels
    layout = replace(rig.layout, state_layers=1)
    case = make_case(layout, dtype, [RowCase(CONTEXT - 1, 1, buffered)] * rows, [], vocab=config.vocab_size)
    parts, norm, found = (case.batch, case.slots, case.pool), make_norm(config.hidden_size), {}

    def activations(width):
        return noise(rows, width, dtype=dtype)

    with intercepted(lambda launch: found.update({variant(launch): SECTOR * sectors_touched(launch)})):
        kernels.deltanet(
            activations(rig.model.decoder.blocks[0].project.parts[0].outputs), make_deltanet(layout), *parts
        )
        if not everything:
            return found
        x = kernels.embed(case.batch.offset, noise_like(rig.model.decoder.embedding, dtype), dtype)
        kernels.norm(x, norm)
        if config.experts:
            run_experts(kernels, config.experts, x)
        rowwise.swiglu(activations(2 * config.intermediate_size), kernels.tuning)
        for heads in (0, config.attention.heads):
            layer = make_attention(layout, heads, config.rotary_dim // 2, gated=True, normed=True)
            qkv = activations(2 * (heads + layout.kv_heads) * layout.head_dim)
            queries = kernels.attention_prologue(qkv, layer, *parts)
        kernels.attention(queries, qkv, layer, *parts)
        if layout.hidden:
            kernels.mtp_input(x, x, (norm, norm), *parts)
        kernels.begin_step(*parts[:2])
        # These are the sampling parameters that the model card recommends.
        case.slots.sampling_params[:] = torch.tensor([1, 0.95, 0, 1.5, 0, 1])
        case.slots.top_k[:] = 20
        sampled = kernels.sample(activations(config.vocab_size), case.batch.offset, *parts[:2], config.vocab_size)
        kernels.end_step(sampled, x, *parts)
    return found


@cache
def mean_kernel_bytes(setup, rows):
    """Averages over a cycle of the update buffer, which is half full on average and is written back once."""
    rig = rig_of(**(SETUPS | EXPERTS | GGUF)[setup])
    updates = rig.layout.max_updates
    found = kernel_bytes(rig, rows, updates, everything=True)
    for key, appending in kernel_bytes(rig, rows, updates // 2, everything=False).items() if updates else ():
        found[key] = (found[key] + updates * appending) / (updates + 1)
    return found


def step_bytes(setup, sequences, runner=None):
    launches, operations = decode_step(runner or rig_of(**(SETUPS | EXPERTS | GGUF)[setup]).eager, sequences)
    one, two = mean_kernel_bytes(setup, 1), mean_kernel_bytes(setup, min(sequences, 2))
    moved = 0
    for launch in launches:
        if launch.kernel.fn.__name__ == "_block_gemm":
            # This is too large to interpret. It counts as reading all its tensors, and then writing its output.
            moved += sum(tensor.nbytes for tensor in launch.tensors) + launch.options["out"].nbytes
        else:
            key = variant(launch)
            moved += one[key] + (sequences - 1) * (two[key] - one[key])
    for name, given, made, _ in operations:
        moved += sum(tensor.nbytes for tensor in (given[1:] if name == "index_copy_" else given + made))
    return moved


def floor_bytes(sequences):
    """The weights once, each state read and written, and each token's keys and values."""
    rig = rig_of()
    config = rig.config
    state = config.recurrent_layers * config.deltanet.intermediate_size * config.deltanet.head_dim * 4
    token = config.attention_layers * 2 * config.attention.inputs["k_proj"] * 2
    return rig.model.decoder.step_bytes + sequences * (2 * state + CONTEXT * token)


@pytest.mark.parametrize("sequences", [1, 256])
def test_a_decode_step_takes_at_most_290_launches(sequences, record_property):
    launches, operations = decode_step(rig_of().eager, sequences)
    record_property("launches", len(launches) + len(operations))
    assert 32 * 8 <= len(launches) + len(operations) <= 290


def test_a_draft_takes_at_most_26_launches():
    runner = rig_of(layers=4).eager

    def count(tokens):
        plan = warmup.dummy_step([tokens], [])
        with Operations() as operations:
            return len(recorded(lambda: warmup.run(runner, plan))) + len(operations.seen)

    assert 10 < count(4) - count(3) <= 26


@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.parametrize("sequences", [1, 32, 256])
def test_a_decode_step_moves_little_more_than_its_floor(setup, sequences, record_property):
    moved = step_bytes(setup, sequences)
    record_property("gigabytes", (moved / 1e9, floor_bytes(sequences) / 1e9))
    assert (1 if setup == "no update buffer" else 0.7) <= moved / floor_bytes(sequences) <= 1.10


@pytest.mark.parametrize(
    ("layers", "options"), [(40, {}), (4, {"layers": 4, "quantization": "fp8"}), (40, {"gguf": True})]
)
def test_one_sequence_of_the_35b_a3b_takes_at_most_14_launches_a_layer(layers, options, record_property):
    launches = sum(map(len, decode_step(rig_of(**EXPERTS["experts"], **options).eager, 1)))
    record_property("launches", launches)
    assert layers * 8 <= launches <= layers * 14


def test_one_sequence_of_the_35b_a3b_moves_little_more_than_the_weights_that_it_needs(record_property):
    config = rig_of(**EXPERTS["experts"]).config
    moved, needed = step_bytes("experts", 1), 2 * (config.layer_parameters + config.vocab_size * config.hidden_size)
    record_property("gigabytes", (moved / 1e9, needed / 1e9))
    assert needed == pytest.approx(5.9e9, rel=0.01) and 1 <= moved / needed <= 1.10


def test_one_sequence_of_the_27b_in_q4_k_m_moves_little_more_than_its_share_of_the_file(record_property):
    rig = rig_of(**GGUF["Q4_K_M"])
    decoder, launches = rig.model.decoder, sum(map(len, decode_step(rig.eager, 1)))
    fused = [part for block in decoder.blocks for linear, _ in block.projections for part in linear.parts]
    assert sum(len(matrix.chain) > 1 for matrix in fused) > 100
    moved, needed = step_bytes("Q4_K_M", 1), sum(map(file_bytes, [*fused, decoder.head]))
    record_property("gigabytes and launches", (moved / 1e9, needed / 1e9, launches))
    assert 15e9 < needed <= moved <= 1.10 * needed and launches <= 64 * 8


def test_the_update_buffer_saves_a_quarter_of_the_bytes():
    assert rig_of(**SETUPS["no update buffer"]).layout.max_updates == 0
    assert step_bytes("default", 256) <= 0.75 * step_bytes("no update buffer", 256)


def test_a_gathered_state_is_caught_by_both_counts():
    class Gathering(TritonKernels):
        def deltanet(self, mixed, layer, batch, slots, pool):
            pool.data[: batch.rows].clone()  # a layer's state fills one block
            return super().deltanet(mixed, layer, batch, slots, pool)

    runner = rig_of(**SETUPS["no update buffer"]).runner(Gathering(META))
    assert sum(map(len, decode_step(runner, 32))) > 290
    assert step_bytes("no update buffer", 32, runner) > 1.10 * floor_bytes(32)
