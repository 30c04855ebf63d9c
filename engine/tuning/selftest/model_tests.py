"""Test cases for each kernel, in exactly the variants that a model launches, with inputs that reach every branch.

The inputs are seeded noise, not the model's weights, so a test's error is nearly the same on every machine.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from pagemill.engine.model import Model
from pagemill.engine.models.spec import AttentionSpec, input_rows
from pagemill.engine.spec_decode.dflash import DFlashDrafter
from pagemill.engine.spec_decode.mtp import MtpDrafter
from pagemill.engine.tuning.selftest import cases
from pagemill.engine.tuning.selftest.cases import Case, RowCase, copied, make_case, make_matrix_like, make_norm, noise
from pagemill.engine.tuning.selftest.comparison import KernelTest
from pagemill.engine.tuning.selftest.dflash_tests import dflash_tests
from pagemill.engine.tuning.selftest.expert_tests import expert_tests
from pagemill.engine.tuning.selftest.gemms import GemmUse, uses_of
from pagemill.engine.tuning.selftest.lora_tests import lora_tests
from pagemill.engine.tuning.selftest.sampling_tests import sampling_tests
from pagemill.kernels.batch import FROM_SLOT, MAX_COUNT
from pagemill.kernels.layout import BLOCK_TOKENS, Capacity, Layout
from pagemill.kernels.reference import ReferenceKernels
from pagemill.kernels.reference.deltanet import State
from pagemill.kernels.reference.rows import real_rows, saved_hidden
from pagemill.kernels.triton.attention import DECODE_SEGMENT, PREFILL_SEGMENT
from pagemill.kernels.triton.linear import chosen_gemm
from pagemill.kernels.triton.token_ranges import LEAST_TOKENS
from pagemill.kernels.triton.tuning import Tuning
from pagemill.kernels.weights import Attention, Matrix, chained

CPU = torch.device("cpu")
# Full-size tests use up to this many rows. A race in Hopper's GEMMs was reported at this size, and not at 8,192.
FULL_ROWS = 2**16
# A long context gets this many splits, which is more than the merge reads at once.
MOST_SPLITS = 34
# This is below any logit that the output head computes from noise.
BELOW_ANY_LOGIT = -128.0


def model_tests(
    model: Model, layout: Layout, limits: Capacity, tuning: Tuning, dtype: torch.dtype
) -> Iterator[KernelTest]:
    hidden_size, spec = model.config.hidden_size, model.config.attention
    mtp = next((each for each in model.drafters.values() if isinstance(each, MtpDrafter)), None)
    yield embed_test(model.decoder.embedding, dtype)
    yield KernelTest("norm", "", (cases.uneven(3, hidden_size, dtype=dtype), make_norm(hidden_size)))
    yield from linear_tests(uses_of(model, limits), dtype)
    yield from expert_tests(model, limits, dtype)
    if model.lora_slots:
        yield from lora_tests(model.lora_slots, limits.max_step_tokens, dtype)

    # No compiled kernel variant depends on the number of layers, and a few layers are quick to make.
    layout = replace(layout, state_layers=min(layout.state_layers, 1))
    # The first decode row writes its state back, and the others append to their update buffers if there is room.
    full, updates = 1 + layout.max_drafts, layout.buffer_len
    decode = [RowCase(140, full, updates), RowCase(0, 0), RowCase(2, 1), RowCase(9, full, min(updates, 1))]
    prompts, vocab = [RowCase(0, 67), RowCase(60, 5)], model.config.vocab_size
    decode_only = make_case(layout, dtype, decode, [], 1)
    # This is large enough for the tensor-core DeltaNet kernel, and too large for the tiles that hold long drafts.
    padding = max(2, tuning.replay_from or 0, tuning.wide_attention_until)
    mixed = make_case(layout, dtype, decode, prompts, padding, vocab)
    attention = cases.first_attention(model)
    yield from _attention_tests(spec, attention, mixed, "short rows")
    if model.tower:
        yield from _image_tests(spec, [attention, mtp.kv_only] if mtp else [attention], mixed)
    kv_only = replace(layout, kv_layers=min(layout.kv_layers, 2), state_layers=0, hidden=0, draft_kv=None)
    long_context = min(MOST_SPLITS, 2 * tuning.sms) * DECODE_SEGMENT - 40
    long_decode = make_case(kv_only, dtype, [RowCase(long_context, full)], [])
    yield _attention_tests(spec, attention, long_decode, "a long context")[-1]
    long_prefill = make_case(kv_only, dtype, [], [RowCase(PREFILL_SEGMENT + 90, 7)])
    yield _attention_tests(spec, attention, long_prefill, "a prompt that is split")[-1]
    if layout.state_layers:
        yield _deltanet_test(model, decode_only, "decode")
        yield _deltanet_test(model, mixed, "with prompts")
        if tuning.wide_replay_until:
            rows = [RowCase(140, full, updates), RowCase(2, 1), RowCase(9, 3, 2)]
            yield _deltanet_test(model, make_case(layout, dtype, rows, [], 1), "long drafts")
    if mtp:
        yield from _attention_tests(spec, mtp.kv_only, mixed, "keys and values alone")
        yield _attention_tests(spec, mtp.attention, decode_only, "the MTP head")[-1]
        yield from _draft_tests(model, mixed)
    dflash = model.drafters.get("dflash")
    if isinstance(dflash, DFlashDrafter):
        yield from dflash_tests(dflash, layout, dtype, tuning.wide_attention_until)
    if model.draft_head.rest:
        yield _rescore_test(model.decoder.head, dtype)
    yield from sampling_tests(vocab, dtype, drafts=bool(model.drafters))
    yield from _step_tests(mixed, hidden_size)


def full_size_tests(model: Model, layout: Layout, limits: Capacity, tuning: Tuning) -> Iterator[KernelTest]:
    """Tests the tuned kernels on the device, at sizes that occupy every SM."""
    device, dtype = model.device, model.dtype
    for use in {str(use): use for use in uses_of(model, limits)}.values():
        like = use.matrix
        counts = cases.token_counts(LEAST_TOKENS, use.most_tokens)
        counts = [tokens for tokens in counts if chosen_gemm(like, use.role, tokens, dtype, tuning)]
        if counts:
            matrix = copied(noise_like(like, dtype, FULL_ROWS), device)
            norm = copied(make_norm(like.columns), device)
        for tokens in counts:
            x = cases.device_noise(tokens, like.columns, dtype=dtype, device=device)
            residual = cases.device_noise(tokens, matrix.rows, dtype=dtype, device=device)
            yield KernelTest("linear", f"{use}, {tokens} tokens", (x, matrix), use.fused(norm, residual / 2))
    if tuning.replay_from is not None and layout.state_layers:
        # This test has more rows than the grid has programs, so some programs handle several.
        indices = range(8 * tuning.sms // layout.value_heads + 2)
        decode = [RowCase(3 + i, 1 + i % (1 + layout.max_drafts), i % (1 + layout.buffer_len)) for i in indices]
        case = make_case(replace(layout, state_layers=1), dtype, decode, [], tuning.replay_from)
        yield _deltanet_test(model, case, "many rows")
    if tuning.long_context:
        queries, slab = tuning.long_context
        rows = [RowCase(3, 2), RowCase(2 * slab + 70, 2 * queries - 5), RowCase(0, 4)]
        yield KernelTest("attention", "with cuDNN", cases.attention_inputs(model, layout, [], rows), effects=_each_row)


def noise_like(like: Matrix, dtype: torch.dtype, most_rows: int = 32) -> Matrix:
    """Returns a smaller random matrix that uses the same variants: its rows divide by 16 if the real ones do."""
    parts = []
    for index, part in enumerate(like.chain):
        # There are at least two blocks of rows, so that a scale from the wrong block is detected.
        rows = max(min(max(part.rows // 32 * 32, 32), most_rows) + part.rows % 32, 2 * part.block_rows)
        # A dense tail's number of rows is part of the variant.
        parts.append(make_matrix_like(part, part.rows if index and not part.quantised else rows, dtype, index))
    return chained(parts)


def embed_test(like: Matrix, dtype: torch.dtype) -> KernelTest:
    return KernelTest("embed", "", (torch.tensor([31, 0, 7], dtype=torch.int32), noise_like(like, dtype), dtype))


def _deltanet_test(model: Model, case: Case, label: str) -> KernelTest:
    mixed = noise(case.batch.tokens, input_rows(model.config.deltanet), dtype=case.pool.data.dtype)
    layer = cases.make_deltanet(case.pool.layout)
    return KernelTest("deltanet", label, (mixed, layer, *case.parts), effects=_outputs_and_states)


def linear_tests(uses: list[GemmUse], dtype: torch.dtype) -> Iterator[KernelTest]:
    for name, use in {str(use): use for use in uses}.items():
        matrix, norm = noise_like(use.matrix, dtype), make_norm(use.matrix.columns)
        counts = cases.token_counts(LEAST_TOKENS, use.most_tokens)
        make_input = cases.uneven if use.role in ("norm", "swiglu") else noise
        x = make_input(max(counts), matrix.columns, dtype=dtype)
        for tokens in counts:
            named = use.fused(norm, noise(tokens, matrix.rows, seed=1, dtype=dtype) / 2)
            yield KernelTest("linear", f"{name}, {tokens} tokens", (x[:tokens], matrix), named)


def _attention_tests(spec: AttentionSpec, like: Attention, case: Case, label: str) -> list[KernelTest]:
    """Returns the test of the attention prologue, followed by that of attention itself if the layer has queries."""
    layout, positions = case.pool.layout, int(case.batch.position.max()) + 1
    normed = like.key_norm is not None
    layer = cases.make_attention(layout, like.heads, like.rotary.shape[2], like.gated, normed, positions)
    layer = replace(layer, first_position=like.first_position)
    qkv = noise(case.batch.tokens, input_rows(replace(spec, heads=like.heads)), dtype=case.pool.data.dtype)
    qkv *= 2 if like.key_norm else 1
    prologue = KernelTest("attention_prologue", label, (qkv, layer, *case.parts), effects=_outputs_and_kv)
    if not like.heads:
        return [prologue]
    return [prologue, KernelTest("attention", label, prologue.call(ReferenceKernels(), CPU), effects=_each_row)]


def _image_tests(spec: AttentionSpec, layers: list[Attention], case: Case) -> Iterator[KernelTest]:
    """Tests the prologue with M-RoPE, where each token has its own angles."""
    angles = 3 * noise(case.batch.tokens, layers[0].rotary.shape[2], seed=4)
    with_angles = replace(case, batch=replace(case.batch, angles=torch.stack((angles.cos(), angles.sin()), 1)))
    for layer in layers:
        yield _attention_tests(spec, layer, with_angles, f"{layer.heads} query heads, with images")[0]


def _draft_tests(model: Model, case: Case) -> Iterator[KernelTest]:
    batch, dtype, head, depth = case.batch, case.pool.data.dtype, model.decoder.head, case.pool.layout.max_drafts
    hidden = [cases.uneven(batch.tokens, head.columns, seed, dtype) for seed in (0, 1)]
    norms = make_norm(head.columns), make_norm(head.columns, 1)
    yield KernelTest("mtp_input", "", (*hidden, norms, *case.parts), effects=_each_row)
    for first in (True, False):
        drafted = torch.arange(batch.decode_rows - 1, dtype=torch.int32) % 2
        label = "the first" if first else "a later one"
        yield KernelTest("begin_draft", label, (batch, drafted, first), effects=lambda out, _, after, __: [out, after])
    if depth > 1:
        yield KernelTest("norm_pair", "", (*hidden, norms))


def _rescore_test(head: Matrix, dtype: torch.dtype) -> KernelTest:
    """The vocabulary's size is part of the variant, so this test uses the real head."""
    x = cases.device_noise(2, head.columns, dtype=dtype, device=head.data.device)
    logits = cases.device_noise(2, head.rows, dtype=dtype, device=head.data.device)
    head = head if head.quantised else replace(head, data=head.data.to(dtype))
    return KernelTest("rescore", "", (BELOW_ANY_LOGIT * (7 + logits).clamp(min=1), x, head), effects=_rescored)


