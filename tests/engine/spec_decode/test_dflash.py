"""A wrong block drafter is only slower, so its hidden states and drafts are compared with the dflash package's."""

import json
from dataclasses import dataclass, replace
from functools import partial

import pytest
import torch
from adapters import adapted_logprobs, adapter, assert_as_peft, trained
from checkpoints import IM_END, TOKEN_COUNT, oracle
from drafters import MASK_TOKEN, drafter, drafter_config, drafter_gguf, drafter_oracle, drafter_tensors, write_drafter
from engines import assert_greedy, engine_for, finish, options_for, prompt_of, request_for
from gguf_files import converted
from quantised import write_packed
from ranks import on_ranks
from seeing import picture, prompt_with, seeing_engine

from pagemill.engine.check.loaded import ManualScheduler
from pagemill.engine.checkpoint.hub import fetch, fetch_drafter
from pagemill.engine.engine import Engine
from pagemill.engine.errors import StartupError
from pagemill.engine.ipc.messages import Sampling
from pagemill.engine.options import Adapter
from pagemill.engine.spec_decode.dflash import DFlashDrafter
from pagemill.engine.start import startup, warmup
from pagemill.engine.structured_output import manager

KINDS = ("dflash", "dflash2")
# At this temperature the noise decides each token, so even a random DFlash drafts correctly.
HOT = Sampling(temperature=300, seed=1)


@dataclass
class Round:
    tokens: list  # These end with the block's first token.
    hidden: torch.Tensor
    drafts: list
    greedy: bool


def drafting(kind, target="hybrid"):
    return {"speculation": "dflash", "draft_model": drafter(kind, target)}


@pytest.fixture
def watch(monkeypatch):
    """Returns a function that takes an engine, and returns a list that collects its drafter's rounds."""

    def start(engine):
        rounds, results, forward, draft = [], [], DFlashDrafter.forward, DFlashDrafter.draft

        def watched(self, model, step, this):
            tokens, batch = draft(self, model, step, this), step.batch
            sequences = {sequence.slot: sequence for sequence in engine.scheduler.running}
            fields = (field[: this.rows].tolist() for field in (batch.slot, batch.offset, batch.count, batch.start))
            for slot, at, count, first in zip(*fields):
                if count > 1:
                    greedy = step.slots.sampling_params[slot, 0] == 0
                    hidden, drafts = results[-1][0][at : at + count], tokens[at + 1 : at + count].tolist()
                    rounds.append(Round(sequences[slot].tokens[: first + 1], hidden, drafts, greedy))
            return tokens

        monkeypatch.setattr(DFlashDrafter, "forward", lambda *args: results.append(forward(*args)) or results[-1])
        monkeypatch.setattr(DFlashDrafter, "draft", watched)
        return rounds

    return start


def expected_hidden(kind, tokens, size, target="hybrid", context=None):
    model, theirs = oracle(target), drafter_oracle(kind, target)
    if context is None:
        states = model(torch.tensor([tokens[:-1]]), output_hidden_states=True).hidden_states
        context = torch.cat([states[layer + 1] for layer in theirs.target_layer_ids], -1)
    embedded = model.get_input_embeddings()(torch.tensor([[tokens[-1]] + [MASK_TOKEN] * (size - 1)]))
    positions = torch.arange(len(tokens) - 1 + size)[None]
    return theirs(position_ids=positions, noise_embedding=embedded, target_hidden=context)[0]


def assert_as_the_oracle(kind, rounds, target="hybrid", tolerance=2e-3):
    assert rounds
    for each in rounds:
        wanted = expected_hidden(kind, each.tokens, len(each.hidden), target)
        torch.testing.assert_close(each.hidden, wanted, atol=tolerance, rtol=0)


@pytest.mark.parametrize("kernels", ["torch", "cpu"])
@pytest.mark.parametrize("kind", KINDS)
def test_hidden_states_and_drafts_are_the_oracles(kind, kernels, watch):
    """One prompt's chunk is longer than the ring. Blocks shrink as a reply nears its end."""
    engine = engine_for("hybrid", kernels=kernels, max_num_batched_tokens=100, **drafting(kind))
    rounds, requests = watch(engine), [request_for(prompt_of(length), 4) for length in (1, 125)]
    requests.append(request_for(prompt_of(39), 18))
    for request, reply in zip(requests, finish(engine, requests)):
        assert_greedy("hybrid", request, reply)
    rounds = rounds[:7]
    assert {len(each.hidden) for each in rounds} >= {2, 3, drafter_config(kind)["dflash_config"]["block_size"]}
    assert_as_the_oracle(kind, rounds)

    def head(hidden):
        return oracle("hybrid").lm_head(hidden)[..., :TOKEN_COUNT]

    found, wanted = [], []
    for each in rounds:
        found += each.drafts
        if kind == "dflash":
            wanted += head(each.hidden[1:]).argmax(-1).tolist()
        else:
            wanted += (
                drafter_oracle(kind)
                .propose(each.hidden[None, 1:], torch.tensor(each.tokens[-1:]), head, 0)[0][0]
                .tolist()
            )
    # The draft head is an int4 copy, which changes a few near ties.
    assert sum(a == b for a, b in zip(found, wanted, strict=True)) >= 0.75 * len(wanted)


