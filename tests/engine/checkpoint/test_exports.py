"""Checkpoints as fine-tuners and quantisers save them."""

import json
import shutil

import pytest
import torch
from checkpoints import checkpoint, config_of, tensors_of
from quantised import rewritten, write_packed
from safetensors.torch import save_file
from tokenizers import Regex, pre_tokenizers

from pagemill.engine.checkpoint.config import parse_config, read_config
from pagemill.engine.checkpoint.files import check_quantization, text_name
from pagemill.engine.checkpoint.vocabulary import read_tokenizer
from pagemill.engine.errors import StartupError
from pagemill.engine.model import load_model
from pagemill.engine.options import EngineOptions
from pagemill.engine.weights import open_weights
from pagemill.kernels.reference import ReferenceKernels

TEXT = "model.language_model."
TENSORS = tensors_of("hybrid")
EMBEDDING = TENSORS[f"{TEXT}embed_tokens.weight"]
AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 64, "data_type": "int"}


def loaded(folder, **options):
    """Returns the loaded model and the startup warnings."""
    options, warnings = EngineOptions(str(folder), max_model_len=64, **options), []
    config = read_config(folder, options.hf_overrides)
    model = load_model(options, config, ReferenceKernels(), torch.bfloat16, torch.device("cpu"), warnings.extend)
    return model, warnings


@pytest.mark.parametrize("prefix", [TEXT + 2 * "language_model.", "language_model.model.", "", "thinker.backbone."])
def test_the_prefix_is_found_from_the_tensors(tmp_path, prefix):
    tensors = {name.replace(TEXT, prefix).replace("model.visual", prefix + "visual"): t for name, t in TENSORS.items()}
    model, warnings = loaded(rewritten("hybrid", tmp_path, tensors))
    assert torch.equal(model.decoder.head.data, EMBEDDING) and model.drafters and not warnings


@pytest.mark.parametrize("trained", [True, False])
def test_a_stored_head_wins_over_the_tied_flag_and_a_copy_costs_nothing(tmp_path, trained):
    head = EMBEDDING.clone()
    head[-1, -1] += trained
    model, warnings = loaded(rewritten("hybrid", tmp_path, TENSORS | {"lm_head.weight": head}))
    assert torch.equal(model.decoder.head.data, head) and torch.equal(model.decoder.embedding.data, EMBEDDING)
    assert (model.decoder.head is model.decoder.embedding) != trained and not warnings


def test_a_second_file_is_read_if_an_index_names_both_and_is_reported_if_not(tmp_path):
    head = {name: tensor for name, tensor in TENSORS.items() if name.startswith("mtp.")}
    rewritten("hybrid", tmp_path, {name: TENSORS[name] for name in TENSORS.keys() - head})
    save_file(head, tmp_path / "model_mtp.safetensors")
    files = dict.fromkeys(head, "model_mtp.safetensors")
    for index in ("{", json.dumps({"weight_map": files})):
        (tmp_path / "model.safetensors.index.json").write_text(index)
        model, (warning,) = loaded(tmp_path)
        assert not model.drafters and "model_mtp.safetensors" in warning
    files = dict.fromkeys(TENSORS, "model.safetensors") | files
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    model, warnings = loaded(tmp_path)
    assert model.drafters and not warnings


@pytest.mark.parametrize(
    "name",
    [
        f"{TEXT}layers.0.mlp.up_proj.lora_A.weight",
        f"{TEXT}layers.0.mlp.up_proj.bias",
        f"{TEXT}layers.4.input_layernorm.weight",
        "mtp.layers.1.input_layernorm.weight",
        f"model.{TEXT}norm.weight",
        "score.weight",
    ],
)
def test_a_tensor_that_is_not_used_is_named(tmp_path, name):
    harmless = {"layers.1.mlp.up_proj.bias": torch.zeros(384), "layers.3.self_attn.rotary_emb.inv_freq": torch.ones(8)}
    _, (warning,) = loaded(rewritten("hybrid", tmp_path, TENSORS | harmless | {name: torch.ones(128)}))
    assert name.endswith(warning.rpartition(": ")[2].removesuffix("."))


def test_scales_for_kv_are_named_where_they_would_have_counted(tmp_path):
    folder = rewritten("hybrid", tmp_path, TENSORS | {f"{TEXT}layers.3.self_attn.k_scale": torch.ones(1)})
    assert loaded(folder)[1] == []
    assert "layers.3.self_attn.k_scale" in loaded(folder, kv_cache_dtype="fp8")[1][0]