def _step_tests(case: Case, hidden_size: int) -> Iterator[KernelTest]:
    batch, slots, pool = case.batch, copied(case.slots), case.pool
    unknown = copied(batch)
    unknown.start[0] = unknown.token[0] = FROM_SLOT
    unknown.position.fill_(7)
    slots.token.fill_(11)
    yield KernelTest("begin_step", "", (unknown, slots), effects=lambda _, b, __: [b.start, b.token, b.position])

    # The first row's second draft is wrong, and every other draft is right. All but the last row count their tokens.
    sampled = batch.token[1 : int(batch.first_sample[-1]) + 2].clone()
    sampled[1] += 1
    slots.sampling_params[batch.slot[:-1].long(), 3] = 1
    slots.token_counts[:, 0::2], slots.token_counts[:, 1::4] = 3, 2 * MAX_COUNT
    hidden = noise(batch.tokens, hidden_size, dtype=pool.data.dtype)
    yield KernelTest("end_step", "", (sampled, hidden, batch, slots, pool), effects=_slots_after)
    pairs = slots.kv_blocks[int(batch.slot[0]), :2].clone()[None]
    yield KernelTest("copy_blocks", "", (pairs, pool), effects=lambda _, __, after: [after.data.view(torch.int32)])


def _each_row(result: Tensor, *args: Any) -> list[Tensor]:
    """Splits a result by row, because a long row's output is small beside a short one's."""
    return [result[row.offset : row.offset + row.size] for row in real_rows(args[-3])]


