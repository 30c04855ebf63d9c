"""Test cases for a block drafter: its attention over pages and rings, its batch, its convolution and its selector."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from pagemill.engine.spec_decode.dflash import DFlashDrafter
from pagemill.engine.tuning.selftest.cases import Case, RowCase, make_attention, make_case, noise
from pagemill.engine.tuning.selftest.comparison import KernelTest
from pagemill.kernels.layout import BLOCK_TOKENS, Layout
from pagemill.kernels.reference import ReferenceKernels
from pagemill.kernels.reference.attention import pages_of
from pagemill.kernels.reference.rows import real_rows
from pagemill.kernels.weights import Attention, Convolution, Selector

# No variant depends on the window. This one is long enough for attention to split it, and its ring is three pages.
WINDOW = 150
VOCABULARY = 640


def dflash_tests(
    drafter: DFlashDrafter, layout: Layout, dtype: torch.dtype, wide_until: int = 0
) -> Iterator[KernelTest]:
    """`wide_until` is `Tuning.wide_attention_until`."""
    assert layout.draft_kv
    layout = replace(layout, state_layers=0, hidden=0, draft_kv=replace(layout.draft_kv, window=WINDOW))
    # The first row has gone round its ring, and its block wraps to the ring's start.
    full, spec = 1 + layout.max_drafts, drafter.spec
    decode = [RowCase(6 * BLOCK_TOKENS - 1, full), RowCase(0, 0), RowCase(2, 2), RowCase(WINDOW - 1, full)]
    # Of each kind of layer, the last one is tested.
    for index in {kind: index for index, kind in enumerate(zip(spec.sliding, spec.causal))}.values():
        like = drafter.attention(index, layout)
        label = f"a drafter's {'sliding' if like.ring else 'full'}, {'' if like.causal else 'non-'}causal layer"
        yield from attention_tests(like, layout, dtype, decode, [], label, padding=1 + wide_until)
        if wide_until:
            yield from attention_tests(like, layout, dtype, decode[:3], [], f"{label}, in a wide tile")
        # The first chunk is longer than the ring.
        prompts = [RowCase(5, 3 * BLOCK_TOKENS + 9 if like.ring else 67), RowCase(60, 5)]
        yield from attention_tests(replace(like, heads=0), layout, dtype, decode[:2], prompts, f"{label}'s context")

    batch = make_case(Layout(dtype.itemsize, 1, 1, 16), dtype, [*decode, RowCase(7, 3)], [RowCase(0, 2)], 2).batch
    batch.count[len(decode)] = 1  # This row's drafts come from elsewhere.
    yield KernelTest("begin_block", "", (batch, batch.tokens - 1, spec.mask_token), effects=lambda out, *_: list(out))
    if not spec.dflash2:
        return
    width, sizes = spec.config.hidden_size, spec.dflash2
    x, offsets = noise(batch.tokens, width, dtype=dtype), noise(batch.tokens, spec.conv_offsets, seed=1, dtype=dtype)
    for side, named in enumerate(({}, {"add_to": noise(batch.tokens, width, seed=2, dtype=dtype) / 2})):
        layer = Convolution(noise(sizes.conv_taps, width, seed=3), side)
        yield KernelTest("convolve", f"side {side}", (x, offsets, layer, batch.row), named)

    # The logits and the codebooks have equal weight in a score.
    rank, top_k = sizes.selector_rank, sizes.selector_top_k
    predecessor, successor = (noise(VOCABULARY, rank, seed=seed, dtype=dtype) for seed in (4, 5))
    selector = Selector(predecessor, successor, top_k)
    projected = (noise(batch.tokens, rank, seed=6) * rank**-0.5).to(dtype)
    candidates = noise(batch.tokens, VOCABULARY, seed=7).topk(top_k).indices
    args = noise(batch.tokens, top_k, seed=8, dtype=dtype), candidates, projected, selector, batch, layout.max_drafts
    yield KernelTest("select_drafts", "", args, effects=lambda _, *after: [after[4].token])


def attention_tests(
    like: Attention,
    layout: Layout,
    dtype: torch.dtype,
    decode: list[RowCase],
    prompts: list[RowCase],
    label: str,
    padding: int = 1,
) -> Iterator[KernelTest]:
    """Yields the prologue's test, and then attention's if the layer has queries. `layout` is the target's."""
    own = layout.for_drafter()
    case = make_case(own, dtype, decode, prompts, padding)
    layer = make_attention(own, like.heads, like.rotary.shape[2], gated=False, normed=True)
    layer = replace(layer, layer=like.layer, causal=like.causal, ring=like.ring)
    _fill_rings(layer, case)
    qkv = 2 * noise(case.batch.tokens, (like.heads + 2 * own.kv_heads) * own.head_dim, dtype=dtype)
    prologue = KernelTest("attention_prologue", label, (qkv, layer, *case.parts), effects=_outputs_and_pages)
    yield prologue
    if like.heads:
        yield KernelTest("attention", label, prologue.call(ReferenceKernels(), qkv.device), effects=_each_token)


def _fill_rings(layer: Attention, case: Case) -> None:
    """Writes only the positions that a row may read, so that the rest of its ring stays NaN."""
    if not layer.ring:
        return
    for row in real_rows(case.batch):
        positions = torch.arange(max(row.start - layer.ring.window + 1, 0), row.start)
        at = *pages_of(layer, case.slots, row.slot, positions), slice(None), slice(None), positions % BLOCK_TOKENS
        case.pool.kv[at] = noise(*case.pool.kv[at].shape, seed=row.slot).to(case.pool.kv.dtype)


def _outputs_and_pages(result: Tensor, _: Tensor, layer: Attention, batch: Any, slots: Any, pool: Any) -> list[Tensor]:
    """The new keys and values are also compared alone, since a fault in them would be lost among the old ones."""
    real = batch.row >= 0
    position = batch.position[real].long()
    blocks, pages = pages_of(layer, slots, batch.slot[batch.row[real].long()].long(), position)
    new = pool.kv[blocks, pages, :, :, position % BLOCK_TOKENS]
    return [result[real], *new.unbind(1), pool.kv[blocks.unique()]]


def _each_token(result: Tensor, *args: Any) -> list[Tensor]:
    """Each token has its own window, so each is compared alone."""
    return list(result[args[-3].row >= 0])
