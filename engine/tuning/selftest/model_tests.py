"""Small calls of each kernel, in the very variants that a model launches, with inputs that reach every branch.

The inputs are seeded noise, not the model's weights, so a trial's error is nearly the same on every machine.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from pagemill.engine.model import Model
from pagemill.engine.models.layers import AttentionBlock
from pagemill.engine.models.spec import AttentionSpec, input_rows
from pagemill.engine.spec_decode.mtp import MtpDrafter
from pagemill.engine.tuning.selftest.cases import (
    Case,
    RowCase,
    bulk_case,
    copied,
    device_noise,
    make_attention,
    make_case,
    make_deltanet,
    make_matrix,
    make_norm,
    noise,
    uneven,
)
from pagemill.engine.tuning.selftest.comparison import KernelTest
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
from pagemill.kernels.triton.tuning import LEAST_TOKENS, Tuning
from pagemill.kernels.weights import Attention, Matrix

CPU = torch.device("cpu")
FULL_ROWS = 2**16  # of an output head: a race in Hopper's products was reported at this size, and not at 8,192
MOST_SPLITS = 34  # of a long context: more than the merge reads at once
BELOW_ANY_LOGIT = -128.0  # any product of a head with noise


def model_tests(
    model: Model, layout: Layout, limits: Capacity, tuning: Tuning, dtype: torch.dtype
) -> Iterator[KernelTest]:
    width, spec = model.config.hidden_size, model.config.attention
    mtp = model.drafter if isinstance(model.drafter, MtpDrafter) else None
    yield embed_test(noise_like(model.decoder.embedding, dtype), dtype)
    yield KernelTest("norm", "", (uneven(3, width, dtype=dtype), make_norm(width)))
    yield from linear_tests(uses_of(model, limits), dtype)
    yield from expert_tests(model, limits, dtype)
    yield from lora_tests(model.lora_slots, limits.max_step_tokens, dtype) if model.lora_slots else ()

    # No variant depends on the number of layers, and few are quick to make.
    layout = replace(layout, state_layers=min(layout.state_layers, 1))
    # The first decode row writes its state back, and the others append to their logs where those have room.
    full = 1 + layout.max_drafts
    decode = [
        RowCase(140, full, layout.max_updates),
        RowCase(0, 0),
        RowCase(2, 1),
        RowCase(9, full, min(layout.max_updates, 1)),
    ]
    prompts, vocab = [RowCase(0, 67), RowCase(60, 5)], model.config.vocab_size
    decode_only = make_case(layout, dtype, decode, [], 1)
    mixed = make_case(layout, dtype, decode, prompts, max(2, tuning.replay_from or 0), vocab)
    yield from _attention_tests(spec, first_attention(model), mixed, "short rows")
    if model.tower:
        yield from _image_tests(spec, [first_attention(model), *([mtp.kv_only] if mtp else [])], mixed)
    kv_only = replace(layout, kv_layers=min(layout.kv_layers, 2), state_layers=0, hidden=0)
    long_context = min(MOST_SPLITS, 2 * tuning.sms) * DECODE_SEGMENT - 40
    for label, rows in (
        ("a long context", make_case(kv_only, dtype, [RowCase(long_context, full)], [])),
        ("a prompt that is split", make_case(kv_only, dtype, [], [RowCase(PREFILL_SEGMENT + 90, 7)])),
    ):
        yield _attention_tests(spec, first_attention(model), rows, label)[-1]
    if layout.state_layers:
        for label, case in (("decode", decode_only), ("with prompts", mixed)):
            inputs = noise(case.batch.tokens, input_rows(model.config.deltanet), dtype=dtype), make_deltanet(layout)
            yield KernelTest("deltanet", label, (*inputs, *case.parts), effects=_outputs_and_states)
    if mtp:
        yield from _attention_tests(spec, mtp.kv_only, mixed, "keys and values alone")
        yield _attention_tests(spec, mtp.attention, decode_only, "the MTP head")[-1]
        yield from _draft_tests(model, mtp, mixed)
    yield from sampling_tests(vocab, dtype, drafts=mtp is not None)
    yield from _step_tests(mixed, width)


def full_size_tests(model: Model, layout: Layout, limits: Capacity, tuning: Tuning) -> Iterator[KernelTest]:
    """For the kernels that are not the plain ones: on the device, with every multiprocessor at work."""
    device, dtype = model.device, model.dtype
    for use in {str(use): use for use in uses_of(model, limits)}.values():
        like = use.matrix
        ranges = [least for least in LEAST_TOKENS if least <= use.most_tokens]
        if counts := [max(least, 7) for least in ranges if chosen_gemm(like, use.role, least, dtype, tuning)]:
            matrix = copied(noise_like(like, dtype, FULL_ROWS), device)
            norm = copied(make_norm(like.columns), device)
        for tokens in counts:
            x, residual = (device_noise(tokens, n, dtype=dtype, device=device) for n in (like.columns, matrix.rows))
            yield KernelTest("linear", f"{use}, {tokens} tokens", (x, matrix), use.fused(norm, residual / 2))
    if tuning.replay_from is not None and layout.state_layers:  # more rows than the grid takes at once
        one_layer, indices = replace(layout, state_layers=1), range(8 * tuning.sms // layout.value_heads + 2)
        decode = [
            RowCase(3 + row, 1 + row % (1 + layout.max_drafts), row % (1 + layout.max_updates)) for row in indices
        ]
        case = make_case(one_layer, dtype, decode, [], tuning.replay_from)
        inputs = noise(case.batch.tokens, input_rows(model.config.deltanet), dtype=dtype), make_deltanet(one_layer)
        yield KernelTest("deltanet", "many rows", (*inputs, *case.parts), effects=_outputs_and_states)
    if tuning.long_context:
        queries, slab = tuning.long_context
        rows = [RowCase(3, 2), RowCase(2 * slab + 70, 2 * queries - 5), RowCase(0, 4)]
        yield KernelTest("attention", "a far context", attention_inputs(model, layout, [], rows), effects=_each_row)


def attention_inputs(model: Model, layout: Layout, decode: list[RowCase], prompts: list[RowCase]) -> tuple[Any, ...]:
    """On the model's device, for one layer."""
    layer, device = first_attention(model), model.device
    case = bulk_case(replace(layout, kv_layers=1, state_layers=0, hidden=0), model.dtype, decode, prompts, device)
    qkv = device_noise(case.batch.tokens, input_rows(model.config.attention), dtype=model.dtype, device=device)
    queries = 2 * qkv[:, : layer.heads * layout.head_dim].unflatten(1, (layer.heads, -1)).contiguous()
    return queries, qkv, replace(layer, layer=0, rotary=layer.rotary[:1]), *case.parts


