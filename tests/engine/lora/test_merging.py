"""Adapters that are merged while loading, against PEFT's own unmerged model."""

import json
from dataclasses import replace

import pytest
import torch
from adapters import assert_as_peft, trained
from checkpoints import VOCAB_SIZE, oracle, tensors_of
from engines import finish, options_for, prompt_of, request_for
from quantised import rewritten, write_fp8
from rigs import CPU
from safetensors.torch import load_file, save_file
from seeing import PAD, picture, processor, prompt_with, seeing_oracle, sighted

from pagemill.engine.checkpoint.adapter import saved_vocab_size
from pagemill.engine.checkpoint.config import read_config
from pagemill.engine.checkpoint.identity import adapter_digest
from pagemill.engine.engine import Engine
from pagemill.engine.errors import StartupError
from pagemill.engine.lora import merging, updates
from pagemill.engine.options import Adapter
from pagemill.engine.weights import open_weights
from pagemill.engine.weights.layout import Slice

STACKS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
TOKENS = {"trainable_token_indices": [1, 300]}
PROMPT = [1, 300, 2, *prompt_of(6), 1]
# Each case has a kind of model, PEFT's settings, and whether the merged head is tied to the embedding.
CASES = {
    "DoRA": ("hybrid", {"target_modules": "all-linear", "use_dora": True, "use_rslora": True}, True),
    "DoRA of tied matrices": (
        "hybrid",
        {"target_modules": ["embed_tokens"], "use_dora": True, "ensure_weight_tying": True},
        False,
    ),
    "a head, after a resize": ("hybrid", {"target_modules": ["lm_head"], "resize": 651}, False),
    "a smaller vocabulary": ("hybrid", {"resize": 603}, True),
    "saved modules": ("hybrid-untied", {"modules_to_save": ["embed_tokens", "lm_head", "norm", "down_proj"]}, False),
    "a saved embedding": ("hybrid", {"modules_to_save": ["embed_tokens"]}, False),
    "a saved, resized embedding": ("hybrid", {"modules_to_save": ["embed_tokens"], "resize": 650}, False),
    "saved and tied": ("hybrid", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, True),
    "tokens": ("hybrid", TOKENS, True),
    "new tokens": ("hybrid", {"trainable_token_indices": [1, 645], "resize": 650}, True),
    "tokens of each": ("hybrid", {"trainable_token_indices": {"embed_tokens": [1], "lm_head": [2]}}, False),
    "tokens and a head": ("hybrid", TOKENS | {"target_modules": ["lm_head"]}, False),
    "biases": ("qwen2", {"target_modules": ["q_proj"], "bias": "all", "lora_bias": True}, False),
    "experts": (
        "hybrid-moe",
        {
            "target_modules": ["up_proj", "shared_expert_gate"],
            "target_parameters": [*STACKS, "mlp.gate.weight"],
            "rank_pattern": {"experts.down_proj": 2},
            "alpha_pattern": {"experts.gate_up_proj": 3},
        },
        False,
    ),
    "saved experts": ("hybrid-moe", {"modules_to_save": ["experts"]}, False),
}


@pytest.fixture(autouse=True)
def small_slabs(monkeypatch):
    """Slabs end in the middle of an expert, and a trained token lies past the first."""
    monkeypatch.setattr(updates, "SLAB", 128 * 200)


def options_with(folder, kind="hybrid", base=None, **changes):
    overrides = {"vocab_size": size} if (size := saved_vocab_size(folder)) else {}
    options = options_for(kind, merged_adapter=Adapter(0, str(folder)), hf_overrides=overrides, **changes)
    return replace(options, folder=str(base or options.folder))


def reply_of(engine, prompt=PROMPT, **fields):
    return finish(engine, [request_for(prompt, 2, **fields)])[0]


def edit(folder, change):
    path = folder / "adapter_model.safetensors"
    save_file({name: each.contiguous() for name, each in change(load_file(path)).items()}, path)


@pytest.mark.parametrize("name", CASES)
def test_whatever_peft_saves(tmp_path, name):
    kind, settings, tied = CASES[name]
    model, engine = trained(tmp_path, oracle(kind), **settings), Engine(options_with(tmp_path, kind))
    assert_as_peft(model, PROMPT, reply_of(engine, prompt_logprobs=0))
    assert engine.info.warnings == [] and engine.info.vocab_size == settings.get("resize", VOCAB_SIZE)
    assert (engine.runner.model.head is engine.runner.model.embedding) == tied


def test_a_vocabulary_of_an_odd_size_in_the_gpus_kernels(tmp_path):
    model = trained(tmp_path, oracle("llama"), resize=603)
    engine = Engine(options_with(tmp_path, "llama", kernels="triton", max_num_seqs=2, max_num_batched_tokens=8))
    assert_as_peft(model, [602, 1], reply_of(engine, [602, 1]), 1e-3)


