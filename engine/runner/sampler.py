"""Samples tokens from hidden states, with logit bias, grammar masks and logprobs for the requests that use them."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding

from pagemill.engine.ipc.messages import Logprob
from pagemill.engine.models.decoder import Decoder
from pagemill.engine.models.layers import ForwardContext
from pagemill.engine.runner.inputs import LOGIT_ROWS, Extras, LateRow, Masks, Scoring, StepInput
from pagemill.engine.runner.logprobs import SLAB_ROWS, Scores, score
from pagemill.engine.runner.processed import processed_logits
from pagemill.engine.runner.upload import Upload
from pagemill.engine.transfer import to_device, to_host, unthreaded
from pagemill.kernels.batch import INVALID, MAX_COUNT, REJECTED, Batch


@dataclass
class Samples:
    """A step's results, by row. They may be read once the step has been waited for."""

    # This has each row's range of indexes in `sampled`.
    spans: list[range]
    sampled: Tensor = field(default_factory=lambda: torch.empty(0))
    # A row maps to its scores, its first index in them, and the logprobs that it asked for.
    scores: dict[int, tuple[Scores, int, Extras]] = field(default_factory=dict)
    prompt_scores: list[tuple[Scoring, Scores]] = field(default_factory=list)

    def tokens(self) -> list[list[int]]:
        sampled = self.sampled.tolist()
        rows = [sampled[span.start : span.stop] for span in self.spans]
        return [row[: row.index(REJECTED)] if REJECTED in row else row for row in rows]

    def logprobs(self, row: int, count: int) -> list[Logprob]:
        scores, first, extras = self.scores[row]
        return scores.read(slice(first, first + count), extras.logprobs or 0, extras.logprob_token_ids)

    def prompt_logprobs(self) -> dict[int, list[Logprob]]:
        found: dict[int, list[Logprob]] = {}
        for scoring, scores in self.prompt_scores:
            found.setdefault(scoring.row, []).extend(scores.read(slice(None), scoring.top))
        return found


class _Special(NamedTuple):
    """A row that has a logit bias, a grammar mask or logprobs."""

    row: int
    slot: int
    # These are the row's indexes in the current slab of logits.
    span: range
    extras: Extras