def test_dummy_weights_take_the_form_of_an_fp8_checkpoint():
    settings = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
    model, _ = loaded(checkpoint("hybrid"), load_format="dummy", hf_overrides=settings)
    (projection,), (down,) = model.decoder.blocks[0].project.parts, model.decoder.blocks[1].down.parts
    assert projection.fp8 and projection.tail and not model.decoder.head.bits
    assert (down.block_rows, down.group) == (128, 128) and 0.5 < down.dense().norm(dim=1).mean() < 2


def test_an_mtp_head_may_go_unused_by_choice_but_not_for_want_of_a_part(tmp_path):
    assert loaded(checkpoint("hybrid"), speculation="off")[1] == []
    tensors = {name: tensor for name, tensor in TENSORS.items() if name != "mtp.fc.weight"}
    assert "mtp.layers.0" in loaded(rewritten("hybrid", tmp_path, tensors))[1][0]


def test_layers_that_the_config_leaves_out_are_named():
    assert "layers.1.mlp" in loaded(checkpoint("qwen3"), hf_overrides={"num_hidden_layers": 1})[1][0]
    with pytest.raises(StartupError, match="layer_types"):
        read_config(checkpoint("hybrid"), {"num_hidden_layers": 8})


def test_a_matrix_that_cannot_be_quantised_is_named(tmp_path):
    cut = {"gate_proj": slice(40), "up_proj": slice(40), "down_proj": (slice(None), slice(40))}
    tensors = {name: tensor[cut.get(name.split(".")[-2], ...)] for name, tensor in tensors_of("qwen3").items()}
    _, (warning,) = loaded(rewritten("qwen3", tmp_path, tensors, intermediate_size=40), quantization="int8")
    assert warning.endswith("layers.0.mlp.down_proj.weight, layers.1.mlp.down_proj.weight.")


@pytest.mark.parametrize(
    ("packing", "written"),
    [
        ("auto_round:auto_gptq", {"quant_method": "gptq"}),
        ("auto_round", {"quant_method": "gptq", "checkpoint_format": "gptq_v2"}),
        ("auto_round:gptqmodel", {"quant_method": "gptq", "checkpoint_format": "gptq_v2"}),
        ("auto_round:auto_awq", {"quant_method": "awq"}),
    ],
)
def test_auto_round(tmp_path, packing, written):
    name = "model.layers.0.mlp.up_proj.weight"
    expected = write_packed("qwen3", tmp_path, AUTO_ROUND | written, name.__eq__)[name]
    spared = {"lm_head": {"bits": 16, "data_type": "float"}}
    settings = AUTO_ROUND | {"packing_format": packing, "extra_config": spared}
    config = parse_config(config_of("qwen3") | {"quantization_config": settings})
    with open_weights(tmp_path, config, device="cpu", dtype=torch.float32) as weights:
        assert torch.equal(weights.matrices({text_name(name).removesuffix(".weight"): 384}, 128)[0].dense(), expected)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"quant_method": "gptq", "bits": 4, "rotation": "hadamard"}, "Hadamard"),
        (AUTO_ROUND | {"rotation_config": {"block_size": 32}}, "Hadamard"),
        (AUTO_ROUND | {"extra_config": {"down_proj": {"bits": 2}}}, "2-bit"),
        (AUTO_ROUND | {"data_type": "nv_fp"}, "NVFP4"),
        (AUTO_ROUND | {"packing_format": "auto_round:fake"}, "auto_round:fake"),
        (AUTO_ROUND | {"act_bits": 8}, "activations"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "NVFP4_AWQ"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 32}, "groups of 32"),
        ({"quant_algo": "MIXED_PRECISION", "quantized_layers": {"lm_head": {"quant_algo": "MXFP8"}}}, "MXFP8"),
        ({"bits": 4, "group_size": 64}, "MLX"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "E5M2"),
    ],
)
def test_a_format_that_cannot_be_read_is_named_from_the_config(settings, words):
    with pytest.raises(StartupError, match=words):
        check_quantization(parse_config(config_of("qwen3") | {"quantization_config": settings}).quantization)


def test_a_split_pattern_that_has_lost_the_vowel_signs_is_restored(tmp_path):
    folder = shutil.copytree(checkpoint("qwen3"), tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    saved = read_tokenizer(folder)
    steps = [pre_tokenizers.Split(Regex(r"\p{L}+"), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
    saved.pre_tokenizer = pre_tokenizers.Sequence(steps)
    saved.save(str(folder / "tokenizer.json"))
    assert len(read_tokenizer(folder).pre_tokenizer.pre_tokenize_str("नमस्ते")) == 4
    (folder / "tokenizer_config.json").write_text(json.dumps({"pretokenize_regex": r"[\p{L}\p{M}]+"}))
    assert len(read_tokenizer(folder).pre_tokenizer.pre_tokenize_str("नमस्ते")) == 1
