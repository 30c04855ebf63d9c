"""Turns a plan into launches. Nothing here waits for the device."""

from dataclasses import dataclass, replace
from functools import partial
from typing import cast

from torch import Tensor

from pagemill.engine.guide import RowMasks
from pagemill.engine.models.decoder import Decoder
from pagemill.engine.models.layers import ForwardContext
from pagemill.engine.runner.drafter import write_drafts
from pagemill.engine.runner.graphs import Buckets, Capture, Work
from pagemill.engine.runner.sampler import Sampler, Samples
from pagemill.engine.runner.tables import SeatTables
from pagemill.engine.runner.upload import Shape, Upload, Uploader
from pagemill.engine.sequence import EngineSequence, sequence_of
from pagemill.engine.transfer import Download, Stopwatch
from pagemill.kernels.batch import Batch, Chunk, Pool
from pagemill.kernels.interface import Kernels
from pagemill.scheduler.plan import Plan, SchedulerConfig


@dataclass(frozen=True)
class Launched:
    """A step whose forward pass is on its way."""

    plan: Plan
    upload: Upload
    hidden: Tensor
    stopwatch: Stopwatch
    drafted: Download | None = None  # the batch's tokens, if a guide needs to know the MTP head's drafts

    def drafts(self, index: int) -> list[int]:
        """Of a guided decode row. This may wait for the drafter, while the device goes on to the model."""
        row, offset = self.plan.decode[index], self.upload.offsets[index]
        return self.drafted.values[offset + 1 : offset + row.count] if self.drafted else list(row.guesses)


@dataclass(frozen=True)
class Resampled:
    """Rows whose masks came after their step, on their way to a token each."""

    sequences: list[EngineSequence]
    samples: Samples
    stopwatch: Stopwatch


class Runner:
    def __init__(
        self,
        model: Decoder,
        kernels: Kernels,
        pool: Pool,
        limits: SchedulerConfig,
        token_count: int,
        graph_tokens: int = 0,
    ) -> None:
        self.model, self.kernels, self.pool, self.limits = model, kernels, pool, limits
        self.token_count, self.device = token_count, pool.data.device
        self.tables = SeatTables(pool.layout, limits, model.head.rows, self.device)
        self.buckets = Buckets(limits, graph_tokens)
        self._uploader = Uploader(limits, self.buckets.most_tokens, self.tables.size, self.device)
        self._sampler = Sampler(model.head, token_count)
        self._forward_graphs: dict[Shape, Work] = {}
        self._draft_graphs: dict[tuple[int, int], Work] = {}

    def forward(self, plan: Plan) -> Launched:
        stopwatch = Stopwatch(self.device)
        counts = [row.count for row in plan.decode]
        exact = Shape(sum(counts) + sum(row.count for row in plan.prefill), len(counts), len(plan.prefill))
        long = any(self.kernels.shuns_graphs(row.start, row.count) for row in plan.prefill)
        bucket = self.buckets.shape_for(exact) if self._forward_graphs and not long else None
        seated = cast(list[EngineSequence], plan.seated)
        upload = self._uploader.send(plan, bucket or exact, *self.tables.changes(plan, seated))
        self.tables.apply(upload.places, upload.values, seated)
        if plan.copies:
            self.kernels.copy_blocks(upload.copies, self.pool)
        self.kernels.begin_step(upload.batch, self.tables.seats)

        depth = max(counts, default=1) - 1
        if depth and self.model.mtp:
            if bucket:
                self._draft_graphs[self.buckets.draft_rows(len(counts)), depth]()
            else:
                self._draft(upload.whole, len(counts), depth)
        guided = depth and self.model.mtp and any(sequence_of(row).guide for row in plan.decode)
        drafted = Download(upload.batch.token) if guided else None
        batch = _with_chunks(upload, plan) if long else upload.batch
        hidden = self._forward_graphs[bucket]() if bucket else self.model(self._step(batch))
        return Launched(plan, upload, hidden, stopwatch, drafted)

    def sample(self, launched: Launched, masks: dict[EngineSequence, RowMasks]) -> Samples:
        """The rest of the step. It comes before the next `forward`, which reuses its buffers."""
        plan, upload = launched.plan, launched.upload
        samples = self._sampler(plan, upload, launched.hidden, self._step(upload.batch), masks)
        if plan.saves:
            self.kernels.copy_blocks(upload.saves, self.pool)
        launched.stopwatch.stop()
        return samples

    def resample(self, rows: list[tuple[EngineSequence, Tensor, RowMasks]]) -> Resampled:
        """From the logits that `sample` kept. The sequences still have their seats, and no row since then."""
        stopwatch = Stopwatch(self.device)
        samples = self._sampler.resample(rows, self._step)
        stopwatch.stop()
        return Resampled([sequence for sequence, _, _ in rows], samples, stopwatch)

    def capture_graphs(self, capture: Capture) -> None:
        """Over batches that are all padding, so that nothing is written. If one capture fails, no graph is kept."""
        forward, drafts, abridged = {}, {}, self.model.abridged()
        for shape in self.buckets.shapes():
            upload = self._uploader.send(Plan(), shape, *self.tables.changes(Plan(), []))
            abridged(self._step(upload.batch))  # loads the kernels that cuBLAS picks for this shape
            forward[shape] = capture(partial(self.model, self._step(upload.batch)))
        for rows in self.buckets.all_draft_rows() if self.model.mtp else []:
            self._draft(upload.whole, rows, min(self.limits.max_depth, 2))
            for depth in range(self.limits.max_depth, 0, -1):
                drafts[rows, depth] = capture(partial(self._draft, upload.whole, rows, depth))
        self._forward_graphs, self._draft_graphs = forward, drafts

    def _draft(self, whole: Batch, rows: int, depth: int) -> Tensor:
        return write_drafts(self.model, self._step(replace(whole, decode_rows=rows)), rows, depth, self.token_count)

    def _step(self, batch: Batch) -> ForwardContext:
        return ForwardContext(self.kernels, batch, self.tables.seats, self.pool)


def _with_chunks(upload: Upload, plan: Plan) -> Batch:
    rows = zip(plan.prefill, upload.offsets[len(plan.decode) :])
    return replace(upload.batch, chunks=tuple(Chunk(row.seat, offset, row.count, row.start) for row, offset in rows))
