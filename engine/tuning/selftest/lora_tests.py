"""Trials of adapters' updates: slots of different ranks, mixed within a tile, with NaN wherever nothing may be read."""

from collections.abc import Iterator

import torch

from pagemill.engine.lora.slots import LoraSlots
from pagemill.engine.tuning.selftest.cases import noise
from pagemill.engine.tuning.selftest.comparison import KernelTest
from pagemill.kernels.triton.lora import FEW_TOKENS
from pagemill.kernels.weights import RANK_STEP, Lora

MOST_SLOTS = 9  # one more than the programs that share out a tile's adapters


def make_lora(parts: tuple[int, ...], columns: int, slots: int, rank: int, dtype: torch.dtype) -> Lora:
    """The slots take turns to have the greatest rank, the least, and none. An update is about as large as `x`."""
    ranks = [(rank, RANK_STEP, 0)[(slots - 1 - slot) % 3] for slot in range(slots)]
    a = noise(slots, len(parts) * rank, columns, seed=2) / columns**0.5
    b = noise(slots, rank, sum(parts), seed=3)
    for slot, used in enumerate(ranks):
        a[slot, len(parts) * used :] = b[slot, used:] = torch.nan
        b[slot] /= max(used, 1) ** 0.5
    return Lora(a.to(dtype), b.to(dtype), torch.tensor(ranks, dtype=torch.int32), parts)


def lora_test(lora: Lora, tokens: int, dtype: torch.dtype, swiglu: bool = False) -> KernelTest:
    """A run of one adapter, as in a prefill row, and then each slot and none in turn."""
    count = len(lora.ranks)
    slots = (torch.arange(tokens, dtype=torch.int32).flip(0) % (count + 1) - 1).contiguous()
    slots[: max(tokens - 2 * count - 2, 0)] = count - 1
    x, y = noise(tokens, lora.a.shape[2], dtype=dtype), noise(tokens, sum(lora.parts), seed=1, dtype=dtype) / 2

    def effects(result: torch.Tensor, *args: torch.Tensor) -> list[torch.Tensor]:
        return [result, *args[1].split(list(lora.parts), 1)]  # a fault in a narrow part would be lost in the whole

    label = f"{' + '.join(map(str, lora.parts))} x {x.shape[1]}, {tokens} tokens"
    return KernelTest("lora", label, (x, y, lora, slots, swiglu), effects=effects)


def lora_tests(lora_slots: LoraSlots, most_tokens: int, dtype: torch.dtype) -> Iterator[KernelTest]:
    shapes = {
        (lora.parts, target.columns, target.field == "gate_up")
        for target, lora in zip(lora_slots.targets, lora_slots.loras)
    }
    for parts, columns, swiglu in sorted(shapes):
        lora = make_lora(parts, columns, min(lora_slots.slots, MOST_SLOTS), lora_slots.loras[0].b.shape[1], dtype)
        for tokens in [21] + [FEW_TOKENS + 1] * (most_tokens > FEW_TOKENS):
            yield lora_test(lora, tokens, dtype, swiglu)
