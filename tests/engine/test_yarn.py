"""YaRN and --hf-overrides, against transformers."""

import json

import pytest
import torch
from checkpoints import CONFIG_4B, checkpoint, config_of
from engines import engine_for, finish, prompt_of, request_for
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5TextConfig, Qwen3_5TextRotaryEmbedding

from pagemill.engine.checkpoint.config import parse_config, read_config
from pagemill.engine.errors import StartupError
from pagemill.engine.models.rotary import rotary_table

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 262144}
ROPE = CONFIG_4B["text_config"]["rope_parameters"]


@pytest.mark.parametrize(
    ("changes", "length"),
    [
        ({}, 1_010_000),
        ({"factor": 3.0, "beta_fast": 16, "beta_slow": 2, "truncate": False, "attention_factor": 1.2}, 50_000),
        ({"factor": None, "original_max_position_embeddings": 100, "mscale": 1.0, "mscale_all_dim": 0.7}, 50_000),
    ],
)
def test_the_table_is_transformers_to_its_last_position(changes, length):
    text = CONFIG_4B["text_config"] | {"rope_parameters": ROPE | YARN | changes}
    positions = torch.tensor([0, 1, 777, length // 2, length - 1])
    cos, sin = Qwen3_5TextRotaryEmbedding(Qwen3_5TextConfig(**text))(torch.zeros(1), positions[None, None])
    table = rotary_table(parse_config(text), length, torch.device("cpu"))
    torch.testing.assert_close(table[positions], torch.stack((cos[0, :, :32], sin[0, :, :32]), 1), atol=1e-6, rtol=0)


@pytest.mark.parametrize("nested", [True, False])
@pytest.mark.parametrize(
    "overrides",
    [
        {"text_config": {"rope_parameters": ROPE | YARN}},
        {"rope_parameters": YARN},
        {"rope_scaling": {"type": "yarn", "factor": 4}},
    ],
)
def test_each_spelling_of_the_recipe_gives_one_config(tmp_path, nested, overrides):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG_4B if nested else CONFIG_4B["text_config"]))
    config = read_config(tmp_path, overrides)
    assert (config.max_positions, config.rotary_dim) == (1_048_576, 64)
    assert config.rotary.items() >= (ROPE | YARN).items()
    assert config.rotary["attention_factor"] == pytest.approx(1.1386, abs=1e-4)


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ({"rope_paramters": YARN}, "Did you mean 'rope_parameters'"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "--hf-overrides lacks the key 'factor'"),
        ({"rope_parameters": YARN | {"factor": "four"}}, "wrong kind"),
        ({"rope_parameters": YARN | {"factor": 0.25}}, "at least 1"),
        ({"rope_parameters": YARN | {"factor": 1000}}, "at most 16,777,216"),
        ({"rope_theta": 0}, "above 1"),
        ({"text_config": 3}, "wrong kind"),
        ({"output_gate_type": "sigmoid"}, "'sigmoid' is not supported"),
    ],
)
def test_a_wrong_override_is_named(overrides, words):
    with pytest.raises(StartupError, match=words):
        read_config(checkpoint("hybrid"), overrides)


@pytest.mark.parametrize("kernels", ["torch", "cpu"])
def test_an_engine_goes_past_the_original_context_as_transformers_does(kernels):
    rope = config_of("hybrid")["text_config"]["rope_parameters"] | YARN | {"original_max_position_embeddings": 8}
    overrides = {"rope_parameters": rope, "max_position_embeddings": 8}
    engine = engine_for("hybrid-wide", kernels=kernels, hf_overrides=overrides, max_model_len=None, max_num_seqs=1)
    assert engine.info.max_model_len == 32
    request = request_for(prompt_of(20), 2)
    (reply,) = finish(engine, [request])
    config = AutoConfig.from_pretrained(checkpoint("hybrid-wide")).get_text_config()
    config.rope_parameters = rope
    model = AutoModelForCausalLM.from_pretrained(checkpoint("hybrid-wide"), config=config, dtype=torch.float32)
    rows = model(torch.tensor([request.prompt + reply.tokens[:1]])).logits[0, -2:].log_softmax(-1)
    assert reply.values == pytest.approx(rows[range(2), reply.tokens].tolist(), abs=2e-4)