class Sampler:
    def __init__(self, model: Decoder, token_count: int) -> None:
        self._head, self._extra_lora, self._tp_group = model.head, model.extra_lora, model.tp_group
        self._token_count = token_count
        # This keeps, by slot and on the host, the logits of rows whose mask was late.
        self._late: dict[int, Tensor] = {}

    def __call__(
        self, step: StepInput, upload: Upload, hidden: Tensor, context: ForwardContext, masks: Masks
    ) -> Samples:
        kernels, batch, slots, pool = context
        logits_indices, counts = upload.logits_indices, step.counts[: step.decode_rows] + [1] * len(step.prefill_tokens)
        spans = [range(at, at + count if at >= 0 else at) for at, count in zip(upload.first_samples, counts)]
        samples, drawn = Samples(spans), []
        # In a decode step that samples after every token, the hidden states need no gather.
        leading = not step.prefill_tokens and len(logits_indices) == sum(counts)
        for slab in _slabs(spans, len(logits_indices)):
            special = [
                _Special(row, step.slots[row], range(span.start - slab.start, span.stop - slab.start), extras)
                for row, extras in step.extras.items()
                if slab.start <= (span := spans[row]).start < slab.stop
            ]
            logits = self._logits(hidden, slab if leading else logits_indices[slab], context)
            drawn.append(self._draw(logits, special, masks, logits_indices[slab], context, samples))
            # This frees one slab's logits before the next slab's are allocated.
            del logits
        sampled = drawn[0] if drawn else logits_indices  # With no samples, `logits_indices` is empty too.
        if len(drawn) > 1:
            sampled = torch.cat(drawn)
        _void_unmasked(upload, masks, sampled, samples)
        kernels.end_step(self._tp_group.broadcast(sampled), hidden, batch, slots, pool)
        samples.sampled = to_host(sampled)
        for scoring in step.scoring:
            samples.prompt_scores += self._score_prompt(scoring, hidden, upload.offsets[scoring.row], context)
        return samples

    def sample_late(self, rows: list[LateRow], context_of: Callable[[Batch], ForwardContext]) -> Samples:
        """Samples one token for each row. The slot's next row uploads that token, so only `token_counts` is updated."""
        samples, drawn = Samples([range(at, at + 1) for at in range(len(rows))]), []
        device, masks = self._head.data.device, {index: row.masks for index, row in enumerate(rows)}
        for first in range(0, len(rows), SLAB_ROWS):
            slab = rows[first : first + SLAB_ROWS]
            context = context_of(_one_token_each(slab, device))
            with unthreaded(device):
                logits = torch.stack([self._late.pop(row.slot).to(device, non_blocking=True) for row in slab])
            special = [_Special(first + at, row.slot, range(at, at + 1), row.extras) for at, row in enumerate(slab)]
            drawn.append(self._draw(logits, special, masks, context.batch.first_sample, context, samples))
            token_counts = context.slots.token_counts
            places = context.batch.slot.long() * token_counts.shape[1] + drawn[-1].clamp(min=0)
            counts = token_counts.view(-1)[places]
            token_counts.view(-1).index_copy_(0, places, torch.where(counts >> 1 < MAX_COUNT, counts + 2, counts))
        samples.sampled = to_host(torch.cat(drawn))
        return samples

    def _logits(self, hidden: Tensor, tokens: Tensor | slice, context: ForwardContext) -> Tensor:
        """Returns the logits that follow these tokens of the batch."""
        hidden = hidden[tokens] if isinstance(tokens, slice) else hidden.index_select(0, tokens)
        logits = context.kernels.linear(hidden, self._head)
        if self._extra_lora:
            self._extra_lora.add_to_logits(context, tokens, hidden, logits)
        return self._tp_group.all_gather(logits)

    def _draw(
        self, logits: Tensor, special: list[_Special], masks: Masks, indices: Tensor, step: ForwardContext, out: Samples
    ) -> Tensor:
        """Samples one slab of logits, and records its logprobs in `out`. `indices` is the slab's `logits_indices`."""
        scored = [each for each in special if each.extras.logprobs is not None]
        if raw := [each for each in scored if not each.extras.processed]:
            raw_rows = _logit_rows(raw, logits.device)
            raw_logits = logits[raw_rows]
        if masked := [(slot, span, masks[row]) for row, slot, span, _ in special if row in masks]:
            with unthreaded(logits.device):
                self._late |= {slot: to_host(logits[span.start].clone()) for slot, span, own in masked if not own}
                _apply_masks(logits, [pair for _, span, own in masked for pair in zip(span, own)])
        # Biases are added after late rows' logits are saved, because those rows pass through here again.
        _add_biases(logits, special)
        sampled = step.kernels.sample(logits, indices, step.batch, step.slots, self._token_count)
        if raw:
            self._score(raw, raw_logits.split(SLAB_ROWS), sampled[raw_rows], out)
        if processed := [each for each in scored if each.extras.processed]:
            rows = _logit_rows(processed, logits.device)
            # A row's sample number i follows i of its drafts.
            asked = [(own, i) for *_, span, extras in processed if (own := extras.processed) for i in range(len(span))]
            slabs = processed_logits(logits, rows, indices, sampled, asked, step, self._token_count)
            self._score(processed, slabs, sampled[rows], out)
        return sampled

    def _score(self, rows: list[_Special], slabs: Iterable[Tensor], sampled: Tensor, out: Samples) -> None:
        """Records the logprobs of these rows. `slabs` and `sampled` have only their samples' logits and tokens."""
        top = max(0 if each.extras.logprob_token_ids else each.extras.logprobs or 0 for each in rows)
        listed = [each.extras.logprob_token_ids for each in rows for _ in each.span]
        scores, first = score(slabs, sampled, top, self._token_count, listed), 0
        for row, _, span, extras in rows:
            out.scores[row] = scores, first, extras
            first += len(span)

    def _score_prompt(
        self, scoring: Scoring, hidden: Tensor, offset: int, context: ForwardContext
    ) -> Iterator[tuple[Scoring, Scores]]:
        """Computes the logprobs of a row's prompt tokens. `offset` is the index of the row's first token."""
        for first in range(0, len(scoring.targets), SLAB_ROWS):
            targets = to_device(np.array(scoring.targets[first : first + SLAB_ROWS]), hidden.device)
            start = offset + scoring.first + first
            logits = self._logits(hidden, slice(start, start + len(targets)), context)
            yield scoring, score([logits], targets, scoring.top, self._token_count, listed=[])


