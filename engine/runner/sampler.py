"""From hidden states to tokens, with the extras that some requests ask for: bias, masks and logprobs."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding

from pagemill.engine.guide import RowMasks
from pagemill.engine.ipc.messages import Logprob
from pagemill.engine.models.layers import ForwardContext
from pagemill.engine.runner.logprobs import SLAB_ROWS, Scores, score
from pagemill.engine.runner.upload import Upload
from pagemill.engine.sequence import EngineSequence, sequence_of
from pagemill.engine.start.sizing import LOGIT_ROWS
from pagemill.engine.transfer import to_device, to_host
from pagemill.engine.weights.layout import one_thread
from pagemill.kernels.batch import INVALID, MAX_COUNT, REJECTED, Batch
from pagemill.kernels.weights import Matrix
from pagemill.scheduler.plan import Plan, Row


@dataclass
class Samples:
    """A step's results. They may be read once the step has been waited for."""

    spans: list[range]  # of each row among the samples
    sampled: Tensor = field(default_factory=lambda: torch.empty(0))
    scores: dict[EngineSequence, tuple[Scores, int]] = field(
        default_factory=dict
    )  # with the sequence's first row there
    prompt_scores: list[tuple[EngineSequence, Scores]] = field(default_factory=list)
    late: dict[EngineSequence, Tensor] = field(
        default_factory=dict
    )  # on the host: the logits of each row that had no mask

    def tokens(self) -> list[list[int]]:
        sampled = self.sampled.tolist()
        rows = [sampled[span.start : span.stop] for span in self.spans]
        return [row[: row.index(REJECTED)] if REJECTED in row else row for row in rows]

    def logprobs(self, sequence: EngineSequence, count: int) -> list[Logprob] | None:
        if sequence not in self.scores:
            return None
        scores, first = self.scores[sequence]
        return scores.read(slice(first, first + count), sequence.request.logprobs or 0)

    def prompt_logprobs(self) -> dict[EngineSequence, list[Logprob]]:
        found: dict[EngineSequence, list[Logprob]] = {}
        for sequence, scores in self.prompt_scores:
            found.setdefault(sequence, []).extend(scores.read(slice(None), sequence.request.prompt_logprobs or 0))
        return found


class Sampler:
    def __init__(self, head: Matrix, token_count: int) -> None:
        self._head, self._token_count = head, token_count

    def __call__(
        self, plan: Plan, upload: Upload, hidden: Tensor, step: ForwardContext, masks: dict[EngineSequence, RowMasks]
    ) -> Samples:
        kernels, batch, seats, pool = step
        rows, picks = plan.decode + plan.prefill, upload.picks
        counts = [row.count for row in plan.decode] + [1] * len(plan.prefill)
        samples = Samples([range(at, at + count if at >= 0 else at) for at, count in zip(upload.first_picks, counts)])
        leading = not plan.prefill and len(picks) == sum(counts)  # every token is sampled after: nothing to gather
        special = [
            (sequence_of(row), span) for row, span in zip(rows, samples.spans) if span and not sequence_of(row).plain
        ]
        drawn = []
        for slab in _slabs(samples.spans, len(picks)):
            within = [
                (sequence, range(span.start - slab.start, span.stop - slab.start))
                for sequence, span in special
                if slab.start <= span.start < slab.stop
            ]
            picked = hidden[slab] if leading else hidden.index_select(0, picks[slab])
            drawn.append(self._draw(kernels.linear(picked, self._head), within, masks, picks[slab], step, samples))
        sampled = torch.cat(drawn) if len(drawn) > 1 else drawn[0] if drawn else picks
        if masks:
            _void_unmasked(plan, upload, masks, sampled, samples)
        kernels.end_step(sampled, hidden, batch, seats, pool)
        samples.sampled = to_host(sampled)
        for row, offset in zip(plan.prefill, upload.offsets[len(plan.decode) :]):
            samples.prompt_scores += self._score_prompt(row, hidden[offset : offset + row.count], step)
        return samples

    def resample(
        self, rows: list[tuple[EngineSequence, Tensor, RowMasks]], step_of: Callable[[Batch], ForwardContext]
    ) -> Samples:
        """One token for each late row. Its next row carries that token, so only the penalties' counts need it here."""
        samples, drawn = Samples([range(at, at + 1) for at in range(len(rows))]), []
        device = self._head.data.device
        for first in range(0, len(rows), SLAB_ROWS):
            slab = rows[first : first + SLAB_ROWS]
            step = step_of(_last_tokens([sequence for sequence, _, _ in slab], device))
            with _unthreaded(device):
                logits = torch.stack([kept.to(device, non_blocking=True) for _, kept, _ in slab])
            special = [(sequence, range(at, at + 1)) for at, (sequence, _, _) in enumerate(slab)]
            masks = {sequence: each for sequence, _, each in slab}
            drawn.append(self._draw(logits, special, masks, step.batch.pick, step, samples))
            seen = step.seats.seen
            places = step.batch.seat.long() * seen.shape[1] + drawn[-1].clamp(min=0)
            counts = seen.view(-1)[places]
            seen.view(-1).index_copy_(0, places, torch.where(counts >> 1 < MAX_COUNT, counts + 2, counts))
        samples.sampled = to_host(torch.cat(drawn))
        return samples

    def _draw(
        self,
        logits: Tensor,
        special: list[tuple[EngineSequence, range]],
        masks: dict[EngineSequence, RowMasks],
        picks: Tensor,
        step: ForwardContext,
        samples: Samples,
    ) -> Tensor:
        wanted: list[int] = []
        score_at: dict[EngineSequence, int] = {}
        for sequence, span in special:
            if sequence.request.logprobs is not None:
                score_at[sequence] = len(wanted)
                wanted += span
        if wanted:
            index = to_device(np.array(wanted), logits.device)
            raw = logits[index]
        if guided := [(sequence, span, masks[sequence]) for sequence, span in special if sequence in masks]:
            with _unthreaded(logits.device):
                samples.late |= {
                    sequence: to_host(logits[span.start].clone()) for sequence, span, own in guided if not own
                }
                _apply_masks(logits, [pair for _, span, own in guided for pair in zip(span, own)])
        _add_biases(logits, special)  # last, since a late row comes through here again
        sampled = step.kernels.sample(logits, picks, step.batch, step.seats, self._token_count)
        if wanted:
            top = max(sequence.request.logprobs or 0 for sequence in score_at)
            scores = score(raw, sampled[index], top, self._token_count)
            samples.scores |= {sequence: (scores, first) for sequence, first in score_at.items()}
        return sampled

    def _score_prompt(self, row: Row, hidden: Tensor, step: ForwardContext) -> list[tuple[EngineSequence, Scores]]:
        """The row's tokens predict the prompt's next ones. After a preemption, some have been scored already."""
        sequence = sequence_of(row)
        if sequence.scored is None:
            return []
        found, end = [], min(row.start + row.count + 1, sequence.prompt_length)
        for first in range(max(sequence.scored, row.start + 1), end, SLAB_ROWS):
            targets = to_device(np.array(sequence.tokens[first : min(first + SLAB_ROWS, end)]), hidden.device)
            logits = step.kernels.linear(hidden[first - 1 - row.start :][: len(targets)], self._head)
            found.append((sequence, score(logits, targets, sequence.request.prompt_logprobs or 0, self._token_count)))
        sequence.scored = max(sequence.scored, end)
        return found


