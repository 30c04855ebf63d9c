"""Turns a step into launches. Nothing here waits for the device."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Protocol

from torch import Tensor

from pagemill.engine.models.decoder import Decoder
from pagemill.engine.models.layers import ForwardContext
from pagemill.engine.runner.graphs import Buckets, Capture, Work
from pagemill.engine.runner.inputs import ImageInput, LateRow, Masks, StepInput
from pagemill.engine.runner.sampler import Sampler, Samples
from pagemill.engine.runner.tables import SlotTables
from pagemill.engine.runner.upload import Shape, Upload, Uploader
from pagemill.engine.spec_decode.drafter import Drafter, run_model
from pagemill.engine.transfer import Download, Stopwatch
from pagemill.kernels.batch import Batch, Chunk, Pool
from pagemill.kernels.interface import Kernels
from pagemill.kernels.layout import Capacity


@dataclass(frozen=True)
class Launched:
    """A step whose forward pass is on its way."""

    step: StepInput
    upload: Upload
    hidden: Tensor | None  # None in a step that only encodes images
    stopwatch: Stopwatch
    drafted: Download | None = None  # the batch's tokens, if a guide needs to know the MTP head's drafts

    def drafts(self, row: int) -> list[int]:
        """Of a decode row. This may wait for the drafter, while the device goes on to the model."""
        if self.drafted is None:
            return list(self.step.ngram_drafts.get(row, ()))
        offset = self.upload.offsets[row]
        return self.drafted.values[offset + 1 : offset + self.step.counts[row]]


class Images(Protocol):
    """This is what the runner needs from `multimodal.ImageRunner`, whose docstrings explain the methods."""

    def encode(self, images: ImageInput) -> None: ...

    def send(self, step: StepInput, offsets: list[int], tokens: int) -> None: ...

    def with_mrope(self, batch: Batch, like: Tensor | None = None) -> Batch: ...

    def placed(self, embed: Callable[[], Tensor]) -> Tensor | None: ...


class Runner:
    def __init__(
        self,
        model: Decoder,
        kernels: Kernels,
        pool: Pool,
        limits: Capacity,
        token_count: int,
        buckets: Buckets,
        drafter: Drafter | None,
        images: Images | None,
        with_lora: bool,
    ) -> None:
        self.model, self.kernels, self.pool, self.limits = model, kernels, pool, limits
        self.token_count, self.device = token_count, pool.data.device
        self.tables = SlotTables(pool.layout, limits, model.config.vocab_size, self.device)
        self.buckets, self.drafter, self.images = buckets, drafter, images
        self._uploader = Uploader(limits, self.buckets.most_tokens, self.tables.size, self.device, with_lora)
        self._sampler = Sampler(model.head, token_count, model.tp_group)
        # A step in which some sequence has an image is `shifted`. It has graphs of its own, so text pays nothing.
        self.forward_graphs: dict[tuple[Shape, bool], Work] = {}
        self.draft_graphs: dict[tuple[int, int, bool], Work] = {}

    def forward(self, step: StepInput) -> Launched:
        stopwatch, decode = Stopwatch(self.device), step.decode_rows
        exact = Shape(sum(step.counts), decode, len(step.prefill_tokens))
        long = any(map(self.kernels.needs_eager, step.starts[decode:], step.counts[decode:]))
        eager = long or (step.images and (step.images.spans or not step.counts))
        bucket = self.buckets.shape_for(exact) if self.forward_graphs and not eager else None
        upload = self._uploader.send(step, bucket or exact, *self.tables.changes(step))
        self.tables.apply(upload.places, upload.values, step.admitted)
        if step.copies:
            self.kernels.copy_blocks(upload.copies, self.pool)
        shifted = self._take_images(step, upload) if step.images else False
        if not step.counts:
            return Launched(step, upload, None, stopwatch)
        self.kernels.begin_step(upload.batch, self.tables.slots)

        depth = max(step.counts[:decode], default=1) - 1 if self.drafter else 0
        if depth and bucket and (draft_rows := self.buckets.draft_rows(decode)):
            self.draft_graphs[draft_rows, depth, shifted]()
        elif depth:
            self._draft(upload.whole, decode, depth, shifted)
        drafted = Download(upload.batch.token) if depth and step.reports_drafts else None
        batch = _with_chunks(upload, step) if long else upload.batch
        hidden = self.forward_graphs[bucket, shifted]() if bucket else self._run(self.model, batch, shifted)
        return Launched(step, upload, hidden, stopwatch, drafted)

    def sample(self, launched: Launched, masks: Masks) -> Samples:
        """The rest of the step. It comes before the next `forward`, which reuses its buffers."""
        step, upload, hidden = launched.step, launched.upload, launched.hidden
        samples = (
            Samples([]) if hidden is None else self._sampler(step, upload, hidden, self._context(upload.batch), masks)
        )
        if step.saves:
            self.kernels.copy_blocks(upload.saves, self.pool)
        launched.stopwatch.stop()
        return samples

    def sample_late(self, rows: list[LateRow]) -> tuple[Samples, Stopwatch]:
        stopwatch = Stopwatch(self.device)
        samples = self._sampler.sample_late(rows, self._context)
        stopwatch.stop()
        return samples, stopwatch

    @property
    def graph_result_bytes(self) -> int:
        """Each graph of the forward pass keeps its hidden states for good."""
        tokens = sum(shape.tokens for shape in self.buckets.shapes()) * (2 if self.images else 1)
        return tokens * self.model.config.hidden_size * self.model.dtype.itemsize

    def capture_graphs(self, capture: Capture) -> None:
        """Over batches that are all padding, so that nothing is written. If one capture fails, no graph is kept."""
        forward, drafts, abridged = {}, {}, self.model.abridged()
        kinds = (True, False) if self.images else (False,)
        for shape in self.buckets.shapes():
            upload = self._uploader.send(StepInput(), shape, *self.tables.changes(StepInput()))
            for shifted in kinds:
                self._run(abridged, upload.batch, shifted)  # loads the kernels that cuBLAS picks for this shape
                forward[shape, shifted] = capture(partial(self._run, self.model, upload.batch, shifted))
        for rows, shifted in product(self.buckets.all_draft_rows() if self.drafter else [], kinds):
            self._draft(upload.whole, rows, min(self.limits.max_drafts, 2), shifted)
            for depth in range(self.limits.max_drafts, 0, -1):
                drafts[rows, depth, shifted] = capture(partial(self._draft, upload.whole, rows, depth, shifted))
        self.forward_graphs, self.draft_graphs = forward, drafts

    def _take_images(self, step: StepInput, upload: Upload) -> bool:
        """Whether the step is shifted."""
        assert self.images and step.images
        self.images.encode(step.images)
        if step.images.shifts:
            self.images.send(step, upload.offsets, upload.batch.tokens)
        return bool(step.images.shifts)

    def _run(self, model: Decoder, batch: Batch, shifted: bool) -> Tensor:
        if not (shifted and self.images):
            return run_model(model, self.drafter, self._context(batch))
        context = self._context(self.images.with_mrope(batch))
        return run_model(model, self.drafter, context, self.images.placed(partial(model.embed, context)))

    def _draft(self, whole: Batch, rows: int, depth: int, shifted: bool) -> Tensor:
        turn = partial(self.images.with_mrope, like=whole.offset[:rows]) if shifted and self.images else None
        context = self._context(replace(whole, decode_rows=rows))
        assert self.drafter is not None
        return self.drafter.draft(self.model, context, rows, depth, self.token_count, turn)

    def _context(self, batch: Batch) -> ForwardContext:
        return ForwardContext(self.kernels, batch, self.tables.slots, self.pool)


def _with_chunks(upload: Upload, step: StepInput) -> Batch:
    rows = list(zip(step.slots, upload.offsets, step.counts, step.starts))[step.decode_rows :]
    return replace(upload.batch, chunks=tuple(Chunk(*row) for row in rows))
