"""How many prompt tokens the prefix cache and forks save from being computed."""

import pytest
from simulated_device import POISON, Rig, config, text

from pagemill.scheduler.sequence import Status

SYSTEM = text(700, "system")


def test_the_next_turn_computes_what_is_new_and_at_most_a_block():
    rig, prompt = Rig(config()), SYSTEM + text(200)
    rig.ask(prompt, 20, hints=(700, len(prompt) - 5))
    for turn in range(5):
        prompt = prompt[:-5] + text(105, turn)  # The template drops the opening of the reasoning.
        assert rig.ask(prompt, 20, hints=(700, len(prompt) - 5)) < 105 + 64


def test_a_dense_model_reuses_its_reply_too():
    rig = Rig(config(state_blocks=0))
    first = rig.add(text(100), 200)
    rig.drain()
    assert rig.ask(first.tokens + text(30, 1)) == 330 - 256


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("saved_states", [2, 3, 4])
def test_a_message_after_a_tool_loop_recomputes_that_loop_alone_in_a_tight_pool(saved_states, overlap):
    rig = Rig(config(state_blocks=25, blocks=1 + 104 + 25 * (1 + saved_states), max_length=104 * 64), overlap)
    history = SYSTEM + text(300, "user")
    rig.ask(history, 5, hints=(700, len(history)))
    for loop in range(2):
        prompt, kept = history, []
        for step in range(20):
            reasoning, request = text(80, f"{loop} {step} reasoning"), text(100, f"{loop} {step} request")
            prompt, kept = prompt + reasoning + request, kept + request
            assert rig.ask(prompt, 5, hints=(700, len(history), len(prompt))) <= 180 + 64
        history = history + kept[: 2000 if loop == 0 else 1000] + text(20, loop)
        assert rig.ask(history, 5, hints=(700, len(history))) < (2000 if loop == 0 else 1000) + 20 + 64


def test_a_tool_loop_does_not_push_other_conversations_out():
    rig = Rig(config(state_blocks=25, blocks=1 + 80 + 25 * 4, max_length=4096))
    other, prompt = text(300, "other"), text(300)
    rig.ask(other, hints=(300,))
    for step in range(20):
        rig.ask(prompt, hints=(300, len(prompt)))
        prompt = prompt + text(150, step)
    assert rig.ask(other, hints=(300,)) == 300 - 256


def test_a_system_prompt_is_shared_from_the_second_request_and_a_raw_prefix_from_the_third():
    rig = Rig(config())
    assert [rig.ask(SYSTEM + text(100, seed), hints=(700, 800)) for seed in range(2)] == [800, 160]
    assert [rig.ask(text(350) + text(90, seed + 1)) for seed in range(3)] == [440, 440, 120]


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("state_blocks", [0, 4])
@pytest.mark.parametrize("hints", [(), (1500, 1520)])
@pytest.mark.parametrize("late", [False, True])
def test_a_burst_computes_its_common_prefix_once(hints, state_blocks, overlap, late):
    rig = Rig(config(state_blocks=state_blocks, max_step_tokens=512 if late else 4096), overlap)
    for seed in range(8):
        rig.add(text(1500) + text(20, seed + 1), hints=hints)
        rig.step(late and seed == 0)
    rig.drain()
    assert rig.stats.computed_tokens == 1472 + 8 * 48


def test_a_burst_in_a_tight_pool_keeps_its_system_prompt():
    rig = Rig(config(state_blocks=25, blocks=180, max_length=1024))
    requests = [rig.add(SYSTEM + text(100, seed), 30, hints=(700, 800)) for seed in range(40)]
    rig.drain()
    assert [request.num_cached_tokens for request in requests] == [0] + [640] * 39


def test_a_salt_keeps_callers_apart():
    rig = Rig(config(state_blocks=0))
    assert [rig.ask(text(130), salt=salt) for salt in ("a", "b", "", "a")] == [130, 130, 130, 2]


def test_saved_states_take_no_slot():
    def slots(rig):
        for seed in range(12):
            rig.add(text(100, seed), 20)
        rig.drain()
        return max(len(plan.decode) for plan in rig.plans)

    used = Rig(settings := config(state_blocks=25, blocks=1 + 27 * 6, max_length=512))
    for seed in range(20):
        used.ask(text(100, f"earlier {seed}"), hints=(100,))
    assert used.stats.cached_blocks > 27 * 4
    assert slots(used) == slots(Rig(settings)) == 6


def test_a_prompt_without_hints_is_not_cut():
    rig = Rig(config())
    rig.ask(text(1000))
    assert [(len(plan.prefill), plan.saves) for plan in rig.plans] == [(1, [])]


def test_an_aborted_prompt_leaves_its_work_in_the_cache():
    rig = Rig(config(max_step_tokens=1000))
    sequence = rig.add(text(5000))
    rig.step(3)
    rig.scheduler.abort(sequence)
    assert rig.ask(text(5000)) == 5000 - 3 * 960


@pytest.mark.parametrize("state_blocks", [0, 4])
@pytest.mark.parametrize("caching", [False, True])
@pytest.mark.parametrize("slots", [1, 16])
@pytest.mark.parametrize(("deterministic", "again"), [(False, 1), (True, 44)])
def test_the_choices_of_a_prompt_compute_it_once(deterministic, again, slots, caching, state_blocks):
    rig = Rig(config(state_blocks=state_blocks, prefix_caching=caching, slots=slots, deterministic=deterministic), True)
    choices = rig.add(text(300), 10, n=5, reads_cache=False)
    rig.drain()
    assert sum(row.count for plan in rig.plans for row in plan.prefill) == 300 + 4 * again
    assert [rig.outputs[choice] for choice in choices] == [rig.device.reply(choice) for choice in choices]


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("state_blocks", [0, 4])
def test_nan_logits_fail_one_request_and_purge_what_it_built(state_blocks, overlap):
    rig = Rig(config(state_blocks=state_blocks), overlap)
    rig.ask(text(200, "other"), hints=(200,))
    kept = rig.stats.cached_blocks
    neighbour = rig.add(SYSTEM + text(100), 50, hints=(700, 800))
    poisoned = rig.add([*SYSTEM, POISON, *text(200)], 50, hints=(700, 901))
    rig.drain()
    assert (poisoned.status, rig.outputs[poisoned]) == (Status.FINISHED_ERROR, [])
    assert rig.outputs[neighbour] == rig.device.reply(neighbour)
    assert rig.stats.cached_blocks == kept
    assert rig.ask(SYSTEM + text(100), hints=(700,)) == 800
