"""Turns a step into launches. Nothing here waits for the device."""

from dataclasses import dataclass, replace
from functools import partial

from torch import Tensor

from pagemill.engine.models.decoder import Decoder
from pagemill.engine.models.layers import ForwardContext
from pagemill.engine.runner.drafter import write_drafts
from pagemill.engine.runner.graphs import Buckets, Capture, Work
from pagemill.engine.runner.inputs import LateRow, Masks, StepInput
from pagemill.engine.runner.sampler import Sampler, Samples
from pagemill.engine.runner.tables import SeatTables
from pagemill.engine.runner.upload import Shape, Upload, Uploader
from pagemill.engine.transfer import Download, Stopwatch
from pagemill.kernels.batch import Batch, Chunk, Pool
from pagemill.kernels.interface import Kernels
from pagemill.kernels.layout import Capacity


@dataclass(frozen=True)
class Launched:
    """A step whose forward pass is on its way."""

    step: StepInput
    upload: Upload
    hidden: Tensor
    stopwatch: Stopwatch
    drafted: Download | None = None  # the batch's tokens, if a guide needs to know the MTP head's drafts

    def drafts(self, row: int) -> list[int]:
        """Of a decode row. This may wait for the drafter, while the device goes on to the model."""
        if self.drafted is None:
            return list(self.step.ngram_drafts.get(row, ()))
        offset = self.upload.offsets[row]
        return self.drafted.values[offset + 1 : offset + self.step.counts[row]]


class Runner:
    def __init__(
        self,
        model: Decoder,
        kernels: Kernels,
        pool: Pool,
        limits: Capacity,
        token_count: int,
        graph_tokens: int = 0,
    ) -> None:
        self.model, self.kernels, self.pool, self.limits = model, kernels, pool, limits
        self.token_count, self.device = token_count, pool.data.device
        self.tables = SeatTables(pool.layout, limits, model.config.vocab_size, self.device)
        self.buckets = Buckets(limits, graph_tokens)
        self._uploader = Uploader(limits, self.buckets.most_tokens, self.tables.size, self.device, bool(model.bank))
        self._sampler = Sampler(model.head, token_count, model.ranks)
        self._forward_graphs: dict[Shape, Work] = {}
        self._draft_graphs: dict[tuple[int, int], Work] = {}

    def forward(self, step: StepInput) -> Launched:
        stopwatch, decode = Stopwatch(self.device), step.decode_rows
        exact = Shape(sum(step.counts), decode, len(step.prefill_tokens))
        long = any(map(self.kernels.shuns_graphs, step.starts[decode:], step.counts[decode:]))
        bucket = self.buckets.shape_for(exact) if self._forward_graphs and not long else None
        upload = self._uploader.send(step, bucket or exact, *self.tables.changes(step))
        self.tables.apply(upload.places, upload.values, step.seated)
        if step.copies:
            self.kernels.copy_blocks(upload.copies, self.pool)
        self.kernels.begin_step(upload.batch, self.tables.seats)

        depth = max(step.counts[:decode], default=1) - 1 if self.model.mtp else 0
        if depth and bucket:
            self._draft_graphs[self.buckets.draft_rows(decode), depth]()
        elif depth:
            self._draft(upload.whole, decode, depth)
        drafted = Download(upload.batch.token) if depth and step.reports_drafts else None
        batch = _with_chunks(upload, step) if long else upload.batch
        hidden = self._forward_graphs[bucket]() if bucket else self.model(self._context(batch))
        return Launched(step, upload, hidden, stopwatch, drafted)

    def sample(self, launched: Launched, masks: Masks) -> Samples:
        """The rest of the step. It comes before the next `forward`, which reuses its buffers."""
        step, upload = launched.step, launched.upload
        samples = self._sampler(step, upload, launched.hidden, self._context(upload.batch), masks)
        if step.saves:
            self.kernels.copy_blocks(upload.saves, self.pool)
        launched.stopwatch.stop()
        return samples

    def sample_late(self, rows: list[LateRow]) -> tuple[Samples, Stopwatch]:
        stopwatch = Stopwatch(self.device)
        samples = self._sampler.sample_late(rows, self._context)
        stopwatch.stop()
        return samples, stopwatch

    def capture_graphs(self, capture: Capture) -> None:
        """Over batches that are all padding, so that nothing is written. If one capture fails, no graph is kept."""
        forward, drafts, abridged = {}, {}, self.model.abridged()
        for shape in self.buckets.shapes():
            upload = self._uploader.send(StepInput(), shape, *self.tables.changes(StepInput()))
            abridged(self._context(upload.batch))  # loads the kernels that cuBLAS picks for this shape
            forward[shape] = capture(partial(self.model, self._context(upload.batch)))
        for rows in self.buckets.all_draft_rows() if self.model.mtp else []:
            self._draft(upload.whole, rows, min(self.limits.max_depth, 2))
            for depth in range(self.limits.max_depth, 0, -1):
                drafts[rows, depth] = capture(partial(self._draft, upload.whole, rows, depth))
        self._forward_graphs, self._draft_graphs = forward, drafts

    def _draft(self, whole: Batch, rows: int, depth: int) -> Tensor:
        return write_drafts(self.model, self._context(replace(whole, decode_rows=rows)), rows, depth, self.token_count)

    def _context(self, batch: Batch) -> ForwardContext:
        return ForwardContext(self.kernels, batch, self.tables.seats, self.pool)


def _with_chunks(upload: Upload, step: StepInput) -> Batch:
    rows = list(zip(step.seats, upload.offsets, step.counts, step.starts))[step.decode_rows :]
    return replace(upload.batch, chunks=tuple(Chunk(*row) for row in rows))
