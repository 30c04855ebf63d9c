"""The host tier, which is on by default on a GPU. The card checks each background copy's stream and order."""

import threading

import pytest
from engines import finish, prompt_of, request_for
from rigs import SHAPES
from simulated_card import Card, simulated

from pagemill.engine.engine import Engine

CONFIG = SHAPES["4B"] | {"num_hidden_layers": 4, "vocab_size": 4096, "max_position_embeddings": 2048}
SMALL = {"max_num_seqs": 4, "max_num_batched_tokens": 512, "kernels": "plain", "speculation": "off"}


def slow_card(**hooks):
    """On this card, a prefix is quicker to copy than to compute."""
    return Card(seconds=lambda call: 1e-3, free_host_bytes=5 * 2**30, **hooks)


def request(seed, length=1000, max_tokens=2, **fields):
    return request_for(prompt_of(length, seed), max_tokens, logprobs=None, hints=[length], **fields)


@pytest.fixture
def engine_on(options_of):
    # The pool holds 104 blocks, and a prompt of 1,000 tokens takes 16, with 26 for each state.
    return lambda **changes: Engine(options_of(CONFIG, kv_cache_memory_bytes=104 * 2**18, **SMALL, **changes))


def test_steps_go_on_while_a_copy_in_either_direction_hangs(engine_on):
    may_copy, hanging = threading.Event(), threading.Event()

    def hang(direction):
        hanging.set()
        assert may_copy.wait(60), "a step waited for a copy"

    def serve_while_a_copy_hangs(first):
        may_copy.clear(), hanging.clear()
        other, ended = request(9, length=5, max_tokens=8), []
        engine.add(first)
        while not hanging.wait(0.001):
            assert engine.busy, "nothing was copied"
            ended += [output.id for output in engine.step() if output.finish]
        engine.add(other)
        while other.id not in ended:
            ended += [output.id for output in engine.step() if output.finish]
        assert engine.stats().pending_transfers
        may_copy.set()
        outputs = []
        while engine.busy:
            outputs += engine.step()
        return outputs

    with simulated(slow_card()) as card:
        engine = engine_on()
        assert engine.info.host_cache_bytes == 2**30 and not engine.info.fallbacks
        variants, card.on_copy = set(card.variants), hang
        serve_while_a_copy_hangs(request(0))
        for seed in (1, 2, 3):
            finish(engine, [request(seed)])
        outputs = serve_while_a_copy_hangs(request(0))
        assert outputs[-1].cached_tokens == engine.stats().host_hits == 960
        assert card.variants == variants, "a copy met a compilation"


def test_a_preempted_sequence_resumes_from_the_host_tier(engine_on):
    with simulated(slow_card()) as card:
        engine = engine_on()
        variants, long = set(card.variants), request(0, length=1900, max_tokens=60)
        engine.add(long)
        while not any(output.tokens for output in engine.step()):
            pass
        engine.add(request(1, length=1900, priority=-1))
        ended = []
        while engine.busy:
            ended += [(output.id, output.finish) for output in engine.step() if output.finish]
        assert ended[1] == (long.id, "length") and card.variants == variants
        assert (engine.stats().preemptions, engine.stats().recomputed_tokens) == (1, 0)


def test_the_tiers_add_no_launch_to_a_step_and_are_gone_when_off(engine_on):
    launches = []
    for size in (0, None):
        with simulated(slow_card()) as card:
            engine = engine_on(kv_offloading_size=size)
            first, live_bytes = len(card.calls), card.live_bytes
            finish(engine, [request(0)])
            launches.append((card.calls[first:], live_bytes))
            assert (engine.executor.offloader is None) == (size == 0) == (engine.stats().host_bytes == 0)
    assert launches[0] == launches[1]


def test_a_block_that_comes_back_wrong_turns_the_tiers_off(engine_on):
    copies = []
    with simulated(slow_card(on_copy=lambda direction: copies.append(direction) or True)):
        engine = engine_on()
        assert copies == ["to host", "to card"]
        assert engine.info.fallbacks == ["offloading"] and not engine.info.host_cache_bytes
        assert finish(engine, [request(0)])[0].finish == "length" and len(copies) == 2