def _slabs(spans: list[range], samples: int) -> Iterator[slice]:
    """Splits the samples into slices of at most LOGIT_ROWS, keeping each row's samples in one slice."""
    first = 0
    if samples > LOGIT_ROWS:
        for span in spans:
            if span.stop - first > LOGIT_ROWS:
                yield slice(first, span.start)
                first = span.start
    if samples:
        yield slice(first, samples)


def _logit_rows(rows: list[_Special], device: torch.device) -> Tensor:
    return to_device(np.array([sample for each in rows for sample in each.span]), device)


def _void_unmasked(upload: Upload, masks: Masks, sampled: Tensor, samples: Samples) -> None:
    """Discards samples that had no mask, by rejecting the draft before them. A row with no mask gets no token."""
    drafts, firsts = [], []
    for row, known in masks.items():
        if not known:
            firsts.append(samples.spans[row].start)
            samples.spans[row] = range(0)
        elif len(known) < len(samples.spans[row]):
            drafts.append(upload.offsets[row] + len(known))
    # No sample equals REJECTED and no draft equals INVALID, so `end_step` accepts nothing from these places on.
    for tensor, places, value in ((upload.batch.token, drafts, REJECTED), (sampled, firsts, INVALID)):
        if places:
            tensor.index_fill_(0, to_device(np.array(places), tensor.device), value)


def _one_token_each(rows: list[LateRow], device: torch.device) -> Batch:
    """Returns a batch that is only for sampling, which needs just each row's slot and position."""
    fields = {
        "slot": [row.slot for row in rows],
        "token": [0] * len(rows),
        "count": [1] * len(rows),
        **dict.fromkeys(("position", "start"), tuple(row.position for row in rows)),
        **dict.fromkeys(("row", "offset", "first_sample"), range(len(rows))),
    }
    return Batch(len(rows), chunks=(), **{name: to_device(np.array(x, np.int32), device) for name, x in fields.items()})


def _add_biases(logits: Tensor, special: list[_Special]) -> None:
    biases = [(sample, each.extras.logit_bias) for each in special for sample in each.span]
    places = [sample * logits.shape[1] + token for sample, bias in biases for token in bias]
    if places:
        values = np.array([value for _, bias in biases for value in bias.values()], np.float32)
        device_values = to_device(values, logits.device).to(logits.dtype)
        logits.view(-1).index_add_(0, to_device(np.array(places), logits.device), device_values)


def _apply_masks(logits: Tensor, pairs: list[tuple[int, np.ndarray | None]]) -> None:
    masks = [(sample, mask) for sample, mask in pairs if mask is not None]
    # On a CPU, rows are masked one at a time, so that the biases stay in the cache.
    slab = 1 if logits.is_cpu else SLAB_ROWS
    for first in range(0, len(masks), slab):
        rows, words = (to_device(np.stack(part), logits.device) for part in zip(*masks[first : first + slab]))
        # [rows, bytes] -> [rows, bytes * 8]. On a CPU, one lookup for each byte is several times faster than shifts.
        bias = embedding(words.view(torch.uint8).int(), _byte_biases(logits.dtype, logits.device)).flatten(1)
        logits.index_add_(0, rows, bias[:, : logits.shape[1]])


@cache
def _byte_biases(dtype: torch.dtype, device: torch.device) -> Tensor:
    """Returns [256, 8]: for each value of a mask's byte, 0 for the tokens that it allows and -inf for the others."""
    allowed = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
    return to_device(np.where(allowed, 0, -np.inf).astype(np.float32), device).to(dtype)
