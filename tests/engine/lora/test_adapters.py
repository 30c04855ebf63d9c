"""Adapters through the whole engine, against PEFT."""

import json
import random
import shutil
import threading
from concurrent.futures import wait

import pytest
import torch
from adapters import STYLES, adapted_logprobs, adapter
from checkpoints import IM_END, checkpoint
from engines import engine_for, finish, options_for, prompt_of, request_for
from safetensors.torch import load_file, save_file

from pagemill.engine.checkpoint.config import read_config
from pagemill.engine.checkpoint.identity import adapter_digest
from pagemill.engine.errors import StartupError
from pagemill.engine.lora import manager as adapters_module
from pagemill.engine.lora.loading import read_adapter
from pagemill.engine.lora.targets import EXTRAS, targets_of
from pagemill.engine.options import Adapter


def named(style, kind="hybrid"):
    return style and Adapter(list(STYLES).index(style), str(adapter(style, kind)[0]))


def engine_with(*styles, kind="hybrid", **changes):
    return engine_for(kind, enable_lora=True, adapters=tuple(named(style, kind) for style in styles), **changes)


def assert_serves(engine, work, kind="hybrid", tolerance=5e-4, **named_arguments):
    """`work` is pairs of a style and a prompt."""
    requests = [request_for(prompt, 4, adapter=named(style, kind)) for style, prompt in work]
    replies = finish(engine, requests, **named_arguments)
    for (style, prompt), reply in zip(work, replies):
        assert reply.finish == "length", reply.error
        assert reply.values == pytest.approx(adapted_logprobs(style, prompt, reply.tokens, kind), abs=tolerance)
    return replies


def test_each_test_adapter_changes_the_answer():
    values = [adapted_logprobs(style, prompt_of(9), [5, 6]) for style in (None, *STYLES)]
    assert all(abs(a[0] - b[0]) + abs(a[1] - b[1]) > 0.02 for at, a in enumerate(values) for b in values[:at])


@pytest.mark.parametrize("kernels, speculation", [("cpu", "mtp"), ("torch", "off")])
def test_adapters_and_the_base_share_a_batch(kernels, speculation):
    engine = engine_with(*STYLES, kernels=kernels, speculation=speculation, max_num_batched_tokens=64)
    work = [(style, prompt_of(length)) for length in (1, 70) for style in (None, *STYLES)]
    most = []
    assert_serves(engine, work, each_step=lambda _: most.append(engine.stats().running))
    assert max(most) >= 4


@pytest.mark.parametrize("kind, style", [("llama", "all"), ("hybrid-moe", "attention")])
def test_other_families(kind, style):
    assert_serves(engine_with(style, kind=kind), [(style, prompt_of(20)), (None, prompt_of(5))], kind)


def test_a_quantised_base_stays_nearer_its_adapter_than_the_base():
    prompt = prompt_of(40)
    (reply,) = finish(engine_with("all", quantization="int8"), [request_for(prompt, 8, adapter=named("all"))])
    own, base = (torch.tensor(adapted_logprobs(style, prompt, reply.tokens)) for style in ("all", None))
    assert (own - torch.tensor(reply.values)).norm() < 0.2 * (base - own).norm()


def test_the_cache_is_keyed_by_content(tmp_path):
    engine, prompt = engine_with("all", "uneven"), prompt_of(140)

    def cached(**fields):
        return finish(engine, [request_for(prompt, 1, hints=[128], **fields)])[0].cached_tokens

    assert [cached(), cached(adapter=named("all")), cached(adapter=named("uneven"))] == [0, 0, 0]
    assert cached(adapter=Adapter(7, str(shutil.copytree(adapter("all")[0], tmp_path / "same")))) == 128
    digest = read(adapter("all")[0])[1]
    assert cached(cache_salt=digest) == cached(cache_salt=f"{digest}:") == 0


