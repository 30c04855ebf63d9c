import math
import random
from types import SimpleNamespace

import pytest
from simulated_device import CPU_COSTS, GPU_COSTS, drafting

from pagemill.kernels.sparsity import Sparsity
from pagemill.scheduler.cost import CostModel, Load, PrefillBudget, load_of
from pagemill.scheduler.plan import DraftSource, Plan, Row, SchedulerConfig
from pagemill.scheduler.spec_decode import DraftPlanner

SPARSE, SPARSE_COSTS = Sparsity(8 / 256, 10), Load(3e-3, 2e-5, 2e-5, 3e-4, 2e-5, 1.5e-5, 1e-8, 1e-9, 1.2e-3)


def step(rows=0, chunk=0, drafts=0, context=300):
    decode = [Row(None, 0, context, 1 + drafts, True)] * rows
    return Plan(
        decode, [Row(None, 0, context, chunk, False)] if chunk else [], DraftSource("mtp", 3) if drafts else None
    )


def trained(coefficients, noise=0.1, sparsity=None):
    model, truth, rng = CostModel(sparsity=sparsity), CostModel(coefficients, sparsity), random.Random(0)
    for _ in range(300):
        plan = step(rng.randint(1, 40), rng.choice([0, 0, 30, 500]), rng.choice([0, 3]), rng.choice([100, 4000]))
        model.observe(load_of(plan), truth.seconds(load_of(plan)) * rng.lognormvariate(0, noise))
    return model, truth


def assert_predicts(model, truth, within):
    for plan in (step(1), step(32), step(4, drafts=3), step(8, 200), step(0, 2000, context=8000)):
        assert model.seconds(load_of(plan)) == pytest.approx(truth.seconds(load_of(plan)), rel=within)


@pytest.mark.parametrize(
    "coefficients", [CPU_COSTS, GPU_COSTS, Load(*(coefficient / 100 for coefficient in GPU_COSTS))]
)
def test_it_learns_any_machine_through_noise(coefficients):
    assert_predicts(*trained(coefficients), within=0.15)


@pytest.mark.parametrize("seconds", [3600.0, 1e-9, 0.0, -1.0, math.nan, math.inf])
def test_one_absurd_step_changes_little(seconds):
    model, truth = trained(GPU_COSTS, noise=0)
    model.observe(load_of(step(4)), seconds)
    assert_predicts(model, truth, within=0.2)


def test_a_slow_first_step_is_forgotten():
    model = CostModel()
    for seconds in [5.0] + [0.01] * 25:
        model.observe(load_of(step(1)), seconds)
    assert model.seconds(load_of(step(1))) == pytest.approx(0.01, rel=0.2)


def test_long_decoding_on_a_slowed_machine_keeps_the_coefficients_in_proportion():
    model, _ = trained(CPU_COSTS)
    slowed, rng = CostModel(Load(*(2 * coefficient for coefficient in CPU_COSTS))), random.Random(1)
    for _ in range(5000):
        model.observe(load_of(step(4)), slowed.seconds(load_of(step(4))) * rng.lognormvariate(0, 0.1))
    assert_predicts(model, slowed, within=0.3)


@pytest.mark.parametrize("start", [0, 100_000])
def test_a_chunk_is_the_longest_that_fits_its_time(start):
    model = CostModel(GPU_COSTS)
    count = model.chunk_tokens(start, 0.05)
    assert model.chunk_seconds(start, count) <= 0.05 < model.chunk_seconds(start, count + 1)
    assert model.chunk_tokens(start, 0.0) == 0


@pytest.mark.parametrize("tokens", [1, 2, 16, 100])
def test_the_experts_that_a_step_reaches_match_a_count(tokens):
    rng = random.Random(0)
    counts = [len({expert for _ in range(tokens) for expert in rng.sample(range(256), 8)}) for _ in range(50)]
    assert 8 + 248 * SPARSE.reached(tokens) == pytest.approx(sum(counts) / 50, rel=0.02)


def test_it_learns_a_mixture_of_experts_which_no_straight_line_fits():
    model, truth = trained(SPARSE_COSTS, sparsity=SPARSE)
    assert_predicts(model, truth, within=0.15)
    one, some, many = (model.seconds(load_of(step(rows))) for rows in (1, 32, 256))
    assert (some - one) / 31 > 4 * (many - some) / 224


@pytest.mark.parametrize("rows", [1, 200])
def test_a_chunk_is_charged_for_the_experts_that_it_adds(rows):
    model = CostModel(SPARSE_COSTS, SPARSE)
    count, plain = model.chunk_tokens(300, 0.005, rows), model.seconds(load_of(step(rows)))
    assert model.seconds(load_of(step(rows, count))) <= plain + 0.005 < model.seconds(load_of(step(rows, count + 1)))


def limits(**changes):
    return SchedulerConfig(blocks=99, state_blocks=1, slots=8, max_length=9999, max_step_tokens=8192, **changes)


def test_beside_one_stream_a_chunk_is_long_enough_to_repay_reading_every_expert():
    model = CostModel(SPARSE_COSTS, SPARSE)
    count = PrefillBudget(limits(), model, step(1), waiting=0).chunk_tokens(0, 8000)
    assert model.seconds(load_of(step(1, count))) < 2 * count * SPARSE_COSTS.prompt_tokens
    assert 0 < PrefillBudget(limits(target_step_seconds=0.008), model, step(1), waiting=0).chunk_tokens(0, 8000) < 20


def test_drafts_that_would_read_too_many_experts_are_left_out():
    def draft_count(sparsity):
        config = limits(adaptive_drafts=True, **drafting("mtp", 3))
        plan = Plan([Row(SimpleNamespace(last_position=999), 0, 300, 1, True)])
        DraftPlanner(config, CostModel(SPARSE_COSTS._replace(experts=0.01), sparsity)).propose(plan, room=99)
        return plan.decode[0].count - 1

    assert (draft_count(None), draft_count(SPARSE)) == (3, 0)
