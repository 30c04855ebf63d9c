"""The per-slot tables on the device. They are views of one array, so that one launch applies a step's changes."""

import math
from collections import Counter

import numpy as np
import torch
from torch import Tensor

from pagemill.engine.ipc.messages import Sampling
from pagemill.engine.runner.inputs import NewSequence, StepInput
from pagemill.engine.transfer import to_device
from pagemill.kernels.batch import MAX_COUNT, Slots
from pagemill.kernels.layout import BLOCK_TOKENS, Capacity, Layout

# A lower temperature would overflow float32, and would pick the most likely token anyway.
GREEDY_BELOW = 1e-5
# The repetition penalty is clamped to this range, which keeps a penalised logit finite.
REPETITION_RANGE = (1e-6, 1e6)


class SlotTables:
    def __init__(self, layout: Layout, limits: Capacity, vocab_size: int, device: torch.device) -> None:
        widths = {
            # Kernels rely on this table's stride being a multiple of 16.
            "kv_blocks": math.ceil(limits.max_length / BLOCK_TOKENS / 16) * 16,
            "state_blocks": layout.state_blocks,
            **{"length": 1, "token": 1, "num_updates": 1, "seed": 2, "top_k": 1, "sampling_params": 6},
        }
        self._places: dict[str, tuple[int, int]] = {}
        size = 0
        for name, width in widths.items():
            self._places[name] = (size, width)
            size += math.ceil(limits.slots * width / 4) * 4
        self._array = torch.zeros(size, dtype=torch.int32, device=device)
        views = {name: self._view(name, limits.slots) for name in widths}
        pieces = torch.tensor(layout.pieces[:-2], dtype=torch.int32, device=device)
        self.slots = Slots(
            kv_blocks=views["kv_blocks"],
            state_blocks=views["state_blocks"],
            pieces=pieces.view(2, layout.state_layers, layout.value_heads),
            length=views["length"].view(-1),
            token=views["token"].view(-1),
            num_updates=views["num_updates"].view(-1),
            seed=views["seed"],
            top_k=views["top_k"].view(-1),
            sampling_params=views["sampling_params"].view(torch.float32),
            token_counts=torch.empty((limits.slots, vocab_size), dtype=torch.int16, device=device),
        )

    def _view(self, name: str, slots: int) -> Tensor:
        at, width = self._places[name]
        return self._array[at : at + slots * width].view(slots, width)

    @property
    def size(self) -> int:
        """The array's length, which bounds the number of changes in one step."""
        return len(self._array)

    def changes(self, step: StepInput) -> tuple[np.ndarray, np.ndarray]:
        """Returns the int64 indexes into the array that the step changes, and their new int32 values."""
        places, values = [np.empty(0, np.int64)], [np.empty(0, np.int32)]
        for name, edits in (("kv_blocks", step.kv_edits), ("state_blocks", step.state_edits)):
            if edits:
                at, width = self._places[name]
                slot, index, block = np.array(edits, np.int64).T
                places.append(at + slot * width + index)
                values.append(block.astype(np.int32))
        for sequence in step.admitted:
            top_k, vocab_size = sequence.sampling.top_k, self.slots.token_counts.shape[1]
            settings: dict[str, np.ndarray] = {
                "seed": np.array([sequence.seed], np.uint64),
                "top_k": np.array([top_k if 0 < top_k < vocab_size else 0], np.int32),
                "sampling_params": _sampling_params(sequence.sampling),
            }
            for name, value in settings.items():
                at, width = self._places[name]
                places.append(at + sequence.slot * width + np.arange(width))
                values.append(value.view(np.int32))
        return np.concatenate(places), np.concatenate(values)

    def apply(self, places: Tensor, values: Tensor, admitted: list[NewSequence]) -> None:
        if len(places):
            self._array.index_copy_(0, places, values)
        for sequence in admitted:
            if sequence.history:
                self._count_tokens(sequence.slot, *sequence.history)

    def _count_tokens(self, slot: int, prompt: list[int], output: list[int]) -> None:
        """Uploads only the tokens that occur, since a step may admit dozens of sequences and a whole row is 0.5 MB."""
        marks = dict.fromkeys(prompt, 1)
        for token, count in Counter(output).items():
            marks[token] = marks.get(token, 0) + 2 * min(count, MAX_COUNT)
        row = self.slots.token_counts[slot].zero_()
        tokens, values = np.fromiter(marks, np.int64), np.fromiter(marks.values(), np.int16)
        row.index_copy_(0, to_device(tokens, row.device), to_device(values, row.device))


def _sampling_params(sampling: Sampling) -> np.ndarray:
    temperature = sampling.temperature if sampling.temperature >= GREEDY_BELOW else 0
    repetition = min(max(sampling.repetition_penalty, REPETITION_RANGE[0]), REPETITION_RANGE[1])
    penalties = (sampling.presence_penalty, sampling.frequency_penalty, repetition)
    return np.array([temperature, max(sampling.top_p, 1e-9), sampling.min_p, *penalties], np.float32)