def test_more_adapters_than_slots_take_turns_while_callers_leave():
    engine, draw = engine_with(*STYLES, max_loras=2, overlaps=True), random.Random(0)
    leaving = []

    def churn(_):
        if draw.random() < 0.3 and len(leaving) < 20:
            leaving.append(request_for(prompt_of(3), 0, n=2, adapter=named(draw.choice(list(STYLES))), logprobs=None))
            engine.add(leaving[-1])
            engine._admit()
            engine.abort([leaving[-1].id, leaving[-1].id + 1])

    for _ in range(3):
        work = [(draw.choice([None, *STYLES]), prompt_of(draw.randint(1, 9))) for _ in range(7)]
        assert_serves(engine, work, each_step=churn)
    assert leaving and not any(each.live or each.users or each.held for each in engine.adapters._adapters.values())


def test_a_busy_adapter_cannot_keep_the_only_slot():
    engine = engine_with("all", "attention", max_loras=1)
    engine.add(request_for([1], 6, adapter=named("all")))
    engine.step()
    engine.add(rare := request_for([1], 1, adapter=named("attention")))
    for _ in range(400):
        engine.add(request_for([2], 6, adapter=named("all")))
        if any(output.id == rare.id for output in engine.step()):
            break
    else:
        raise AssertionError("it starved")
    assert engine.stats().waiting > 0


class Queue:
    """Drives the slots of an engine that runs no steps, so a request ends only when the test ends it."""

    def __init__(self, max_loras=1):
        self.engine, self.names = engine_with(*STYLES, max_loras=max_loras), {}

    def add(self, name, style, priority):
        request = request_for([1], 9, adapter=named(style), priority=priority)
        self.names[name] = request.id
        self.engine.add(request)
        return self.running()

    def end(self, *names):
        self.engine.abort([self.names.pop(name) for name in names])
        return self.running()

    def running(self):
        self.engine._admit()
        wait([slot.copy for slot in self.engine.adapters._slots if slot.copy])
        self.engine._admit()
        return {name for name, id in self.names.items() if self.engine._sequences[id].scheduled}


def test_only_a_higher_priority_passes_an_adapter_that_waits_for_the_slot():
    queue = Queue()
    queue.add("first", "all", 10)
    queue.add("other", "attention", 5)
    assert queue.add("equal", "all", 5) == queue.add("lower", "all", 6) == {"first"}
    assert queue.add("higher", "all", 4) == {"first", "higher"}
    assert queue.end("first", "higher") == {"other"}
    assert queue.end("other") == {"equal", "lower"}


def test_adapters_get_a_slot_by_priority_and_then_by_age():
    queue = Queue()
    queue.add("first", "all", 0)
    queue.add("early", "attention", 5)
    queue.add("urgent", "uneven", 1)
    queue.add("late", "all", 5)
    assert [queue.end(name) for name in ("first", "urgent", "early")] == [{"urgent"}, {"early"}, {"late"}]


def test_higher_priorities_cannot_keep_an_adapter_from_the_slot_for_ever(monkeypatch):
    queue = Queue()
    queue.add("first", "all", 10)
    queue.add("overdue", "attention", 10)
    monkeypatch.setattr(adapters_module, "MAX_WAIT_SECONDS", 0)
    # The slot is still in use, so the waiting adapter could not have taken it anyway.
    assert queue.add("passes", "all", 0) == {"first", "passes"}
    queue.end("first")
    assert queue.add("waits", "all", 0) == queue.add("other", "uneven", -5) == {"passes"}
    assert queue.end("passes") == {"overdue"}


def test_the_oldest_request_may_be_one_for_the_slots_owner(monkeypatch):
    queue = Queue()
    queue.add("first", "all", -5)
    queue.add("gone", "uneven", 0)
    queue.add("oldest", "all", 10)
    queue.add("other", "attention", 0)
    assert queue.end("gone") == {"first"}
    monkeypatch.setattr(adapters_module, "MAX_WAIT_SECONDS", 0)
    assert queue.running() == {"first", "oldest"}


