"""A block drafter on the GPU path: its self-test, the faults that this catches, and what a round of the 4B costs."""

import math
import random
from dataclasses import replace
from functools import cache

import pytest
import torch
from mixer_cases import in_order
from rigs import CPU, Operations, fault_of, rig_of

from pagemill.engine import sizing
from pagemill.engine.start import warmup
from pagemill.engine.tuning.selftest.comparison import LIMITS, Errors
from pagemill.engine.tuning.selftest.compiling import recorded
from pagemill.engine.tuning.selftest.dflash_tests import dflash_tests
from pagemill.kernels.batch import RESCORED
from pagemill.kernels.reference import ReferenceKernels
from pagemill.kernels.triton.attention import DECODE_SEGMENT

CONTEXT = 320


@cache
def cases_of(kind):
    rig = rig_of("miniature", CPU, drafter=kind)
    return list(dflash_tests(rig.model.drafters["dflash"], rig.layout, rig.dtype))


@pytest.mark.parametrize("kind", ["dflash", "dflash2"])
def test_right_kernels_pass_with_room_to_spare_in_any_order(kind):
    rig = rig_of("miniature", CPU, drafter=kind)
    half = Errors(*(limit / 2 for limit in LIMITS[rig.dtype]))
    with in_order(lambda programs: random.Random(0).sample(programs, len(programs))):
        assert [
            (test.kernel, test.label) for test in cases_of(kind) if not test.errors(rig.kernels, CPU).within(half)
        ] == []


def with_layer(change):
    def mutant(right, *args):
        return right(*args[:-4], change(args[-4]), *args[-3:])

    return mutant


def with_ring(**added):
    def change(layer):
        changes = {name: getattr(layer.ring, name) + more for name, more in added.items()} if layer.ring else {}
        return replace(layer, ring=layer.ring and replace(layer.ring, **changes))

    return with_layer(change)


MUTANTS = {
    "a window one too long": ("dflash", "attention", with_ring(window=1)),
    "a window one too short": ("dflash", "attention", with_ring(window=-1)),
    "every layer causal": ("dflash", "attention", with_layer(lambda layer: replace(layer, causal=True))),
    "no layer causal": ("dflash", "attention", with_layer(lambda layer: replace(layer, causal=False))),
    "a ring one page short": ("dflash", "attention_prologue", with_ring(pages=-1)),
    "a mask in place of the first token": (
        "dflash", "begin_block", lambda right, *args: (right(*args)[0].clamp(min=args[2]), *right(*args)[1:])
    ),
    "a convolution across rows": (
        "dflash2", "convolve", lambda right, *args, **named: right(*args[:3], 0 * args[3], **named)
    ),
    "offsets 3% off": (
        "dflash2", "convolve", lambda right, x, offsets, *rest, **named: right(x, 1.03 * offsets, *rest, **named)
    ),
    "a selector without logits": ("dflash2", "select_drafts", lambda right, logits, *rest: right(0 * logits, *rest)),
    "a selector with only logits": (
        "dflash2", "select_drafts", lambda right, *args: right(*args[:2], 0 * args[2], *args[3:])
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", MUTANTS)
def test_a_mutant_fails(name):
    (kind, kernel, mutant), kernels = MUTANTS[name], ReferenceKernels()
    setattr(kernels, kernel, lambda *args, **named: mutant(getattr(ReferenceKernels(), kernel), *args, **named))
    assert any(
        "differs" in str(fault_of(test, kernels, torch.bfloat16)) for test in cases_of(kind) if test.kernel == kernel
    )


def most_bytes(launch, layout):
    """Gives an upper bound, in which a launch moves all of each tensor unless it only looks up some of its rows."""
    name, options = launch.kernel.fn.__name__, launch.options
    tensors = {key: value for key, value in {"first": launch.args[0], **options}.items() if torch.is_tensor(value)}
    rows_read = {"rotary": 16, "token_counts": 1}
    if name in ("_embed", "_rescore"):
        rows_read |= dict.fromkeys(("data", "scales"), 16 * (RESCORED if name == "_rescore" else 1))
    moved = 0
    for key, tensor in tensors.items():
        if key == "pool":
            moved += (CONTEXT + 16) * 2 * options["KV_HEADS"] * options["DIM"] * tensor.itemsize
        elif key == "partials":
            # A row has at most one split for each segment of its context, and each holds the output in float32.
            moved += math.ceil((CONTEXT + 16) / DECODE_SEGMENT) * 4 * launch.args[0].numel()
        elif key == "words" and "deltanet" in name:
            # The layer's whole state is read and written back.
            moved += 2 * 4 * layout.value_heads * (layout.matrix_words + layout.aux_words)
        elif key == "words":
            moved += 4 * layout.hidden
        elif key in rows_read:
            moved += rows_read[key] * tensor[0].nbytes
        else:
            moved += tensor.nbytes
    return moved


@pytest.mark.parametrize("speculation", ["dflash", "auto"])
def test_a_round_of_15_drafts_takes_400_launches_and_1_3_times_a_plain_steps_bytes(speculation, record_property):
    """The round reads the draft head's rows for every language. The plain step counts only its weights and its KV."""
    rig, plain = rig_of(drafter="dflash", speculation=speculation), rig_of(speculation="off")
    step, runner = warmup.dummy_step([16], [], context=CONTEXT), rig.eager
    step.admitted, step.kv_edits = [], [(0, 5, 9)]
    with Operations() as operations:
        launches = recorded(lambda: warmup.run(runner, step))
    moved = sum(most_bytes(launch, rig.layout) for launch in launches)
    for name, given, made, _ in operations.seen:
        moved += sum(tensor.nbytes for tensor in (given[1:] if name == "index_copy_" else given + made))
    floor = plain.model.decoder.step_bytes + CONTEXT * sizing.sequence_bytes(plain.layout)[1]
    count = len(launches) + len(operations.seen)
    record_property("launches and gigabytes", (count, moved / 1e9, floor / 1e9))
    assert 38 * 8 <= count <= 400
    assert 1.15 <= moved / floor <= 1.3
