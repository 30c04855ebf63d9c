"""Converts the scheduler's plan, which refers to live sequences, to the plain data that a runner takes."""

from collections.abc import Container

from pagemill.engine.multimodal import image_input
from pagemill.engine.runner.inputs import Extras, NewSequence, Scoring, StepInput
from pagemill.engine.sequence import EngineSequence
from pagemill.engine.spec_decode import uses_rare_tokens
from pagemill.kernels.batch import FROM_SLOT
from pagemill.scheduler.plan import Plan, Row
from pagemill.scheduler.sequence import Sequence


def step_input(plan: Plan, records: dict[int, EngineSequence], constrained: Container[int]) -> StepInput:
    """Converts a plan to a `StepInput`.

    `records` has the engine's record of each sequence by id, and `constrained` the ids that need bitmasks.
    """
    rows = plan.decode + plan.prefill
    special = [(index, row) for index, row in enumerate(rows) if not records[row.sequence.id].plain]
    scoring = [_scoring(index, rows[index], records) for index in range(len(plan.decode), len(rows))]
    return StepInput(
        slots=[row.slot for row in rows],
        starts=[row.start for row in rows],
        counts=[row.count for row in rows],
        samples=[row.samples for row in rows],
        decode_tokens=[row.sequence.tokens[row.start] if row.known else FROM_SLOT for row in plan.decode],
        prefill_tokens=[row.sequence.tokens[row.start : row.start + row.count] for row in plan.prefill],
        ngram_drafts={index: row.ngram_drafts for index, row in enumerate(plan.decode) if row.ngram_drafts},
        drafter=plan.drafter.name if plan.drafter else None,
        skip_rare=plan.drafter is not None and not uses_rare_tokens(plan.decode),
        reports_drafts=any(row.sequence.id in constrained for index, row in special if index < len(plan.decode)),
        extras={index: extras_of(records[row.sequence.id]) for index, row in special if row.samples},
        scoring=[each for each in scoring if each],
        images=image_input(plan, rows, records),
        admitted=[_new_sequence(sequence, records[sequence.id]) for sequence in plan.admitted],
        kv_edits=plan.kv_edits,
        state_edits=plan.state_edits,
        copies=plan.copies,
        saves=plan.saves,
    )


def extras_of(record: EngineSequence) -> Extras:
    request = record.request
    processed = request.sampling if request.processed_logprobs else None
    return Extras(request.sampling.logit_bias, request.logprobs, request.logprob_token_ids, processed)


def _new_sequence(sequence: Sequence, record: EngineSequence) -> NewSequence:
    sampling, tokens, prompt = record.request.sampling, sequence.tokens, sequence.prompt_length
    history = (tokens[:prompt], tokens[prompt:]) if sampling.penalised else None
    return NewSequence(sequence.slot, record.seed, sampling, history, record.adapter_slot, record.extra_targets)


def _scoring(index: int, row: Row, records: dict[int, EngineSequence]) -> Scoring | None:
    """Requests the prompt logprobs that a chunk yields, except those already requested before a preemption."""
    sequence, record = row.sequence, records[row.sequence.id]
    if record.scored is None:
        return None
    first, end = max(record.scored, row.start + 1), min(row.start + row.count + 1, sequence.prompt_length)
    record.scored = max(record.scored, end)
    top = record.request.prompt_logprobs or 0
    return Scoring(index, first - 1 - row.start, sequence.tokens[first:end], top) if first < end else None