@pytest.mark.parametrize("job", ["read", "copy"])
def test_a_load_that_hangs_shows_in_the_statistics(monkeypatch, job):
    engine, entered, gate = engine_with(), threading.Event(), threading.Event()
    owner, name = (adapters_module, "read_adapter") if job == "read" else (engine.executor.lora_slots, "put")
    real = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: (entered.set(), gate.wait(30), real(*args))[2])
    stalls = []

    def watch(_):
        if entered.is_set() and not gate.is_set():
            stalls.append(engine.stats().adapter_stall_seconds)
            gate.set()

    assert_serves(engine, [("all", prompt_of(4))], each_step=watch)
    assert stalls[0] > 0 and engine.stats().adapter_stall_seconds == 0


def test_steps_go_on_during_a_swap():
    engine, gate = engine_with("all", max_loras=2), threading.Event()
    put = engine.executor.lora_slots.put
    engine.executor.lora_slots.put = lambda *args: (gate.wait(30), put(*args))
    seen = []

    def open_when_two_have_ended(replies):
        seen.append([bool(reply.finish) for reply in replies.values()])
        if seen[-1] == [False, True, True]:
            gate.set()

    work = [("attention", prompt_of(4)), ("all", prompt_of(5)), (None, prompt_of(6))]
    assert_serves(engine, work, each_step=open_when_two_have_ended)
    assert gate.is_set()


def test_a_resident_adapter_has_no_copy_on_the_host_until_it_is_evicted(tmp_path):
    first = Adapter(0, str(shutil.copytree(adapter("all")[0], tmp_path / "all")))
    engine = engine_for("hybrid", enable_lora=True, adapters=(first,))
    shutil.rmtree(first.folder)
    assert engine.adapters._adapters[0].factors is None
    for style in ("all", "attention", "all"):
        assert_serves(engine, [(style, prompt_of(5))])


def test_an_unloaded_adapter_ends_its_requests_and_is_forgotten():
    engine = engine_with("all")
    assert_serves(engine, [("all", prompt_of(5))], each_step=lambda _: engine.adapters.unload(0))
    assert engine.adapters._adapters == {}
    # This stands for a request that the server had already sent when the adapter was unloaded.
    assert_serves(engine, [("all", prompt_of(5))])
    assert engine.adapters._adapters == {}


def test_a_request_keeps_its_adapter_while_its_grammar_compiles(tmp_path):
    old = Adapter(0, str(shutil.copytree(adapter("all")[0], tmp_path / "tuned")))
    engine, prompt = engine_for("hybrid", enable_lora=True, adapters=(old,)), prompt_of(5)
    request = request_for(prompt, 3, adapter=old, grammar="start: /[a-z]{40}/", stop_tokens=[IM_END])
    engine.add(request)
    shutil.copytree(adapter("attention")[0], old.folder, dirs_exist_ok=True)
    engine.adapters.unload(old.id)
    outputs = []
    while engine.busy:
        outputs += engine.step()
    tokens = [token for output in outputs for token in output.tokens]
    values = [logprob.value for output in outputs for logprob in output.logprobs or ()]
    assert len(tokens) == 3 and values == pytest.approx(adapted_logprobs("all", prompt, tokens), abs=5e-4)
    assert engine.adapters._adapters == {}
    engine.close()


@pytest.mark.parametrize("changes", [{"lora_alpha": 1}, {"tensors": lambda t: {name: 2 * t[name] for name in t}}])
def test_files_that_have_changed_are_refused_until_they_are_restored(tmp_path, changes):
    loaded, engine = Adapter(0, str(tmp_path), adapter_digest(edited(tmp_path))), engine_with()
    edited(tmp_path, **changes)
    assert "have changed" in finish(engine, [request_for([1], 2, adapter=loaded)])[0].error
    edited(tmp_path)
    assert finish(engine, [request_for([1], 2, adapter=loaded)])[0].finish == "length"


def test_an_adapter_that_cannot_be_read_fails_only_its_own_requests(tmp_path):
    requests = [request_for([1], 2, n=2, adapter=Adapter(5, str(tmp_path))), request_for([1], 2)]
    *failed, served = finish(engine_with(), requests)
    assert all("adapter_config.json" in reply.error for reply in failed) and served.finish == "length"
    assert "--enable-lora" in finish(engine_for("hybrid"), requests)[0].error


