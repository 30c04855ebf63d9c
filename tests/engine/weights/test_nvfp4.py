"""NVFP4 checkpoints in both layouts, against the compressed-tensors package's own unpacking."""

import json
import zlib

import pytest
import torch
from checkpoints import tensors_of
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from quantised import rewritten
from safetensors.torch import load_file, save_file

from pagemill.engine.check.shapes import PUBLISHED
from pagemill.engine.checkpoint.config import parse_config, read_config
from pagemill.engine.checkpoint.files import text_name
from pagemill.engine.checkpoint.nvfp4 import mixed_sizes
from pagemill.engine.errors import StartupError
from pagemill.engine.weights import layout, open_weights
from pagemill.engine.weights.layout import Slice

E2M1 = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16, "actorder": "static"}
GROUPS = {
    "group_0": {"format": "float-quantized", "weights": {"type": "float", "num_bits": 8, "strategy": "channel"}},
    "group_1": {"format": "nvfp4-pack-quantized", "weights": E2M1},
}
SETTINGS = {
    "compressed-tensors": {"quant_method": "compressed-tensors", "format": "mixed-precision", "config_groups": GROUPS},
    "ModelOpt": {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"lm_head": {"quant_algo": "W4A16_NVFP4"}}},
}
GATE_UP = {f"layers.0.mlp.{name}_proj": 384 for name in ("gate", "up")}


def write_mix(folder, tool):
    """Writes the MLPs in NVFP4, each matrix with its own global scale, and attention in FP8. Returns the weights."""
    tensors, expected = dict(tensors_of("qwen3")), {}
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        module, (rows, columns) = name.removesuffix(".weight"), tensors.pop(name).shape
        random = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        codes = torch.randint(256, (rows, columns // 2), generator=random, dtype=torch.uint8)
        scales = torch.randint(127, (rows, columns), generator=random, dtype=torch.uint8).view(torch.float8_e4m3fn)
        overall = torch.rand((), generator=random) / 1000
        if ".mlp." not in name:
            stored, weights = {"weight": scales, "weight_scale": overall}, scales.float() * overall
        else:
            scales = scales[:, ::16]
            weights = unpack_fp4_from_uint8(codes, rows, columns, torch.float32) * scales.float().repeat_interleave(
                16, 1
            )
            if tool == "ModelOpt":
                stored = {"weight": codes, "weight_scale_2": overall, "input_scale": torch.tensor(1.0)}
                weights *= overall
            else:
                stored = {"weight_packed": codes, "weight_global_scale": 1 / overall[None]}
                stored["input_global_scale"] = torch.ones(1)
                weights /= stored["weight_global_scale"]
            stored["weight_scale"] = scales
        tensors |= {f"{module}.{suffix}": tensor for suffix, tensor in stored.items()}
        expected[text_name(name).removesuffix(".weight")] = weights
    rewritten("qwen3", folder, tensors, quantization_config=SETTINGS[tool])
    return expected


def opened(folder):
    return open_weights(folder, read_config(folder), device="cpu", dtype=torch.float32)


def assert_same(found, wanted, tool):
    """A division and a multiplication by the reciprocal may differ in the last bit."""
    torch.testing.assert_close(found, wanted, atol=0, rtol=0 if tool == "ModelOpt" else 2e-7)


@pytest.mark.parametrize("tool", SETTINGS)
def test_every_weight_keeps_its_value(tmp_path, monkeypatch, tool):
    monkeypatch.setattr(layout, "CPU_SLAB", 20_000)
    expected = write_mix(tmp_path, tool)
    with opened(tmp_path) as weights:
        for module, wanted in expected.items():
            (matrix,) = weights.matrices({module: len(wanted)}, wanted.shape[1])
            assert matrix.kind.startswith("NVFP4" if ".mlp." in module else "FP8")
            assert_same(matrix.dense(), wanted, tool)
        assert "_proj" not in "".join(weights.unused_warnings(fp8_kv=False))


@pytest.mark.parametrize("tool", SETTINGS)
def test_fused_slices_keep_their_own_global_scales(tmp_path, tool):
    expected = write_mix(tmp_path, tool)
    tp_slice = Slice([range(8, 16), range(200, 300)], range(32, 128))
    with opened(tmp_path) as weights:
        (matrix,) = weights.matrices(GATE_UP, 128, slices=dict.fromkeys(GATE_UP, tp_slice))
    wanted = [expected[module][run.start : run.stop, 32:] for module in GATE_UP for run in tp_slice.rows]
    assert matrix.tail is None
    assert_same(matrix.dense(), torch.cat(wanted), tool)


def test_an_older_export_names_its_format_in_a_file_of_its_own(tmp_path):
    write_mix(tmp_path, "ModelOpt")
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": config.pop("quantization_config")}))
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert read_config(tmp_path).quantization["quant_method"] == "modelopt"


@pytest.mark.parametrize(
    ("suffix", "tensor", "words"),
    [
        ("weight_scale_2", None, "lacks the tensor layers.0.mlp.up_proj.weight_scale_2"),
        ("weight_scale_2", torch.ones(5), "global scales"),
        ("weight_scale", torch.ones(384, 4).to(torch.float8_e4m3fn), "shape"),
        ("pre_quant_scale", torch.ones(128), "pre_quant_scale"),
    ],
)
def test_tensors_that_do_not_fit_are_refused(tmp_path, suffix, tensor, words):
    write_mix(tmp_path, "ModelOpt")
    tensors = load_file(tmp_path / "model.safetensors") | {f"model.layers.0.mlp.up_proj.{suffix}": tensor}
    save_file({name: each for name, each in tensors.items() if each is not None}, tmp_path / "model.safetensors")
    with pytest.raises(StartupError, match=words), opened(tmp_path) as weights:
        weights.matrices(GATE_UP, 128)


MIXERS, MLPS = r"re:.*(self_attn|linear_attn)\..*", r"re:.*mlp\..*(gate|up|down)_proj$"
LAST_MLPS = r"re:.*layers\.(5[6-9]|6[0-3])\.mlp\..*"
UNSLOTH = SETTINGS["compressed-tensors"] | {
    "config_groups": {
        "group_0": GROUPS["group_0"] | {"targets": [MIXERS, LAST_MLPS, "re:.*lm_head"]},
        "group_1": GROUPS["group_1"] | {"targets": [MLPS]},
    }
}
NVIDIA_LAYERS = {"lm_head": {"quant_algo": "NVFP4"}}
NVIDIA_LAYERS |= {f"model.language_model.layers.{at}.mlp.experts": {"quant_algo": "W4A16_NVFP4"} for at in range(40)}


@pytest.mark.parametrize(
    ("shape", "settings", "sizes"),
    [
        ("27B", UNSLOTH, (1, (56 * 0.5625 + 8) / 64, 1)),
        ("35B-A3B", {"quant_algo": "MIXED_PRECISION", "quantized_layers": NVIDIA_LAYERS}, (2, 0.5625, 0.5625)),
        ("27B", {"quant_algo": "NVFP4", "ignore": ["lm_head", "*.linear_attn"]}, ((16 * 0.5625 + 96) / 64, 0.5625, 2)),
        ("27B", {"quant_method": "fp8"}, None),
    ],
)
def test_a_plan_counts_each_part_in_its_own_format(shape, settings, sizes):
    assert mixed_sizes(parse_config(PUBLISHED[shape] | {"quantization_config": settings})) == sizes
