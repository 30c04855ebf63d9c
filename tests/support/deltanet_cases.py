"""Runs the Triton DeltaNet kernels beside their reference."""

from dataclasses import replace

import torch
from mixer_cases import TOLERANCE, assert_close, in_order, with_nan_padding

from pagemill.engine.tuning.selftest.cases import RowCase, copied, make_case, make_deltanet, noise
from pagemill.kernels.layout import Layout
from pagemill.kernels.reference import deltanet as reference
from pagemill.kernels.triton.deltanet import deltanet
from pagemill.kernels.triton.tuning import Tuning

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
PADDING = RowCase(0, 0)
TUNING, DETERMINISTIC = Tuning(90, 2), Tuning(90, 2, deterministic=True)


def setup(generation, prompts, dtype=F32, key_heads=1, heads=2, drafts=3, updates=8, state=F32):
    layout = Layout(
        dtype.itemsize, 2, 1, 256, 2, key_heads, heads, 128, drafts, updates, state_item_bytes=state.itemsize
    )
    case = make_case(layout, dtype, generation, prompts, padding=2)
    mixed = noise(case.batch.tokens, 2 * (key_heads + heads) * 128 + 2 * heads, dtype=dtype)
    layer = replace(make_deltanet(layout), rate=-torch.linspace(-5, 0, heads).exp())
    return with_nan_padding(mixed, case), layer, case


def run(mixed, layer, case, tuning=TUNING):
    return deltanet(mixed, layer, case.batch, case.slots, case.pool, tuning)


def check(mixed, layer, case, order=iter, tuning=TUNING):
    wanted, real, layout = copied(case), case.batch.row >= 0, case.pool.layout
    expected = reference.deltanet(mixed, layer, wanted.batch, wanted.slots, wanted.pool)
    before = case.pool.words.view(torch.int32).clone()
    with in_order(order):
        found = run(mixed, layer, case, tuning)
    is_half = layout.state_item_bytes == 2
    least = TOLERANCE[F16 if is_half or tuning.replay_from else F32]
    for head in range(layout.value_heads):
        columns = slice(head * 128, head * 128 + 128)
        assert_close(found[real, columns], expected[real, columns], max(least, TOLERANCE[mixed.dtype]))

    # By cache line, since a rounded value may happen to stay as it was.
    written = [(each.pool.words.view(torch.int32) != before).view(-1, 16).any(1) for each in (case, wanted)]
    assert torch.equal(*written)
    for row, slot in enumerate(case.batch.slot.tolist()):
        ours, theirs = (reference.State(layer.layer, slot, each.slots, each.pool) for each in (case, wanted))
        tolerance = max(least, TOLERANCE[F32 if row < case.batch.decode_rows else mixed.dtype])
        assert_close(ours.conv_state, theirs.conv_state, 0)
        for head in range(layout.value_heads):
            assert_close(ours.matrix[head], theirs.matrix[head], tolerance)
        if layout.max_updates:
            assert_close(ours.updates, theirs.updates, tolerance)
            assert_close(ours.decays, theirs.decays, tolerance)
