"""From the scheduler's plan, which points at live sequences, to the plain data that a runner takes."""

from pagemill.engine.multimodal import image_input
from pagemill.engine.runner.inputs import Extras, NewSequence, Scoring, StepInput
from pagemill.engine.sequence import EngineSequence, sequence_of
from pagemill.kernels.batch import FROM_SLOT
from pagemill.scheduler.plan import Plan, Row


def step_input(plan: Plan) -> StepInput:
    rows = plan.decode + plan.prefill
    special = [(index, row) for index, row in enumerate(rows) if not sequence_of(row).plain]
    return StepInput(
        slots=[row.slot for row in rows],
        starts=[row.start for row in rows],
        counts=[row.count for row in rows],
        samples=[row.samples for row in rows],
        decode_tokens=[row.sequence.tokens[row.start] if row.known else FROM_SLOT for row in plan.decode],
        prefill_tokens=[row.sequence.tokens[row.start : row.start + row.count] for row in plan.prefill],
        ngram_drafts={index: row.ngram_drafts for index, row in enumerate(plan.decode) if row.ngram_drafts},
        reports_drafts=any(sequence_of(row).guide for index, row in special if index < len(plan.decode)),
        extras={index: extras_of(sequence_of(row)) for index, row in special if row.samples},
        scoring=[found for pair in enumerate(plan.prefill, len(plan.decode)) if (found := _scoring(*pair))],
        images=image_input(plan, rows),
        admitted=[_seating(sequence) for sequence in plan.admitted if isinstance(sequence, EngineSequence)],
        kv_edits=plan.kv_edits,
        state_edits=plan.state_edits,
        copies=plan.copies,
        saves=plan.saves,
    )


def extras_of(sequence: EngineSequence) -> Extras:
    return Extras(sequence.request.sampling.logit_bias, sequence.request.logprobs)


def _seating(sequence: EngineSequence) -> NewSequence:
    sampling, tokens, prompt = sequence.request.sampling, sequence.tokens, sequence.prompt_length
    penalised = (sampling.presence_penalty, sampling.frequency_penalty, sampling.repetition_penalty) != (0, 0, 1)
    history = (tokens[:prompt], tokens[prompt:]) if penalised else None
    return NewSequence(sequence.slot, sequence.seed, sampling, history, sequence.adapter_slot)


def _scoring(index: int, row: Row) -> Scoring | None:
    """The row's tokens predict the prompt's next ones. After a preemption, some have been scored already."""
    sequence = sequence_of(row)
    if sequence.scored is None:
        return None
    first, end = max(sequence.scored, row.start + 1), min(row.start + row.count + 1, sequence.prompt_length)
    sequence.scored = max(sequence.scored, end)
    top = sequence.request.prompt_logprobs or 0
    return Scoring(index, first - 1 - row.start, sequence.tokens[first:end], top) if first < end else None
