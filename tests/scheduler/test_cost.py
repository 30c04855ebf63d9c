import math
import random

import pytest
from simulated_device import CPU_PRICES, GPU_PRICES

from pagemill.scheduler.cost import CostModel, Load, load_of
from pagemill.scheduler.plan import Plan, Row


def step(rows=0, chunk=0, drafts=0, context=300):
    decode = [Row(None, 0, context, 1 + drafts, True)] * rows
    return Plan(decode, [Row(None, 0, context, chunk, False)] if chunk else [])


def trained(prices, noise=0.1):
    model, truth, rng = CostModel(), CostModel(prices), random.Random(0)
    for _ in range(300):
        plan = step(rng.randint(1, 40), rng.choice([0, 0, 30, 500]), rng.choice([0, 3]), rng.choice([100, 4000]))
        model.observe(load_of(plan), truth.seconds(load_of(plan)) * rng.lognormvariate(0, noise))
    return model, truth


def assert_predicts(model, truth, within):
    for plan in (step(1), step(32), step(4, drafts=3), step(8, 200), step(0, 2000, context=8000)):
        assert model.seconds(load_of(plan)) == pytest.approx(truth.seconds(load_of(plan)), rel=within)


@pytest.mark.parametrize("prices", [CPU_PRICES, GPU_PRICES, Load(*(price / 100 for price in GPU_PRICES))])
def test_it_learns_any_machine_through_noise(prices):
    assert_predicts(*trained(prices), within=0.15)


@pytest.mark.parametrize("seconds", [3600.0, 1e-9, 0.0, -1.0, math.nan, math.inf])
def test_one_absurd_step_changes_little(seconds):
    model, truth = trained(GPU_PRICES, noise=0)
    model.observe(load_of(step(4)), seconds)
    assert_predicts(model, truth, within=0.2)


def test_a_slow_first_step_is_forgotten():
    model = CostModel()
    for seconds in [5.0] + [0.01] * 25:
        model.observe(load_of(step(1)), seconds)
    assert model.seconds(load_of(step(1))) == pytest.approx(0.01, rel=0.2)


def test_long_decoding_on_a_slowed_machine_keeps_the_prices_in_proportion():
    model, _ = trained(CPU_PRICES)
    slowed, rng = CostModel(Load(*(2 * price for price in CPU_PRICES))), random.Random(1)
    for _ in range(5000):
        model.observe(load_of(step(4)), slowed.seconds(load_of(step(4))) * rng.lognormvariate(0, 0.1))
    assert_predicts(model, slowed, within=0.3)


@pytest.mark.parametrize("start", [0, 100_000])
def test_a_chunk_is_the_longest_that_fits_its_time(start):
    model = CostModel(GPU_PRICES)
    count = model.chunk_tokens(start, 0.05)
    assert model.chunk_seconds(start, count) <= 0.05 < model.chunk_seconds(start, count + 1)
    assert model.chunk_tokens(start, 0.0) == 0