def _outputs_and_kv(result: Tensor, *args: Any) -> list[Tensor]:
    """Extracts the outputs and the KV cache for comparison.

    The new keys and values are also compared alone, since a fault in them would be lost among the old ones.
    """
    layer, batch, slots, pool = args[-4:]
    real, kv = batch.row >= 0, pool.kv[:, layer.layer]
    position = batch.position[real].long()
    blocks = slots.kv_blocks[batch.slot[batch.row[real].long()].long(), position // BLOCK_TOKENS].long()
    return [result[real], *kv[blocks, :, :, position % BLOCK_TOKENS].unbind(1), kv[slots.kv_blocks.unique()]]


def _outputs_and_states(result: Tensor, *args: Any) -> list[Tensor]:
    batch, slots, pool = args[-3:]
    states = [State(0, row.slot, slots, pool) for row in real_rows(batch)]
    parts = [part for state in states for part in (state.matrix, state.conv_state, state.updates, state.decays)]
    return _each_row(result, *args) + parts


def _rescored(_: None, logits: Tensor, *args: Any) -> list[Tensor]:
    changed = logits > BELOW_ANY_LOGIT
    return [changed.int(), logits[changed]]


def _slots_after(_: None, sampled: Tensor, __: Tensor, batch: Any, slots: Any, pool: Any) -> list[Tensor]:
    hidden = [saved_hidden(row.slot, slots, pool) for row in real_rows(batch) if pool.layout.hidden]
    return [sampled, slots.length, slots.token, slots.num_updates, slots.token_counts, *hidden]