@pytest.mark.parametrize("target", ["hybrid", "qwen3"])
def test_the_context_survives_accepted_drafts_a_prefix_hit_and_a_fork(target, watch):
    engine, prompt = engine_for(target, **drafting("dflash", target)), prompt_of(140)
    rounds = watch(engine)
    finish(engine, [request_for(prompt, 70, HOT, hints=[128])])
    assert engine.stats().accepted_tokens > 50
    assert_as_the_oracle("dflash", rounds[-2:], target)
    rounds.clear()
    replies = finish(engine, [request_for(prompt[:133], 3, n=2)])
    assert replies[0].cached_tokens == 128 and len(rounds) == 2
    assert_as_the_oracle("dflash", rounds, target)


def test_the_context_survives_a_preemption(watch):
    engine = engine_for("hybrid", **drafting("dflash"))
    rounds = watch(engine)

    def preempt(replies):
        if rounds and not engine.stats().preemptions:
            engine.scheduler._preempt(*engine.scheduler.running)

    finish(engine, [request_for(prompt_of(140), 7, hints=[128])], preempt)
    stats = engine.stats()
    assert stats.preemptions == 1 and 0 < stats.recomputed_tokens < 64
    assert_as_the_oracle("dflash", rounds[-2:])


def test_a_step_without_drafts_writes_the_context_too():
    """`auto` also loads the MTP head, whose KV shares the blocks."""
    runner = startup.start(options_for("hybrid", speculation="auto", draft_model=drafter("dflash"))).runner
    assert list(runner.drafters) == ["dflash", "mtp"]
    tokens = prompt_of(70)
    torch.testing.assert_close(block_after(runner, tokens, 3), expected_hidden("dflash", tokens, 8), atol=2e-3, rtol=0)
    assert not isinstance(runner._replayed._replay, partial), "the plain steps ran the decoder's Python again"


def block_after(runner, tokens, decoded=0):
    """Returns the hidden states of a block of 8, which starts at the last token, after `decoded` plain decode steps."""
    scheduler = ManualScheduler(runner)
    sequence, prompt = scheduler.slot(tokens), len(tokens) - 1 - decoded
    warmup.run(runner, scheduler.step([], [(sequence, prompt)]))
    for sequence.computed in range(prompt, len(tokens) - 1):
        warmup.run(runner, scheduler.step([(sequence, 1)]))
    sequence.computed = len(tokens) - 1
    step = runner._context(runner.forward(scheduler.step([(sequence, 8)])).upload.batch)
    return runner.drafters["dflash"].forward(runner.model, step, 8)[0]


@pytest.mark.parametrize("kind", KINDS)
def test_ranks_share_the_drafter(kind):
    """With four ranks, each KV head is on two of them."""
    options, tokens = options_for("hybrid", kernels="torch", tensor_parallel_size=4, **drafting(kind)), prompt_of(50)
    for found in on_ranks(4, lambda group: block_after(startup.start(options, group).runner, tokens)):
        torch.testing.assert_close(found, expected_hidden(kind, tokens, 8), atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    ("options", "limit"),
    [
        ({"quantization": "int8"}, 0.08),
        ({"quantization": "fp8", "kv_cache_dtype": "fp8"}, 0.4),
        ({"quantization": "int4"}, 0.7),
    ],
    ids=str,
)
def test_a_quantised_drafter_is_near_the_exact_one(options, limit):
    """An unrelated result would differ by 1.4."""
    runner, tokens = startup.start(options_for("hybrid", **options, **drafting("dflash2"))).runner, prompt_of(50)
    assert runner.drafters["dflash"].fc.parts[0].format.value.lower() == options["quantization"]
    wanted = expected_hidden("dflash2", tokens, 8)
    assert (block_after(runner, tokens) - wanted).norm() / wanted.norm() < limit


