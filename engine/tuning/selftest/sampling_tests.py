"""Test cases for the sampler. Each parameter is set 1% either side of the value at which it changes the token."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from pagemill.engine.tuning.selftest.cases import RowCase, make_case, noise
from pagemill.engine.tuning.selftest.comparison import KernelTest
from pagemill.kernels.layout import Layout
from pagemill.kernels.reference.sampling import gumbel


@dataclass(frozen=True)
class SamplingCase:
    """A row in which two tokens compete: a leader with the top logit, and the token with the greatest Gumbel noise."""

    temperature: float = 0
    top_p: float = 1
    min_p: float = 0
    presence: float = 0
    frequency: float = 0
    repetition: float = 1
    top_k: int = 0
    # This is the leading token's entry in `Slots.token_counts`.
    leader_count: int = 0
    # If true, the leading token is also the draft before this sample.
    drafted: bool = False
    logits: tuple[float, float] = (4, 2)
    # If true, every token competes, and each has its own count.
    dense: bool = False


def _sampling_cases(noise_gap: float) -> Iterator[SamplingCase]:
    for factor in (0.99, 1.01):
        yield SamplingCase(presence=2 * factor, leader_count=6)
        yield SamplingCase(frequency=0.5 * factor, leader_count=7, drafted=True)
        yield SamplingCase(repetition=2 * factor, leader_count=1)
        yield SamplingCase(repetition=2 * factor, leader_count=2, logits=(-2, -4))
        yield SamplingCase(temperature=2 * factor / noise_gap)
        yield SamplingCase(temperature=1, min_p=math.exp(-2 * factor))
        yield SamplingCase(temperature=1, top_p=1 / (1 + math.exp(-2 * factor)))
        yield SamplingCase(temperature=1, top_p=1 / (1 + math.exp(-2 * factor)), top_k=3)
    yield from (SamplingCase(temperature=1, top_k=1), SamplingCase(temperature=1, top_k=2))
    yield from (SamplingCase(presence=3, frequency=3, leader_count=1), SamplingCase(logits=(4, math.nan)))
    yield SamplingCase(1, top_p=0.95, presence=1.5, frequency=0.1, repetition=1.1, top_k=20, dense=True)
    yield SamplingCase(0.8, top_p=0.5, min_p=0.01, dense=True)


def sampling_tests(vocab: int, dtype: torch.dtype, drafts: bool) -> Iterator[KernelTest]:
    token_count, position, seed = max(vocab - 3, 1), 2, [12345, -678]
    gumbels = gumbel(seed, position, torch.arange(token_count))
    pair = [int(gumbels.argmin()), int(gumbels.argmax())]
    row_cases = list(_sampling_cases(float(gumbels.max() - gumbels.min()) or 1))
    case = make_case(Layout(dtype.itemsize, 1, 1, 16), dtype, [RowCase(1, 3)] * len(row_cases), [], 1, vocab)
    batch, slots = case.batch, case.slots
    logits_indices = torch.cat((batch.offset + 1, torch.tensor([-1], dtype=torch.int32)))
    dense, counts = 3 * noise(vocab), (4 * noise(vocab, seed=1)).clamp(min=0).short()
    logits = (dense - 80).repeat(len(logits_indices), 1)
    for row, (row_case, slot, index) in enumerate(zip(row_cases, batch.slot.tolist(), logits_indices.tolist())):
        penalties = row_case.presence, row_case.frequency, row_case.repetition
        slots.sampling_params[slot] = torch.tensor([row_case.temperature, row_case.top_p, row_case.min_p, *penalties])
        slots.seed[slot], slots.top_k[slot] = torch.tensor(seed), row_case.top_k
        # The token before the drafts is already counted, and the one after this sample must not be.
        batch.token[index - 1 : index + 2] = torch.tensor(
            [pair[0], pair[0] if row_case.drafted else vocab - 1, pair[0]]
        )
        if row_case.dense:
            logits[row], slots.token_counts[slot] = dense, counts
        else:
            logits[row, pair], slots.token_counts[slot, pair[0]] = (
                torch.tensor(row_case.logits).float(),
                row_case.leader_count,
            )
    logits[:, token_count:] = 90
    args = logits.to(dtype), logits_indices, batch, slots, token_count
    test = KernelTest("sample", "", args, effects=_samples_and_tokens)
    yield test
    if drafts:
        yield replace(test, kernel="sample_draft", args=(*(part[-6:] for part in test.args[:2]), *test.args[2:]))


def _samples_and_tokens(sampled: torch.Tensor, *args: Any) -> list[torch.Tensor]:
    return [sampled, args[2].token]