def test_experts_that_the_base_keeps_separate_and_an_older_peft_transposed(tmp_path):
    model = trained(tmp_path / "adapter", oracle("hybrid-moe"), target_parameters=STACKS[:1])
    tensors = tensors_of("hybrid-moe")
    for name in [name for name in tensors if name.endswith(tuple(STACKS))]:
        experts, _, stack = name.rpartition(".")
        parts = ["down_proj"] if stack == "down_proj" else ["gate_proj", "up_proj"]
        for index, matrix in enumerate(tensors.pop(name)):
            tensors |= {f"{experts}.{index}.{x}.weight": y.clone() for x, y in zip(parts, matrix.chunk(len(parts)))}
    rewritten("hybrid-moe", tmp_path / "base", tensors)

    def transposed(saved):
        for a in [name for name in saved if name.endswith("experts.lora_A.weight")]:
            b = a.replace("lora_A", "lora_B")
            by_expert_a, by_expert_b = saved[a].view(6, 4, -1), saved[b].view(-1, 4, 6)
            saved[a], saved[b] = by_expert_b.permute(2, 1, 0).flatten(0, 1), by_expert_a.permute(2, 1, 0).flatten(1)
        return saved

    edit(tmp_path / "adapter", transposed)
    assert_as_peft(model, PROMPT, reply_of(Engine(options_with(tmp_path / "adapter", "hybrid-moe", tmp_path / "base"))))


def test_the_vision_tower(tmp_path):
    targets = ["qkv", "linear_fc2", "patch_embed.proj", "o_proj"]
    model = trained(tmp_path, seeing_oracle(), target_modules=targets, modules_to_save=["merger.norm"], lora_alpha=1)
    prompt, images = prompt_with(prompt_of(3), image := picture(96, 64), prompt_of(2))
    reply = reply_of(Engine(options_with(tmp_path, base=sighted())), prompt, images=images)
    inputs = processor()(images=[image], return_tensors="pt")
    seeing = lambda input_ids: model(input_ids=input_ids, **inputs, mm_token_type_ids=(input_ids == PAD).int())  # noqa: E731
    assert_as_peft(seeing, prompt, reply, 1e-3)
    # Without the tower, its part of the adapter is not needed.
    assert_as_peft(model, PROMPT, reply_of(Engine(options_with(tmp_path, base=sighted(), language_model_only=True))))


def merged_matrix(options, module, shape, tp_slice=None, **how):
    opened = open_weights(options.folder, read_config(options.folder), device=CPU, **how)
    with opened as stored, merging(stored, options, CPU) as weights:
        return weights.matrices({module: shape[0]}, shape[1], slices=tp_slice and {module: tp_slice})[0]


def test_it_is_merged_in_float32_before_quantisation_whatever_the_bases_format(tmp_path):
    module, stored_name = "layers.1.mlp.down_proj", "model.layers.1.mlp.down_proj.weight"
    model = trained(tmp_path / "adapter", oracle("qwen2"), target_modules=[module], use_dora=True)
    exact = model.merge_and_unload().state_dict()[stored_name]
    options, shape, half = options_with(tmp_path / "adapter", "qwen2"), exact.shape, {"dtype": torch.bfloat16}
    rewritten("qwen2", tmp_path / "merged", tensors_of("qwen2") | {stored_name: exact})
    whole = replace(options, folder=str(tmp_path / "merged"), merged_adapter=None)
    for quantization in (None, "int4", "fp8"):
        found, expected = (
            merged_matrix(each, module, shape, quantization=quantization, **half) for each in (options, whole)
        )
        # The sums' last bits may differ, which changes a few roundings.
        assert found.form == expected.form and (found.data != expected.data).float().mean() < 0.002

    # A rank loads some columns, and DoRA's norms are still those of whole rows.
    part = merged_matrix(options, module, shape, Slice([range(5, 250)], range(192, 384)), dtype=torch.float32)
    torch.testing.assert_close(part.data, exact[5:250, 192:])

    write_fp8("qwen2", tmp_path / "fp8", lambda name: "_proj" in name)
    found = merged_matrix(replace(options, folder=str(tmp_path / "fp8")), module, shape, **half)
    before = tensors_of("qwen2")[stored_name].float()
    assert not found.quantised and (found.dense() - exact).norm() < 0.15 * (before - exact).norm()


def renamed(old, new):
    return lambda tensors: {name.replace(old, new): tensor for name, tensor in tensors.items()}


@pytest.mark.parametrize(
    "change, cause",
    [
        (renamed("o_proj", "c_proj"), "c_proj.weight, which this base model does not have"),
        (renamed("o_proj", "q_proj"), "q_proj has the shapes"),
        (lambda t: {name: each / 0 for name, each in t.items()}, "not finite"),
        (lambda t: t | {"base_model.model.model.norm.weight": torch.ones(3)}, "norm.weight has the shape"),
        (lambda t: t | {"base_model.model.score.weight": torch.ones(2, 128)}, "score.weight"),
        (lambda t: t | {"model.embed_tokens.weight": torch.ones(650, 128)}, "lacks the whole of lm_head"),
    ],
)
def test_nothing_is_dropped_in_silence(tmp_path, change, cause):
    trained(tmp_path, oracle("hybrid"))
    edit(tmp_path, change)
    with pytest.raises(StartupError, match=cause):
        Engine(options_with(tmp_path))


def test_files_that_changed_after_their_digest_are_refused(tmp_path):
    trained(tmp_path, oracle("hybrid"))
    options = replace(options_with(tmp_path), merged_adapter=Adapter(0, str(tmp_path), adapter_digest(tmp_path)))
    config = tmp_path / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"lora_alpha": 1}))
    with pytest.raises(StartupError, match="have changed"):
        Engine(options)