def test_a_drafter_may_be_stored_quantised(tmp_path):
    """Its twin has the same values without quantisation, and both serve the same unquantised target."""
    config, packed, twin = drafter_config("dflash"), tmp_path / "packed", tmp_path / "twin"
    settings = {"quant_method": "awq", "bits": 4, "group_size": 32}
    packed.mkdir(), twin.mkdir()
    values = write_packed("qwen3", packed, settings, lambda name: "k_proj" not in name, drafter_tensors(config))
    write_drafter(twin, config, {name: value.contiguous() for name, value in values.items()})
    (packed / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    options = [
        options_for("hybrid", kernels="torch", speculation="dflash", draft_model=str(each)) for each in (packed, twin)
    ]
    torch.testing.assert_close(
        *(block_after(startup.start(each).runner, prompt_of(50)) for each in options), atol=2e-3, rtol=0
    )


@pytest.mark.parametrize("kind", KINDS)
def test_a_drafter_may_be_a_gguf_file(kind, tmp_path):
    """Keys and values differ in type, so the stack of all the layers' projections has more parts than a GEMM takes."""
    contents, tokens = drafter_gguf(kind), prompt_of(50)
    path = contents.write(tmp_path / "drafter.gguf", lambda name: "Q5_1" if "attn_k" in name else "Q8_0")
    options = options_for("hybrid", speculation="dflash", draft_model=str(fetch_drafter(str(path))))
    runner, wanted = startup.start(options).runner, expected_hidden(kind, tokens, 8)
    assert (block_after(runner, tokens) - wanted).norm() / wanted.norm() < 0.1
    assert len(runner.drafters["dflash"].context_kv.parts[0].chain) == 4
    path = contents.changed(tensors={"markov_w1.weight": torch.ones(2)}).write(tmp_path / "other.gguf")
    with pytest.raises(StartupError, match=r"other\.gguf is DSpark"):
        fetch_drafter(str(path))


def test_the_target_may_be_a_gguf_file(tmp_path, monkeypatch, watch):
    """The drafter reads its embedding and its head, which are in the block format."""
    monkeypatch.setattr("pagemill.engine.checkpoint.gguf.folder.cache_folder", lambda: tmp_path / "cache")
    path = converted("hybrid").write(tmp_path / "target.gguf", lambda name: "Q8_0")
    engine = Engine(replace(options_for("hybrid", **drafting("dflash")), folder=str(fetch(str(path)))))
    rounds = watch(engine)
    finish(engine, [request_for(prompt_of(50), 20, HOT)])
    wanted = expected_hidden("dflash", rounds[0].tokens, len(rounds[0].hidden))
    assert (rounds[0].hidden - wanted).norm() / wanted.norm() < 0.1
    assert engine.runner.model.head.layout and engine.stats().accepted_tokens > 10


@pytest.mark.parametrize("merged", [False, True])
def test_an_adapter_of_the_embedding_and_the_head_changes_only_the_target(merged, tmp_path):
    """The drafter has modules with the same names as the adapter's `up_proj`, and merging must leave those alone."""
    model = trained(tmp_path, oracle("hybrid"), target_modules=["embed_tokens", "lm_head", "up_proj"])
    lora, prompt = Adapter(0, str(tmp_path)), prompt_of(9)
    options = {"merged_adapter": lora} if merged else {"enable_lora": True, "adapters": (lora,)}
    engine = engine_for("hybrid", True, **options, **drafting("dflash"))
    [reply] = finish(engine, [request_for(prompt, 20, HOT, adapter=None if merged else lora, prompt_logprobs=0)])
    assert_as_peft(model, prompt, reply)
    assert engine.stats().accepted_tokens > 5
    plain = engine_for("hybrid", **drafting("dflash"))
    mlps = (each.runner.drafters["dflash"].layers[1].gate_up.parts[0] for each in (engine, plain))
    assert torch.equal(*(mlp.dense() for mlp in mlps))


def test_processed_logprobs_count_a_blocks_accepted_drafts():
    sampling = Sampling(temperature=300, frequency_penalty=2, top_p=0.9, seed=3)
    engine, request = engine_for("hybrid", True, **drafting("dflash")), request_for(prompt_of(9), 80, sampling)
    request = replace(request, processed_logprobs=True)
    (reply,), (plain,) = finish(engine, [request]), finish(engine_for("hybrid"), [request])
    assert reply.tokens == plain.tokens and reply.values == pytest.approx(plain.values, abs=1e-4)
    assert engine.stats().accepted_by_position[-1] > 0


def test_an_images_tokens_have_one_position_each(watch, monkeypatch):
    engine, observed, observe = seeing_engine(False, **drafting("dflash")), [], DFlashDrafter.observe
    monkeypatch.setattr(DFlashDrafter, "observe", lambda *args: observed.append(args[-1]) or observe(*args))
    rounds, (prompt, images) = watch(engine), prompt_with(picture(96, 64), prompt_of(3))
    finish(engine, [request_for(prompt, 4, images=images)])
    context = torch.cat([torch.cat(layers, -1) for layers in observed])[None, : len(prompt)]
    wanted = expected_hidden("dflash", rounds[0].tokens, len(rounds[0].hidden), context=context)
    torch.testing.assert_close(rounds[0].hidden, wanted, atol=2e-3, rtol=0)


@pytest.mark.parametrize("kind", KINDS)
def test_drafts_never_change_the_text_or_a_deterministic_logprob(kind, monkeypatch):
    monkeypatch.setattr(manager, "MIN_WAIT_SECONDS", 60)
    lora = Adapter(0, str(adapter("all", "hybrid")[0]))
    options = {"deterministic": True, "enable_lora": True, "adapters": (lora,)}
    requests = [request_for(prompt_of(61), 20, HOT), request_for(prompt_of(9), 20, adapter=lora)]
    requests.append(request_for(prompt_of(5), 20, HOT, grammar="start: /[a-z ]{500}/", stop_tokens=[IM_END]))
    requests.append(request_for(prompt_of(7), 20, Sampling(presence_penalty=1.5, top_p=0.9, seed=2)))
    engine = engine_for("hybrid", True, **options, **drafting(kind))
    replies, plain = finish(engine, requests), finish(engine_for("hybrid", **options), requests)
    assert [(each.tokens, each.values) for each in replies] == [(each.tokens, each.values) for each in plain]
    assert replies[1].values == pytest.approx(adapted_logprobs("all", prompt_of(9), replies[1].tokens), abs=1e-3)
    assert engine.stats().draft_tokens > 100


def test_a_sliding_layer_costs_only_its_window():
    def layout(**options):
        return startup.start(options_for("hybrid", max_model_len=32768, **options)).runner.pool.layout

    plain, dflash2 = layout(), layout(**drafting("dflash2"))
    assert dflash2.block_bytes == plain.block_bytes and dflash2.ring_blocks == 1


@pytest.mark.parametrize(
    ("changes", "tensor", "words"),
    [
        ({"hidden_size": 256}, None, "hidden_size is 256 and the model's is 128"),
        ({"vocab_size": 1000}, None, "vocab_size is 1000 and the model's is 640"),
        ({"num_target_layers": 32}, None, "num_target_layers is 32 and the model's is 4"),
        ({"dflash_config": {"target_layer_ids": [1, 4]}}, None, r"\[1, 4\] and the model has 4 layers"),
        ({"dflash_config": {"mask_token_id": 640}}, None, "mask_token_id"),
        ({"dflash_config": {"block_size": None}}, None, "wrong kind"),
        ({"architectures": ["DSpineDraftModel"]}, None, "is DSpine"),
        ({"dflash_config": {"selected_prefix_code_bridge": True}}, None, "is DSpine"),
        ({}, "selected_prefix_bridge.weight", "is DSpine"),
        ({}, "markov_head.markov_w1.weight", "is DSpark"),
        ({"speculators_model_type": "dflash"}, None, "speculators layout"),
        ({"architectures": ["LlamaForCausalLMEagle3"]}, None, "is LlamaForCausalLMEagle3"),
        ({"final_logit_softcapping": 30}, None, "final_logit_softcapping"),
        ({}, "layers.0.mlp_conv.base_kernel", "does not account for: layers.0.mlp_conv.base_kernel"),
        ({"intermediate_size": 64}, None, "gate_proj"),
    ],
)
def test_a_wrong_drafter_is_refused_by_name(changes, tensor, words, tmp_path):
    config = drafter_config("dflash")
    tensors = drafter_tensors(config) | ({tensor: torch.ones(2)} if tensor else {})
    own = {"dflash_config": config["dflash_config"] | changes.get("dflash_config", {})}
    with pytest.raises(StartupError, match=words) as refusal:
        engine_for("hybrid", speculation="auto", draft_model=write_drafter(tmp_path, config | changes | own, tensors))
    assert str(tmp_path) in str(refusal.value)


def test_the_method_needs_a_drafter():
    with pytest.raises(StartupError, match="--draft-model"):
        engine_for("hybrid", speculation="dflash")
