from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch
import triton.language as tl
from mixer_cases import TOLERANCE, assert_close, hard_to_round, in_order, moved_high, stepped, with_nan_padding

from pagemill.engine.tuning.selftest.cases import RowCase, copied, make_attention, make_case, noise
from pagemill.kernels.layout import Layout
from pagemill.kernels.reference import attention as reference
from pagemill.kernels.triton import long_context
from pagemill.kernels.triton.attention import attention
from pagemill.kernels.triton.launch import intercepted
from pagemill.kernels.triton.prologue import attention_prologue
from pagemill.kernels.triton.tuning import Tuning, for_target

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
PADDING = RowCase(0, 0)


def setup(generation, prompts, dtype=BF16, dim=256, kv_heads=1, group=4, gated=True, drafts=3, fp8=False, **changes):
    """Gated layers are Qwen3.5's, with norms and RoPE on a quarter of each head. The others are Llama's."""
    layout = Layout(dtype.itemsize, 2, kv_heads, dim, max_drafts=drafts, fp8_kv=fp8)
    case = make_case(layout, dtype, generation, prompts, padding=2)
    positions = max(row.start + row.count for row in generation + prompts)
    layer = make_attention(layout, kv_heads * group, dim // 8 if gated else dim // 2, gated, gated, positions)
    qkv = noise(case.batch.tokens, kv_heads * ((1 + gated) * group + 2) * dim, dtype=dtype)
    return with_nan_padding(qkv, case), replace(layer, **changes), case


def check_attention(qkv, layer, case, tuning, order=iter):
    state = (case.batch, case.slots, case.pool)
    queries = reference.prologue(qkv, layer, *state)
    case.pool.kv[case.slots.kv_blocks[:, 0].long(), ..., : layer.first_position, :] = torch.nan
    with in_order(order):
        found = attention(queries, qkv, layer, *state, tuning)
    expected = reference.attend(queries, qkv, layer, *state)
    expected[case.batch.position < layer.first_position] = 0
    for token in (case.batch.row >= 0).nonzero()[:, 0]:
        assert_close(found[token], expected[token], TOLERANCE[qkv.dtype])


@pytest.mark.parametrize(
    ("dtype", "dim", "group", "gated"),
    [(F32, 256, 4, True), (BF16, 256, 4, True), (F16, 128, 7, False), (F32, 64, 3, False), (F32, 256, 0, True)],
)
def test_prologue_matches_the_reference(dtype, dim, group, gated):
    qkv, layer, case = setup([RowCase(63, 2), PADDING], [RowCase(0, 1), RowCase(127, 2)], dtype, dim, 2, group, gated)
    wanted, real = copied(case), case.batch.row >= 0
    expected = reference.prologue(qkv, layer, wanted.batch, wanted.slots, wanted.pool)
    with in_order(reversed):
        found = attention_prologue(qkv, layer, case.batch, case.slots, case.pool, Tuning())
    assert found.shape == expected.shape
    if group:
        assert_close(found[real], expected[real], TOLERANCE[dtype])
    assert_close(case.pool.data, wanted.pool.data, TOLERANCE[dtype])


@pytest.mark.parametrize(
    ("dtype", "dim", "kv_heads", "group", "gated", "tuning", "order"),
    [
        (F32, 256, 1, 4, True, Tuning(90, 4), iter),
        (BF16, 256, 2, 4, True, Tuning(90, 3), reversed),
        (F16, 128, 1, 7, False, Tuning(86, 2), reversed),
        (F16, 64, 3, 3, False, Tuning(80, 2), iter),
        (F32, 64, 1, 7, False, Tuning(90, 2, deterministic=True), reversed),
    ],
)
def test_a_mixed_batch_matches_the_reference(dtype, dim, kv_heads, group, gated, tuning, order):
    generation = [RowCase(1, 1), PADDING, RowCase(382, 4), RowCase(63, 2)]
    prompts = [RowCase(0, 1), RowCase(0, 37), PADDING, RowCase(61, 6)]
    check_attention(*setup(generation, prompts, dtype, dim, kv_heads, group, gated), tuning, order)


@pytest.mark.parametrize(("group", "wide_until", "lines"), [(4, 0, 16), (4, 64, 64), (6, 64, 64), (3, 30, 12)])
def test_rows_of_16_tokens_take_several_tiles_or_a_wide_one(group, wide_until, lines):
    generation = [RowCase(250, 16), PADDING, RowCase(5, 1), RowCase(60, 9), RowCase(1, 5)]
    qkv, layer, case = setup(generation, [], F16, dim=64, group=group, drafts=15)
    tuning = Tuning(90, 8, wide_attention_until=wide_until)
    assert tuning.decode_tile(case.batch.tokens, group, case.pool.layout).lines == lines
    check_attention(qkv, layer, case, tuning, reversed)


@pytest.mark.parametrize("dtype", [F32, F16, BF16])
def test_fp8_kv_is_read_exactly(dtype):
    rows = [RowCase(200, 2)], [RowCase(61, 6), RowCase(130, 8)]
    case = setup(*rows, dtype, 64, 2, 3, fp8=True, first_position=int(dtype == F16))
    check_attention(*case, Tuning(90, 2, long_context=(8, 64)), reversed)


def test_fp8_kv_is_rounded_as_torch_does_and_saturates():
    qkv, layer, case = setup([], [RowCase(0, 5)], F32, group=0, gated=False, fp8=True)
    qkv[:5, 256:] = hard_to_round().view(5, 256)
    wanted = copied(case)
    reference.prologue(qkv, layer, *wanted.parts)
    attention_prologue(qkv, layer, *case.parts, Tuning())
    assert torch.equal(case.pool.kv_items, wanted.pool.kv_items)


def test_a_short_prompt_over_a_long_context_is_split():
    check_attention(*setup([], [RowCase(0, 3), RowCase(1520, 37)], F16), Tuning(90, 8), reversed)


@pytest.mark.parametrize(("dtype", "group", "sms"), [(F32, 4, 2), (BF16, 3, 40)])
def test_a_long_context_is_covered_by_tiles_of_one_shape(dtype, group, sms, monkeypatch):
    """With 40 multiprocessors, what is left of the long row is split too."""
    shapes, right = [], long_context._dense_attention
    monkeypatch.setattr(
        long_context, "_dense_attention", lambda q, k, v: shapes.append((q.shape, q.stride())) or right(q, k, v)
    )
    prompts = [RowCase(3, 2), RowCase(1100, 15), RowCase(600, 9), RowCase(512, 8), RowCase(0, 8)]
    case = setup([RowCase(70, 1)], prompts, dtype, 64, 2, group)
    check_attention(*case, Tuning(90, sms, long_context=(8, 512)), reversed)
    check_attention(*setup([], [RowCase(512, 8)], dtype, 64, 2, group), Tuning(90, sms, long_context=(8, 512)))
    assert len(shapes) == 2 * 2 + 1 + 1 and len(set(shapes)) == 1


def test_cudnn_is_not_asked_again_after_a_refusal(monkeypatch):
    cudnn, part = Mock(side_effect=RuntimeError("No execution plans")), torch.empty(1, device="meta")
    monkeypatch.setattr(torch.ops.aten, "_scaled_dot_product_cudnn_attention", cudnn)
    monkeypatch.setattr(long_context, "_refusals", [])
    for _ in range(2):
        with pytest.raises(long_context.Unsupported, match="No execution plans"):
            long_context._dense_attention(part, part, part)
    assert cudnn.call_count == 1


def test_a_row_has_more_splits_than_the_merge_reads_at_once():
    check_attention(*setup([RowCase(4400, 2)], [], F16, dim=64, group=2), Tuning(90, 6))


def test_rows_are_found_past_the_first_that_are_looked_at(monkeypatch):
    monkeypatch.setattr("pagemill.kernels.triton.attention.ROWS", tl.constexpr(2))
    generation = [RowCase(300, 1), PADDING, PADDING, RowCase(400, 2), RowCase(5, 1)]
    qkv, layer, case = setup(generation, [], F16, dim=64, group=1, drafts=1)
    check_attention(qkv, layer, case, Tuning(90, 2))


def test_positions_before_the_first_are_never_read():
    case = setup([RowCase(1, 2), RowCase(260, 1)], [RowCase(0, 1), RowCase(0, 5)], F16, first_position=1)
    check_attention(*case, Tuning(90, 2))


def test_scores_far_from_zero_stay_finite():
    qkv, layer, case = setup([RowCase(300, 1)], [RowCase(30, 9)], F16, dim=128, gated=False)
    check_attention(qkv * 60, layer, case, Tuning(90, 2))


def test_blocks_past_the_reach_of_32_bits(tmp_path):
    qkv, layer, near = setup([RowCase(70, 1)], [RowCase(3, 2)])
    results = []
    for case in (moved_high(near, tmp_path), near):
        state = (case.batch, case.slots, case.pool, Tuning(90, 2))
        results.append(attention(attention_prologue(qkv, layer, *state), qkv, layer, *state)[:3])
    assert torch.equal(*results)


# At 126 a draft opens a second split, and at 510 it wraps round to the first.
@pytest.mark.parametrize("start", [126, 510])
def test_deterministic_drafts_have_the_bits_of_single_tokens(start, monkeypatch):
    monkeypatch.setattr("pagemill.kernels.triton.attention.FIXED_PROGRAMS", 4)
    qkv, layer, case = setup([RowCase(start, 4), RowCase(200, 1)], [], F32, dim=64)
    queries, tuning = reference.prologue(qkv, layer, case.batch, case.slots, case.pool), Tuning(90, 2, True)
    together = attention(queries, qkv, layer, case.batch, case.slots, case.pool, tuning)
    for index in range(4):
        alone, token = stepped(case, [(0, start + index, 1)], generating=True), slice(index, index + 1)
        found = attention(queries[token], qkv[token], layer, alone.batch, case.slots, case.pool, tuning)
        assert torch.equal(found, together[token])


def test_deterministic_prompts_have_the_same_bits_wherever_they_are_cut():
    qkv, layer, case = setup([RowCase(9, 1)], [RowCase(0, 75), RowCase(0, 3)], F32, dim=64, group=3)
    queries, tuning = reference.prologue(qkv, layer, case.batch, case.slots, case.pool), Tuning(90, 2, True)
    together = attention(queries, qkv, layer, case.batch, case.slots, case.pool, tuning)
    for start, count in [(0, 64), (64, 11)]:
        alone, tokens = stepped(case, [(1, start, count)], generating=False), slice(1 + start, 1 + start + count)
        found = attention(queries[tokens], qkv[tokens], layer, alone.batch, case.slots, case.pool, tuning)
        assert torch.equal(found, together[tokens])


@pytest.mark.parametrize("deterministic", [False, True])
def test_decoding_takes_two_launches_that_lengths_do_not_change(deterministic):
    def launched(length):
        qkv, layer, case = setup([RowCase(length, 1), RowCase(1, 1)], [])
        queries, launches = torch.empty(case.batch.tokens, 4, 256, dtype=BF16), []
        with intercepted(launches.append):
            attention(queries, qkv, layer, case.batch, case.slots, case.pool, for_target(90, deterministic))
        scratch = [[tensor.shape for tensor in each.tensors if tensor.dtype == F32] for each in launches]
        return [(each.grid, scalars(each.options)) for each in launches], scratch

    def scalars(options):  # only these cases size their block tables by their lengths
        return {name: value for name, value in options.items() if name != "table_width" and not torch.is_tensor(value)}

    assert launched(1) == launched(3000)
    assert len(launched(1)[0]) == 2
