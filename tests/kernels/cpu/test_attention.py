from dataclasses import replace

import pytest
import torch
from mixer_cases import hard_to_round

from pagemill.engine.tuning.selftest.cases import RowCase, copied, make_attention, make_case, noise
from pagemill.kernels.layout import Layout
from pagemill.kernels.reference import ReferenceKernels

REFERENCE = ReferenceKernels()
# Each shape is (dtype, query heads, KV heads, head size, rotary pairs, whether it has gates and norms).
SHAPES = [
    (torch.bfloat16, 8, 2, 256, 32, True),
    (torch.float32, 9, 3, 64, 32, False),
    (torch.float16, 7, 1, 80, 10, True),
    (torch.float32, 2, 2, 128, 64, False),
]


def setting(shape, generation, prompts, fp8=False):
    dtype, heads, kv_heads, dim, pairs, gated = shape
    layout = Layout(dtype.itemsize, 2, kv_heads, dim, max_drafts=3, fp8_kv=fp8)
    case = make_case(layout, dtype, generation, prompts, padding=2)
    qkv = noise(case.batch.tokens, (heads * (1 + gated) + 2 * kv_heads) * dim)
    qkv[-2:] = torch.nan
    return case, make_attention(layout, heads, pairs, gated, gated, positions=1200), qkv


def run(kernels, case, layer, qkv):
    queries = kernels.attention_prologue(qkv, layer, case.batch, case.slots, case.pool)
    return kernels.attention(queries, qkv, layer, case.batch, case.slots, case.pool)


@pytest.mark.parametrize("shape", [*SHAPES, (torch.float32, 4, 2, 10, 5, False)], ids=str)
def test_attention_matches_the_reference(kernels, shape):
    generation = [RowCase(1, 1), RowCase(0, 0), RowCase(62, 4), RowCase(1022, 4), RowCase(512, 1)]
    case, layer, qkv = setting(shape, generation, [RowCase(0, 1), RowCase(0, 67), RowCase(590, 21)])
    expected = copied(case)
    step, expected_step = ((each.batch, each.slots, each.pool) for each in (case, expected))
    queries = kernels.attention_prologue(qkv, layer, *step)
    torch.testing.assert_close(queries[:-2], REFERENCE.attention_prologue(qkv, layer, *expected_step)[:-2])
    torch.testing.assert_close(case.pool.data, expected.pool.data, equal_nan=True)
    out = kernels.attention(queries, qkv, layer, *step)
    torch.testing.assert_close(out[:-2], REFERENCE.attention(queries, qkv, layer, *step)[:-2])


def test_positions_before_the_first_are_never_read(kernels):
    case, layer, qkv = setting(SHAPES[1], [RowCase(70, 2)], [RowCase(0, 5)])
    layer, step = replace(layer, first_position=1), (case.batch, case.slots, case.pool)
    queries = kernels.attention_prologue(qkv, layer, *step)
    case.pool.kv[case.slots.kv_blocks[:, 0].long(), :, :, :, 0] = torch.nan
    out, real = kernels.attention(queries, qkv, layer, *step), case.batch.position > 0
    torch.testing.assert_close(out[real], REFERENCE.attention(queries, qkv, layer, *step)[real])
    assert not out[2].any()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_pass_without_queries_writes_values_rounded_as_torch_does(kernels, dtype):
    case, layer, qkv = setting((dtype, 0, 1, 256, 32, False), [], [RowCase(0, 64)])
    values = qkv[:64, 256:]
    values *= 2.0 ** torch.linspace(-28, 18, 256).round()
    values[0, :6] = torch.tensor([torch.nan, -torch.inf, 65519, 65520, 1 + 2**-8, 1 + 2**-11])
    assert kernels.attention_prologue(qkv, layer, case.batch, case.slots, case.pool).shape == (66, 0, 256)
    written = case.pool.kv[case.slots.kv_blocks[case.batch.slot[0], 0], layer.layer, 1, 0]
    torch.testing.assert_close(written, values.to(dtype), rtol=0, atol=0, equal_nan=True)


def test_fp8_kv_is_rounded_as_torch_does_and_saturates(kernels):
    case, layer, qkv = setting((torch.bfloat16, 0, 1, 256, 32, False), [], [RowCase(0, 5)], fp8=True)
    qkv[:5, 256:] = hard_to_round().view(5, 256)
    expected = copied(case)
    kernels.attention_prologue(qkv, layer, *case.parts)
    REFERENCE.attention_prologue(qkv, layer, *expected.parts)
    assert torch.equal(case.pool.kv_items, expected.pool.kv_items)
    assert case.pool.kv.float().nan_to_num(0).max() == 448


@pytest.mark.parametrize("shape", SHAPES[:3], ids=str)
def test_fp8_kv_is_read_exactly(kernels, shape):
    case, layer, qkv = setting(shape, [RowCase(600, 2)], [RowCase(60, 9)], fp8=True)
    queries = kernels.attention_prologue(qkv, layer, *case.parts)
    found, wanted = (each.attention(queries, qkv, layer, *case.parts)[:-2] for each in (kernels, REFERENCE))
    torch.testing.assert_close(found, wanted)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize(("generating", "cuts"), [(True, [1, 2, 1]), (False, [1, 30, 39])])
def test_a_tokens_bits_do_not_depend_on_where_its_row_is_cut(kernels, shape, generating, cuts):
    rows = [RowCase(510, sum(cuts))]
    case, layer, qkv = setting(shape, *((rows, []) if generating else ([], rows)))
    whole = run(kernels, copied(case), layer, qkv)
    for part in torch.arange(sum(cuts)).split(cuts):
        columns = {name: getattr(case.batch, name)[part] for name in ("token", "position", "row")}
        batch = replace(case.batch, **columns, start=columns["position"][:1], count=torch.tensor([len(part)]).int())
        assert torch.equal(run(kernels, replace(case, batch=batch), layer, qkv[part]), whole[part])