def first_attention(model: Model) -> Attention:
    return next(block.attention for block in model.decoder.blocks if isinstance(block, AttentionBlock))


def noise_like(like: Matrix, dtype: torch.dtype, most_rows: int = 32) -> Matrix:
    """It takes the same variants, since its rows divide by 16 if the real ones do."""
    rows, zeros, bias = min(max(like.rows // 32 * 32, 32), most_rows), like.zeros is not None, like.bias is not None
    rows = max(rows + like.rows % 32, 2 * like.block_rows)  # so that a scale from the wrong block shows
    form = like.bits, like.group, zeros, bias, like.fp8, like.block_rows, like.tail_rows
    return make_matrix(rows, like.columns, dtype, *form)


def embed_test(matrix: Matrix, dtype: torch.dtype) -> KernelTest:
    return KernelTest("embed", "", (torch.tensor([31, 0, 7], dtype=torch.int32), matrix, dtype))


def linear_tests(uses: list[GemmUse], dtype: torch.dtype) -> Iterator[KernelTest]:
    for name, use in {str(use): use for use in uses}.items():
        matrix, norm = noise_like(use.matrix, dtype), make_norm(use.matrix.columns)
        # One token would have too few values for an RMS to settle.
        counts = [max(least, 7) for least in LEAST_TOKENS if least <= use.most_tokens]
        x = (uneven if use.role in ("norm", "swiglu") else noise)(max(counts), matrix.columns, dtype=dtype)
        for tokens in counts:
            named = use.fused(norm, noise(tokens, matrix.rows, seed=1, dtype=dtype) / 2)
            yield KernelTest("linear", f"{name}, {tokens} tokens", (x[:tokens], matrix), named)


def _attention_tests(spec: AttentionSpec, like: Attention, case: Case, label: str) -> list[KernelTest]:
    """The prologue's, and then attention's if the layer has queries."""
    layout, positions = case.pool.layout, int(case.batch.position.max()) + 1
    layer = make_attention(layout, like.heads, like.rotary.shape[2], like.gated, like.key_norm is not None, positions)
    layer = replace(layer, first_position=like.first_position)
    qkv = noise(case.batch.tokens, input_rows(replace(spec, heads=like.heads)), dtype=case.pool.data.dtype)
    qkv *= 2 if like.key_norm else 1
    prologue = KernelTest("attention_prologue", label, (qkv, layer, *case.parts), effects=_outputs_and_kv)
    if not like.heads:
        return [prologue]
    return [prologue, KernelTest("attention", label, prologue.call(ReferenceKernels(), CPU), effects=_each_row)]


def _image_tests(spec: AttentionSpec, layers: list[Attention], case: Case) -> Iterator[KernelTest]:
    """The prologue with angles that are the tokens' own."""
    turns = 3 * noise(case.batch.tokens, layers[0].rotary.shape[2], seed=4)
    turned = replace(case, batch=replace(case.batch, angles=torch.stack((turns.cos(), turns.sin()), 1)))
    for layer in layers:
        yield _attention_tests(spec, layer, turned, f"{layer.heads} query heads, with images")[0]


def _draft_tests(model: Model, mtp: MtpDrafter, case: Case) -> Iterator[KernelTest]:
    batch, dtype, head, depth = case.batch, case.pool.data.dtype, model.decoder.head, case.pool.layout.max_drafts
    hidden = [uneven(batch.tokens, head.columns, seed, dtype) for seed in (0, 1)]
    norms = make_norm(head.columns), make_norm(head.columns, 1)
    yield KernelTest("mtp_input", "", (*hidden, norms, *case.parts), effects=_each_row)
    yield KernelTest("begin_drafts", "", (batch, batch.decode_rows - 1, depth))
    if depth > 1:
        yield KernelTest("norm_pair", "", (*hidden, norms))
    if mtp.int4_head:  # the vocabulary's size is part of the variant, so this takes the head itself
        x, logits = (
            device_noise(2, width, dtype=dtype, device=head.data.device) for width in (head.columns, head.rows)
        )
        head = head if head.bits else replace(head, data=head.data.to(dtype))
        yield KernelTest("rescore", "", (BELOW_ANY_LOGIT * (7 + logits).clamp(min=1), x, head), effects=_rescored)


def _step_tests(case: Case, width: int) -> Iterator[KernelTest]:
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
    hidden = noise(batch.tokens, width, dtype=pool.data.dtype)
    yield KernelTest("end_step", "", (sampled, hidden, batch, slots, pool), effects=_slots_after)
    pairs = slots.kv_blocks[int(batch.slot[0]), :2].clone()[None]
    yield KernelTest("copy_blocks", "", (pairs, pool), effects=lambda _, __, after: [after.data.view(torch.int32)])


def _each_row(result: Tensor, *args: Any) -> list[Tensor]:
    """A long row's mean of values is small beside a short one's."""
    return [result[row.offset : row.offset + row.size] for row in real_rows(args[-3])]


def _outputs_and_kv(result: Tensor, *args: Any) -> list[Tensor]:
    """The new keys and values stand apart too, since a fault in them would be lost among the old."""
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
