"""Trials of the sampler. A token is right or wrong, so each setting is put just either side of where it tips one."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from pagemill.engine.tuning.selftest.cases import RowCase, make_case, noise
from pagemill.engine.tuning.selftest.trial import Trial
from pagemill.kernels.layout import Layout
from pagemill.kernels.reference.sampling import gumbel


@dataclass(frozen=True)
class Duel:
    """A row in which two tokens matter: a leader, and the token that the row's noise favours most."""

    temperature: float = 0
    top_p: float = 1
    min_p: float = 0
    presence: float = 0
    frequency: float = 0
    repetition: float = 1
    top_k: int = 0
    seen: int = 0  # the leader's entry in `Slots.seen`
    drafted: bool = False  # the leader is also the draft before this sample
    logits: tuple[float, float] = (4, 2)
    crowd: bool = False  # every token matters, and has a count of its own


def _duels(noise_gap: float) -> Iterator[Duel]:
    for nudge in (0.99, 1.01):
        yield Duel(presence=2 * nudge, seen=6)
        yield Duel(frequency=0.5 * nudge, seen=7, drafted=True)
        yield Duel(repetition=2 * nudge, seen=1)
        yield Duel(repetition=2 * nudge, seen=2, logits=(-2, -4))
        yield Duel(temperature=2 * nudge / noise_gap)
        yield Duel(temperature=1, min_p=math.exp(-2 * nudge))
        yield Duel(temperature=1, top_p=1 / (1 + math.exp(-2 * nudge)))
        yield Duel(temperature=1, top_p=1 / (1 + math.exp(-2 * nudge)), top_k=3)
    yield from (Duel(temperature=1, top_k=1), Duel(temperature=1, top_k=2))
    yield from (Duel(presence=3, frequency=3, seen=1), Duel(logits=(4, math.nan)))
    yield Duel(1, top_p=0.95, presence=1.5, frequency=0.1, repetition=1.1, top_k=20, crowd=True)
    yield Duel(0.8, top_p=0.5, min_p=0.01, crowd=True)


def sampling_trials(vocab: int, dtype: torch.dtype, drafts: bool) -> Iterator[Trial]:
    token_count, position, seed = max(vocab - 3, 1), 2, [12345, -678]
    luck = gumbel(seed, position, torch.arange(token_count))
    pair = [int(luck.argmin()), int(luck.argmax())]
    duels = list(_duels(float(luck.max() - luck.min()) or 1))
    case = make_case(Layout(dtype.itemsize, 1, 1, 16), dtype, [RowCase(1, 3)] * len(duels), [], 1, vocab)
    batch, slots = case.batch, case.slots
    logits_indices = torch.cat((batch.offset + 1, torch.tensor([-1], dtype=torch.int32)))
    crowd, counts = 3 * noise(vocab), (4 * noise(vocab, seed=1)).clamp(min=0).short()
    logits = (crowd - 80).repeat(len(logits_indices), 1)
    for row, (duel, slot, pick) in enumerate(zip(duels, batch.slot.tolist(), logits_indices.tolist())):
        penalties = duel.presence, duel.frequency, duel.repetition
        slots.sampling_params[slot] = torch.tensor([duel.temperature, duel.top_p, duel.min_p, *penalties])
        slots.seed[slot], slots.top_k[slot] = torch.tensor(seed), duel.top_k
        # The token before the drafts is counted already, and the one after this sample not yet.
        batch.token[pick - 1 : pick + 2] = torch.tensor([pair[0], pair[0] if duel.drafted else vocab - 1, pair[0]])
        if duel.crowd:
            logits[row], slots.token_counts[slot] = crowd, counts
        else:
            logits[row, pair], slots.token_counts[slot, pair[0]] = torch.tensor(duel.logits).float(), duel.seen
    logits[:, token_count:] = 90
    trial = Trial(
        "sample", "", (logits.to(dtype), logits_indices, batch, slots, token_count), effects=_samples_and_tokens
    )
    yield trial
    if drafts:
        yield replace(trial, kernel="sample_draft", args=(*(part[-6:] for part in trial.args[:2]), *trial.args[2:]))


def _samples_and_tokens(sampled: torch.Tensor, *args: Any) -> list[torch.Tensor]:
    return [sampled, args[2].token]
