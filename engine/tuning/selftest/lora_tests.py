"""Test cases for LoRA: slots of different ranks, mixed within a tile, with NaN wherever nothing may be read."""

from collections.abc import Iterator

import torch

from pagemill.engine.lora.slots import LoraSlots
from pagemill.engine.tuning.selftest.cases import noise
from pagemill.engine.tuning.selftest.comparison import KernelTest
from pagemill.kernels.triton.lora import FEW_TOKENS
from pagemill.kernels.weights import RANK_STEP, Lora

# The tests use one more LoRA slot than the number of programs over which a tile's adapters are spread.
MOST_SLOTS = 9


def make_lora(parts: tuple[int, ...], columns: int, slots: int, rank: int, dtype: torch.dtype) -> Lora:
    """Builds random LoRA slots.

    The slots cycle through the greatest rank, the least, and rank 0. An update is about as large as `x`.
    """
    ranks = [(rank, RANK_STEP, 0)[(slots - 1 - slot) % 3] for slot in range(slots)]
    a = noise(slots, len(parts) * rank, columns, seed=2) / columns**0.5
    b = noise(slots, rank, sum(parts), seed=3)
    for slot, used in enumerate(ranks):
        a[slot, len(parts) * used :] = b[slot, used:] = torch.nan
        b[slot] /= max(used, 1) ** 0.5
    return Lora(a.to(dtype), b.to(dtype), torch.tensor(ranks, dtype=torch.int32), parts)


def lora_test(lora: Lora, tokens: int, dtype: torch.dtype, swiglu: bool = False) -> KernelTest:
    """Builds a test of the LoRA kernel.

    The tokens begin with a run of one adapter, as in a prefill row, and then cycle through each slot and none.
    """
    count = len(lora.ranks)
    slots = (torch.arange(tokens, dtype=torch.int32).flip(0) % (count + 1) - 1).contiguous()
    slots[: max(tokens - 2 * count - 2, 0)] = count - 1
    x, y = noise(tokens, lora.a.shape[2], dtype=dtype), noise(tokens, sum(lora.parts), seed=1, dtype=dtype) / 2

    def effects(result: torch.Tensor, *args: torch.Tensor) -> list[torch.Tensor]:
        # Each part is also compared alone, since a fault in a small part would be lost in the whole.
        return [result, *args[1].split(list(lora.parts), 1)]

    label = f"{' + '.join(map(str, lora.parts))} x {x.shape[1]}, {tokens} tokens"
    return KernelTest("lora", label, (x, y, lora, slots, swiglu), effects=effects)


def lora_tests(lora_slots: LoraSlots, most_tokens: int, dtype: torch.dtype) -> Iterator[KernelTest]:
    rank, shapes = lora_slots.loras[0].b.shape[1], set()
    for target, lora in zip(lora_slots.targets, lora_slots.loras):
        # The embedding's A is looked up, so its kernel's input is as wide as the rank.
        columns = rank if target.field == "embedding" else target.columns
        # The head is so large that its reference is computed for only two slots.
        slots = min(lora_slots.slots, 2 if target.field == "head" else MOST_SLOTS)
        shapes.add((lora.parts, columns, slots, target.field == "gate_up"))
    for parts, columns, slots, swiglu in sorted(shapes):
        lora = make_lora(parts, columns, slots, rank, dtype)
        yield lora_test(lora, 21, dtype, swiglu)
        if most_tokens > FEW_TOKENS:
            yield lora_test(lora, FEW_TOKENS + 1, dtype, swiglu)
