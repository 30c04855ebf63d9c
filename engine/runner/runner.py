"""Turns a step into launches. Nothing here waits for the device."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import NamedTuple, Protocol

from torch import Tensor

from pagemill.engine.models.decoder import Decoder
from pagemill.engine.models.layers import ForwardContext
from pagemill.engine.runner.graphs import Buckets, Capture, Work
from pagemill.engine.runner.inputs import ImageInput, LateRow, Masks, StepInput
from pagemill.engine.runner.replay import ONE_TOKEN, replayed_decoder
from pagemill.engine.runner.sampler import Sampler, Samples
from pagemill.engine.runner.tables import SlotTables
from pagemill.engine.runner.upload import Shape, Upload, Uploader
from pagemill.engine.spec_decode.draft_pass import DraftPass
from pagemill.engine.spec_decode.drafter import Drafter, run_model
from pagemill.engine.spec_decode.head import DraftHead
from pagemill.engine.transfer import Download, Stopwatch
from pagemill.kernels.batch import Batch, Chunk, Pool
from pagemill.kernels.interface import Kernels
from pagemill.kernels.layout import Capacity


@dataclass(frozen=True)
class Launched:
    """A step whose forward pass has been queued on the device."""

    step: StepInput
    upload: Upload
    # This is None in a step that only encodes images.
    hidden: Tensor | None
    stopwatch: Stopwatch
    # This is a copy of the batch's tokens, made only if a grammar needs the drafter's drafts.
    drafted: Download | None = None

    def drafts(self, row: int) -> list[int]:
        """Returns a decode row's drafts. This may wait for the drafter, but not for the model's forward pass."""
        if self.drafted is None or row in self.step.ngram_drafts:
            return list(self.step.ngram_drafts.get(row, ()))
        offset = self.upload.offsets[row]
        return self.drafted.values[offset + 1 : offset + self.step.counts[row]]


class DraftKey(NamedTuple):
    """Identifies the CUDA graph of one pass of a drafter. No part of it depends on the number of drafts."""

    drafter: str
    shape: Shape
    first: bool  # This is true in a step's first pass.
    skip_rare: bool  # If true, the draft head leaves out the vocabulary's `RARE_TOKENS`.
    mrope: bool  # This is true if a row has an image. It is always false for a block drafter, which uses plain RoPE.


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
        drafters: dict[str, Drafter],
        draft_head: DraftHead,
        images: Images | None,
        with_lora: bool,
    ) -> None:
        self.model, self.kernels, self.pool, self.limits = model, kernels, pool, limits
        self.token_count, self.device = token_count, pool.data.device
        self.tables = SlotTables(pool.layout, limits, model.config.vocab_size, self.device)
        self.buckets, self.drafters, self.draft_head, self.images = buckets, drafters, draft_head, images
        lora = with_lora, model.extra_lora is not None
        self._uploader = Uploader(limits, self.buckets.most_tokens, self.tables.size, self.device, *lora)
        self._sampler = Sampler(model, token_count)
        # Steps with images (the first bool in these keys), and those with `Batch.extra_adapter` (the second), have
        # graphs of their own, so that other steps are not slowed.
        self.forward_graphs: dict[tuple[Shape, bool, bool], Work] = {}
        self.draft_graphs: dict[DraftKey, Work] = {}
        self._replayed = replayed_decoder(model, kernels)

    def forward(self, step: StepInput) -> Launched:
        stopwatch, decode = Stopwatch(self.device), step.decode_rows
        exact = Shape(sum(step.counts), decode, len(step.prefill_tokens))
        long_context = any(map(self.kernels.needs_eager, step.starts[decode:], step.counts[decode:]))
        eager = long_context or (step.images and (step.images.spans or not step.counts))
        bucket = self.buckets.shape_for(exact) if self.forward_graphs and not eager else None
        upload = self._uploader.send(step, bucket or exact, *self.tables.changes(step))
        self.tables.apply(upload.places, upload.values, step.admitted)
        if step.copies:
            self.kernels.copy_blocks(upload.copies, self.pool)
        mrope = self._take_images(step, upload) if step.images else False
        if not step.counts:
            return Launched(step, upload, None, stopwatch)
        self.kernels.begin_step(upload.batch, self.tables.slots)

        depth = step.device_drafts if self.drafters else 0
        if depth:
            self._make_drafts(step, upload.whole, depth, mrope, in_graphs=bucket is not None)
        drafted = Download(upload.batch.token) if depth and step.reports_drafts else None
        batch = _with_chunks(upload, step) if long_context else upload.batch
        extra = batch.extra_adapter is not None
        replayed = self._replayed if exact == ONE_TOKEN and not (mrope or extra) else None
        model = replayed or self.model
        hidden = self.forward_graphs[bucket, mrope, extra]() if bucket else self._run(model, batch, mrope)
        return Launched(step, upload, hidden, stopwatch, drafted)

    def sample(self, launched: Launched, masks: Masks) -> Samples:
        """Finishes a step. It must be called before the next `forward`, which reuses the step's buffers."""
        step, upload, samples = launched.step, launched.upload, Samples([])
        if launched.hidden is not None:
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

    @property
    def graph_result_bytes(self) -> int:
        """The memory for the hidden states that each forward graph holds permanently."""
        tokens = sum(shape.tokens for shape in self.buckets.shapes())
        graphs = (2 if self.images else 1) * (2 if self.model.extra_lora else 1)
        return graphs * tokens * self.model.config.hidden_size * self.model.dtype.itemsize

    def capture_graphs(self, capture: Capture) -> None:
        """Captures on batches that are all padding, so nothing is written. If one capture fails, no graph is kept."""
        forward, drafts, abridged = {}, {}, self.model.abridged()
        kinds = (True, False) if self.images else (False,)
        for shape, extra in product(self.buckets.shapes(), (True, False) if self.model.extra_lora else (False,)):
            upload = self._uploader.send(StepInput(), shape, *self.tables.changes(StepInput()), extra)
            for mrope in kinds:
                # This loads the kernels that cuBLAS picks for this shape, which cannot happen during a capture.
                self._run(abridged, upload.batch, mrope)
                forward[shape, mrope, extra] = capture(partial(self._run, self.model, upload.batch, mrope))
        for name in self.drafters:
            for key in self._draft_keys(name):
                self._draft(key, upload.whole)
                drafts[key] = capture(partial(self._draft, key, upload.whole))
        self.forward_graphs, self.draft_graphs = forward, drafts

    def _draft_keys(self, name: str) -> Iterator[DraftKey]:
        """Yields the keys of all of a drafter's graphs."""
        whole_block = self.drafters[name].whole_block
        firsts = (True,) if whole_block or self.limits.max_drafts == 1 else (True, False)
        mropes = (True, False) if self.images and not whole_block else (False,)
        for shape, first, mrope in product(self.buckets.draft_shapes(whole_block), firsts, mropes):
            for skip_rare in (False, True) if self.draft_head.can_skip(shape.tokens) else (False,):
                yield DraftKey(name, shape, first, skip_rare, mrope)

    def _make_drafts(self, step: StepInput, whole: Batch, depth: int, mrope: bool, in_graphs: bool) -> None:
        """Writes up to `depth` drafts for each decode row into the batch's tokens. `whole` is `Upload.whole`."""
        name, rows = step.drafter or next(iter(self.drafters)), step.decode_rows
        whole_block = self.drafters[name].whole_block
        exact = Shape(sum(step.counts[:rows]) if whole_block else rows, rows, 0)
        bucket = self.buckets.draft_shape_for(exact, whole_block) if in_graphs else None
        shape = bucket or exact
        skip_rare = step.skip_rare and self.draft_head.can_skip(shape.tokens)
        for index in range(1 if whole_block else depth):
            key = DraftKey(name, shape, index == 0, skip_rare, mrope and not whole_block)
            if bucket:
                self.draft_graphs[key]()
            else:
                self._draft(key, whole)

    def _take_images(self, step: StepInput, upload: Upload) -> bool:
        """Runs the step's image work, and returns whether its rows need M-RoPE."""
        assert self.images and step.images
        self.images.encode(step.images)
        if step.images.shifts:
            self.images.send(step, upload.offsets, upload.batch.tokens)
        return bool(step.images.shifts)

    def _run(self, model: Decoder, batch: Batch, mrope: bool) -> Tensor:
        if not (mrope and self.images):
            return run_model(model, self.drafters.values(), self._context(batch))
        context = self._context(self.images.with_mrope(batch))
        return run_model(model, self.drafters.values(), context, self.images.placed(partial(model.embed, context)))

    def _draft(self, key: DraftKey, whole: Batch) -> Tensor:
        tokens, rows, _ = key.shape
        add_mrope = partial(self.images.with_mrope, like=whole.offset[:rows]) if key.mrope and self.images else None
        logits = partial(self.draft_head.logits, self.model, self.kernels, key.skip_rare)
        draft_pass = DraftPass(rows, tokens, key.first, self.token_count, logits, add_mrope)
        context = self._context(replace(whole, decode_rows=rows))
        return self.drafters[key.drafter].draft(self.model, context, draft_pass)

    def _context(self, batch: Batch) -> ForwardContext:
        return ForwardContext(self.kernels, batch, self.tables.slots, self.pool)


def _with_chunks(upload: Upload, step: StepInput) -> Batch:
    rows = list(zip(step.slots, upload.offsets, step.counts, step.starts))[step.decode_rows :]
    return replace(upload.batch, chunks=tuple(Chunk(*row) for row in rows))