def read(folder, most_rank=32, dtype=torch.float32):
    targets = targets_of(read_config(checkpoint("hybrid")), EXTRAS)
    return read_adapter(Adapter(0, str(folder)), options_for("hybrid"), targets, most_rank, dtype, lambda: None)


def edited(folder, tensors=lambda tensors: tensors, encoding="utf-8", **settings):
    shutil.copytree(adapter("attention")[0], folder, dirs_exist_ok=True)
    weights, config = folder / "adapter_model.safetensors", folder / "adapter_config.json"
    save_file({name: each.clone() for name, each in tensors(load_file(weights)).items()}, weights)
    config.write_text(json.dumps(json.loads(config.read_text()) | settings, indent=1), encoding, newline="\r\n")
    return folder


def renamed(old, new):
    return lambda tensors: {name.replace(old, new): tensor for name, tensor in tensors.items()}


def plus(module, b=1.0):
    pair = {"A": torch.ones(2, 4), "B": torch.full((4, 2), b)}
    return lambda tensors: tensors | {f"base_model.model.{module}.lora_{x}.weight": each for x, each in pair.items()}


@pytest.mark.parametrize(
    "changes",
    [
        {"tensors": renamed("model.layers", "model.language_model.layers")},
        {"tensors": plus("model.visual.blocks.0.attn.qkv", b=0.0)},
        {"encoding": "utf-8-sig"},
        {"encoding": "utf-16"},
        *({"init_lora_weights": init} for init in (False, None, "gaussian", "eva", "orthogonal", "mica", "nora")),
    ],
)
def test_the_same_adapter_as_people_save_it(tmp_path, changes):
    torch.testing.assert_close(read(edited(tmp_path, **changes))[0], read(adapter("attention")[0])[0], atol=0, rtol=0)


@pytest.mark.parametrize(
    "changes, cause",
    [
        ({"tensors": renamed("o_proj", "c_proj")}, "c_proj"),
        ({"tensors": renamed("k_proj", "q_proj")}, "q_proj has the shapes"),
        ({"tensors": plus("model.visual.blocks.0.attn.qkv")}, "visual.blocks.0"),
        ({"tensors": plus("model.layers.0.mlp.experts")}, "mlp.experts"),
        ({"tensors": plus("lm_head")}, "lm_head has the shapes.*pagemill serve"),
        ({"tensors": lambda t: t | renamed("model.layers", "model.language_model.layers")(t)}, "already is"),
        (
            {"tensors": lambda t: t | {"base_model.model.lm_head.weight": torch.ones(1)}},
            "lm_head.weight is not the base",
        ),
        ({"tensors": lambda t: {name: t[name] for name in t if "o_proj.lora_B" not in name}}, "lacks .*o_proj.lora_B"),
        ({"tensors": lambda t: {name: t[name] / 0 for name in t}}, "not finite"),
        ({"tensors": lambda t: {}}, "adapts no projection"),
        ({"use_dora": True}, "use_dora.*pagemill serve"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"target_parameters": ["mlp.experts.down_proj"]}, "target_parameters"),
        ({"bias": "all"}, "bias"),
        ({"init_lora_weights": "pissa_niter_4"}, "pissa_niter_4"),
        ({"init_lora_weights": "astra"}, "astra"),
        ({"init_lora_weights": "a future method"}, "a future method"),
        ({"kasa_config": {"beta": 1}}, "kasa_config"),
        ({"peft_type": "IA3"}, "IA3"),
        ({"lora_alpha": None}, "lora_alpha"),
    ],
)
def test_nothing_is_dropped_in_silence(tmp_path, changes, cause):
    with pytest.raises(StartupError, match=cause):
        read(edited(tmp_path, **changes))


def test_a_rank_past_the_limit_stops_the_start():
    with pytest.raises(StartupError, match="rank is 20, and --max-lora-rank allows 16"):
        engine_with("uneven", max_lora_rank=16)
