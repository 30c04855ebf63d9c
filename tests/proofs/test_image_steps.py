"""At the 4B's shapes: a tower adds nothing to a step of text, and a step with images neither waits nor compiles."""

from dataclasses import replace

import pytest
from rigs import CPU, Operations, kernel_tests_of, rig_of

from pagemill.engine.ipc.messages import Image
from pagemill.engine.runner.inputs import Encode, ImageInput, ImageRows
from pagemill.engine.start import warmup
from pagemill.engine.tuning.selftest.comparison import LIMITS
from pagemill.engine.tuning.selftest.compiling import recorded, variant
from pagemill.kernels.reference import ReferenceKernels

IMAGE = Image(3, 8, 9, b"key", bytes(8 * 9 * 3072))


def work_of(runner, step):
    with Operations() as operations:
        launches = recorded(lambda: warmup.run(runner, step))
    return [(variant(each), each.grid) for each in launches], operations.seen


@pytest.mark.parametrize("prompts", [[], [70]])
def test_a_step_of_text_launches_the_same_with_a_tower(prompts):
    (launches, seen), (plain_launches, plain_seen) = (
        work_of(rig_of(shape, layers=4).eager, warmup.dummy_step([4, 1], prompts)) for shape in ("4B seeing", "4B")
    )
    assert launches == plain_launches and [each[0] for each in seen] == [each[0] for each in plain_seen]


def test_the_self_test_sees_a_prologue_that_ignores_the_tokens_angles():
    rig, wrong = rig_of("miniature seeing", CPU), ReferenceKernels()
    right = wrong.attention_prologue
    wrong.attention_prologue = lambda qkv, layer, batch, *rest: right(qkv, layer, replace(batch, angles=None), *rest)
    tests = [test for test in kernel_tests_of(rig) if "images" in test.label]
    for kernels, passes in ((rig.kernels, True), (wrong, False)):
        assert [test.errors(kernels, CPU).within(LIMITS[rig.dtype]) for test in tests] == [passes] * 2


def test_a_step_with_images_never_waits_and_meets_no_new_variant():
    runner = rig_of("4B seeing", layers=4).eager
    warmed = set(map(variant, recorded(lambda: warmup.visit_kernels(runner))))
    step, pieces = warmup.dummy_step([4, 1], [80]), len(runner.model.config.vision.pieces(72, "cuda"))
    spans = [ImageRows(2, 3, 0, 72, IMAGE.key, 8, 9)]
    step.images = ImageInput([], [Encode(IMAGE.key, pieces, IMAGE)], {0: -5, 2: 0}, spans)
    launches, seen = work_of(runner, step)
    text, _ = work_of(runner, warmup.dummy_step([4, 1], [80]))
    assert set(dict(text)) != set(dict(launches)) <= warmed
    for name, given, _, named in seen:
        assert named.get("non_blocking") or not (name == "lift_fresh" or any(t.is_cpu and t.dim() for t in given)), name