def _slabs(spans: list[range], samples: int) -> Iterator[slice]:
    """Runs of at most LOGIT_ROWS samples, which never part one row's."""
    first = 0
    for span in spans if samples > LOGIT_ROWS else ():
        if span.stop - first > LOGIT_ROWS:
            yield slice(first, span.start)
            first = span.start
    if samples:
        yield slice(first, samples)


def _void_unmasked(
    plan: Plan, upload: Upload, masks: dict[EngineSequence, RowMasks], sampled: Tensor, samples: Samples
) -> None:
    """A sample without its mask must not be kept. After a draft, that draft is rejected; else the row gets no token."""
    drafts, firsts = [], []
    for index, row in enumerate(plan.decode + plan.prefill):
        span, known = samples.spans[index], masks.get(sequence_of(row))
        if known:
            drafts += [upload.offsets[index] + len(known)] * (len(known) < len(span))
        elif known is not None:
            firsts.append(span.start)
            samples.spans[index] = range(0)
    for tensor, places, value in ((upload.batch.token, drafts, REJECTED), (sampled, firsts, INVALID)):
        if places:  # no sample equals REJECTED, and no draft equals INVALID
            tensor.index_fill_(0, to_device(np.array(places), tensor.device), value)


def _last_tokens(sequences: list[EngineSequence], device: torch.device) -> Batch:
    """A batch that was never computed, with a row for each sequence's last token: all that sampling after it needs."""
    index, positions = range(len(sequences)), [len(sequence.tokens) - 1 for sequence in sequences]
    fields = {
        "token": [sequence.tokens[-1] for sequence in sequences],
        "seat": [sequence.seat for sequence in sequences],
        "count": [1] * len(sequences),
        **dict.fromkeys(("position", "start"), positions),
        **dict.fromkeys(("row", "offset", "pick"), index),
    }
    sent = {name: to_device(np.array(each, np.int32), device) for name, each in fields.items()}
    return Batch(len(sequences), chunks=(), **sent)


def _unthreaded(device: torch.device) -> AbstractContextManager[object]:
    """After an operation on a row of logits, torch's threads would spin on the cores that the CPU kernels need."""
    return one_thread() if device.type == "cpu" else nullcontext()


def _add_biases(logits: Tensor, special: list[tuple[EngineSequence, range]]) -> None:
    biases = [(sample, sequence.request.sampling.logit_bias) for sequence, span in special for sample in span]
    places = [sample * logits.shape[1] + token for sample, bias in biases for token in bias]
    if places:
        values = to_device(
            np.array([value for _, bias in biases for value in bias.values()], np.float32), logits.device
        )
        logits.view(-1).index_add_(0, to_device(np.array(places), logits.device), values.to(logits.dtype))


def _apply_masks(logits: Tensor, pairs: list[tuple[int, np.ndarray | None]]) -> None:
    masks = [(sample, mask) for sample, mask in pairs if mask is not None]
    slab = 1 if logits.is_cpu else SLAB_ROWS  # one row's biases stay in a processor's cache
    for first in range(0, len(masks), slab):
        rows, words = (to_device(np.stack(part), logits.device) for part in zip(*masks[first : first + slab]))
        # [rows, bytes] -> [rows, bytes * 8]. On a CPU, one lookup for each byte is several times faster than shifts.
        bias = embedding(words.view(torch.uint8).int(), _byte_biases(logits.dtype, logits.device)).flatten(1)
        logits.index_add_(0, rows, bias[:, : logits.shape[1]])


@cache
def _byte_biases(dtype: torch.dtype, device: torch.device) -> Tensor:
    """[256, 8]: for each byte of a mask, 0 for a token that it allows and -inf for the others."""
    allowed = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
    return to_device(np.where(allowed, 0, -np.inf).astype(np.float32), device).to(dtype)
