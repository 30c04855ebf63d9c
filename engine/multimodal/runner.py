"""The runner's image state: images being encoded, the encoder cache, and the M-RoPE positions of a step's tokens."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from pagemill.engine.multimodal.tower import Encoding, Tower
from pagemill.engine.runner.inputs import ImageInput, StepInput
from pagemill.engine.transfer import staged, to_device
from pagemill.kernels.batch import Batch


class ImageRunner:
    """The scheduler decides which embeddings stay cached, and thereby bounds the memory."""

    def __init__(self, tower: Tower, most_tokens: int) -> None:
        self.tower, self._device = tower, tower.table.device
        self._encodings: dict[bytes, Encoding] = {}
        self.embeddings: dict[bytes, Tensor] = {}
        # [tokens, 3]: each token's time, height and width, minus its index in its sequence. Graphs capture its address.
        self._shifts = torch.zeros((most_tokens, 3), dtype=torch.int32, device=self._device)
        # These image embeddings go into the current step, each from the given token index on.
        self._pending: list[tuple[int, Tensor]] = []

    def encode(self, images: ImageInput) -> None:
        for key in images.dropped:
            self._encodings.pop(key, None)
            self.embeddings.pop(key, None)
        for work in images.encodes:
            if (image := work.image) is not None:
                pixels = np.frombuffer(bytearray(image.pixels), np.uint8)
                shaped = pixels.reshape(image.rows * self.tower.spec.side, -1, 3)
                self._encodings[work.key] = Encoding(self.tower, to_device(shaped, self._device))
            self._encodings[work.key].advance(work.pieces)
            if self._encodings[work.key].finished:
                self.embeddings[work.key] = self._encodings.pop(work.key).embeddings

    def send(self, step: StepInput, offsets: list[int], tokens: int) -> None:
        """Uploads a step's M-RoPE offsets. `offsets` has each row's first token, and `tokens` includes padding."""
        assert step.images is not None
        shifts = np.zeros((tokens, 3), np.int32)
        for row, shift in step.images.shifts.items():
            shifts[offsets[row] : offsets[row] + step.counts[row]] = shift
        for span in step.images.spans:
            index = np.arange(span.first, span.first + span.count)
            at, end = offsets[span.row] + span.offset, offsets[span.row] + step.counts[span.row]
            self._pending.append((at, self.embeddings[span.key][span.first : span.first + span.count]))
            places = np.stack((0 * index, *divmod(index, span.columns)), 1)
            shifts[at : at + span.count] += (places - index[:, None]).astype(np.int32)
            shifts[at + span.count : end] += max(span.rows, span.columns) - span.rows * span.columns
        self._shifts[:tokens].copy_(staged(shifts, self._device), non_blocking=True)

    def with_mrope(self, batch: Batch, like: Tensor | None = None) -> Batch:
        """Returns the batch with M-RoPE `angles`. If given, token i uses the offsets of the step's token `like[i]`."""
        shifts = self._shifts[: batch.tokens] if like is None else self._shifts.index_select(0, like)
        return replace(batch, angles=self.tower.mrope(batch.position, shifts))

    def placed(self, embed: Callable[[], Tensor]) -> Tensor | None:
        """Returns the step's embeddings with image embeddings at the placeholders, or None if it has none."""
        if not self._pending:
            return None
        embedded, pending, self._pending = embed(), self._pending, []
        for at, rows in pending:
            embedded[at : at + len(rows)] = rows
        return embedded
