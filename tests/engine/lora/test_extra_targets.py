"""Adapters of the shared expert, its gate, the embedding and the head, beside the base model and against PEFT."""

from dataclasses import replace

import pytest
import torch
from adapters import adapter, assert_as_peft, trained
from checkpoints import checkpoint, oracle
from engines import engine_for, finish, options_for, prompt_of, request_for
from ranks import on_ranks, runner_on_rank

from pagemill.engine.checkpoint.config import read_config
from pagemill.engine.distributed.lora import shard_of
from pagemill.engine.errors import StartupError
from pagemill.engine.lora.loading import read_adapter
from pagemill.engine.lora.targets import EXTRAS, targets_of
from pagemill.engine.options import Adapter
from pagemill.engine.runner.inputs import Extras, NewSequence, StepInput
from pagemill.engine.start.warmup import GREEDY

USUAL = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
STYLES = {
    "usual": {"target_modules": USUAL, "r": 20},
    "gate": {"target_modules": ["shared_expert_gate"]},
    "all": {"target_modules": [*USUAL, "shared_expert_gate", "embed_tokens", "lm_head"]},
}


@pytest.fixture(scope="module")
def mixtures(tmp_path_factory):
    """Maps each style to its `Adapter` of the mixture, and PEFT's model. One has no extra targets."""
    folder, model = adapter("attention", "hybrid-moe")
    made = {"attention": (Adapter(0, str(folder)), model)}
    for style, settings in STYLES.items():
        folder = tmp_path_factory.mktemp(style)
        made[style] = Adapter(len(made), str(folder)), trained(folder, oracle("hybrid-moe"), **settings)
    return made


def engine_with(*adapters, kind="hybrid-moe", **changes):
    return engine_for(kind, enable_lora=True, adapters=adapters, **changes)


@pytest.mark.parametrize("kernels, speculation", [("cpu", "mtp"), ("torch", "off")])
def test_they_share_a_batch_with_the_base_model_and_other_adapters(mixtures, kernels, speculation):
    served = [(None, oracle("hybrid-moe")), *mixtures.values()]
    engine = engine_with(*(each for each, _ in served[1:]), kernels=kernels, speculation=speculation)
    work = [(each, model, prompt_of(length)) for each, model in served for length in (1, 11)]
    requests = [request_for(prompt, 3, adapter=each, prompt_logprobs=0) for each, _, prompt in work]
    for (_, model, prompt), reply in zip(work, finish(engine, requests)):
        assert_as_peft(model, prompt, reply)


def test_a_requests_bits_do_not_depend_on_the_adapters_beside_it(mixtures):
    adapters = [each for each, _ in mixtures.values()]
    engine = engine_with(*adapters, enable_prefix_caching=False)
    requests = [request_for(prompt_of(19), 4, adapter=each) for each in (None, *adapters)]
    alone = [finish(engine, [request])[0].values for request in requests]
    assert [reply.values for reply in finish(engine, requests)] == alone and len({*map(tuple, alone)}) == 5


@pytest.mark.parametrize("module", ["lm_head", "embed_tokens"])
def test_one_of_two_tied_matrices_is_adapted_alone(tmp_path, module):
    model, tuned = trained(tmp_path, oracle("hybrid"), target_modules=[module]), Adapter(0, str(tmp_path))
    engine, prompt = engine_with(tuned, kind="hybrid"), prompt_of(9)
    assert [target.extra for target in engine.executor.lora_slots.targets if target.extra] == [module]
    assert_as_peft(model, prompt, *finish(engine, [request_for(prompt, 3, adapter=tuned)]))


def test_a_step_without_such_an_adapter_runs_no_more(mixtures):
    def calls(engine, adapter):
        kernels, seen = engine.runner.kernels, []
        for name in ("linear", "lora"):
            real = getattr(kernels, name)
            setattr(kernels, name, lambda *args, real=real, **named: seen.append(1) or real(*args, **named))
        finish(engine, [request_for([1], 1, adapter=adapter)])
        return len(seen)

    plain, extra = mixtures["attention"][0], mixtures["all"][0]
    least = calls(engine_with(plain), plain)
    assert calls(engine_with(plain, extra), plain) == least < calls(engine_with(plain, extra), extra)


def test_one_that_is_loaded_at_run_time_finds_slots(mixtures):
    engine = engine_with(mixtures["attention"][0], allow_runtime_lora_updating=True, max_loras=1)
    for style in ("all", "attention", "gate"):
        each, model = mixtures[style]
        assert_as_peft(model, prompt_of(5), *finish(engine, [request_for(prompt_of(5), 2, adapter=each)]))


def test_a_head_that_is_not_the_base_models_names_the_way_out(tmp_path):
    trained(tmp_path / "grown", oracle("hybrid-untied"), resize=650)
    trained(tmp_path / "other", oracle("hybrid"), target_modules=["lm_head"])
    for name in ("grown", "other"):
        with pytest.raises(StartupError, match=f"not the base model's.*pagemill serve {tmp_path / name}"):
            engine_with(Adapter(0, str(tmp_path / name)), kind="hybrid-untied")


def test_two_ranks_split_the_updates(mixtures):
    (tuned, model), config, prompt = mixtures["all"], read_config(checkpoint("hybrid-moe")), prompt_of(9)
    options, targets = (
        replace(options_for("hybrid-moe"), enable_lora=True, adapters=(tuned,)),
        targets_of(config, EXTRAS),
    )
    factors, _ = read_adapter(tuned, options, targets, 16, torch.float32, lambda: None)

    def logprobs(ranks):
        runner, lora_slots = runner_on_rank(options, ranks)
        lora_slots.put(0, shard_of(factors, targets, config, ranks.shard))
        step = StepInput(admitted=[NewSequence(0, 0, GREEDY, adapter=0, extra_targets=True)])
        step.add_row(0, 0, prompt, prefill=True)
        step.extras[0], step.kv_edits = Extras({}, 1, list(range(0, 640, 50))), [(0, 0, 1)]
        step.state_edits = [(0, index, 2 + index) for index in range(runner.limits.state_blocks)]
        return runner.sample(runner.forward(step), {}).logprobs(0, 1)[0].top_values

    expected = model(input_ids=torch.tensor([prompt])).logits[0, -1].log_softmax(0)[::50].tolist()
    assert on_ranks(2, logprobs) == [pytest.approx(expected, abs=5e-4)] * 2
