import pytest
import torch
from checkpoints import tensors_of
from quantised import rewritten, write_compressed, write_fp8, write_packed
from safetensors.torch import load_file, save_file

from pagemill.engine.checkpoint.config import read_config
from pagemill.engine.checkpoint.files import check_quantization, text_name
from pagemill.engine.errors import StartupError
from pagemill.engine.weights import layout, open_weights

AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "GEMM", "zero_point": True}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 64, "sym": True, "desc_act": False}
QKV = {f"layers.0.self_attn.{x}_proj": rows for x, rows in (("q", 256), ("k", 128), ("v", 128))}


def opened(folder, **options):
    return open_weights(folder, read_config(folder), device="cpu", dtype=torch.float32, **options)


def formats_of(folder, expected):
    """Check every matrix against `expected`, and return the (bits, has zeros) that occur."""
    found = set()
    with opened(folder) as weights:
        for name, tensor in expected.items():
            if tensor.ndim == 2:
                module = text_name(name).removesuffix(".weight")
                (matrix,) = weights.matrices({module: len(tensor)}, tensor.shape[1])
                assert torch.equal(matrix.dense(), tensor), name
                found.add((matrix.bits, matrix.zeros is not None))
    return found


def test_a_config_group_may_quantise_no_weights():
    check_quantization({"quant_method": "compressed-tensors", "config_groups": {"kv": {"weights": None}}})


def in_attention(name):
    return "self_attn" in name


@pytest.mark.parametrize(
    ("layout", "bits", "symmetric", "grouping"),
    [
        ("pack-quantized", 4, True, {"group_size": 128, "actorder": "static"}),
        ("pack-quantized", 4, False, {"group_size": 32}),
        ("pack-quantized", 8, True, {"strategy": "channel"}),
        ("pack-quantized", 8, False, {"group_size": 64}),
        ("int-quantized", 8, True, {"strategy": "channel"}),
        ("int-quantized", 8, False, {"strategy": "tensor"}),
    ],
)
def test_files_written_by_compressed_tensors(tmp_path, layout, bits, symmetric, grouping):
    expected = write_compressed(tmp_path, layout, ["re:.*k_proj"], num_bits=bits, symmetric=symmetric, **grouping)
    assert {(0, False), (bits, not symmetric)} <= formats_of(tmp_path, expected)


@pytest.mark.parametrize(
    "settings",
    [
        AWQ,
        GPTQ,
        GPTQ | {"sym": False},
        GPTQ | {"sym": False, "checkpoint_format": "gptq_v2"},
        GPTQ | {"bits": 8, "group_size": -1, "desc_act": True},
        GPTQ | {"bits": 8, "sym": False},
    ],
)
def test_awq_and_gptq(tmp_path, monkeypatch, settings):
    monkeypatch.setattr(layout, "CPU_SLAB", 80_000)
    expected = write_packed("hybrid", tmp_path, settings, lambda name: ".mlp." in name)
    assert formats_of(tmp_path, expected) == {(0, False), (settings["bits"], not settings.get("sym"))}


@pytest.mark.parametrize(
    "grouping", [{"strategy": "channel"}, {"strategy": "tensor"}, {"strategy": "group", "group_size": 64}], ids=str
)
def test_fp8_written_by_compressed_tensors(tmp_path, grouping):
    expected = write_compressed(tmp_path, "float-quantized", ["re:.*k_proj"], num_bits=8, type="float", **grouping)
    assert formats_of(tmp_path, expected) == {(0, False), (8, False)}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(
    ("rows", "columns", "scales"), [(256, 384, (2, 3)), (192, 384, (192, 3)), (256, 576, (2, 9)), (64, 96, (64, 3))]
)
def test_fp8_blocks_keep_every_bit_of_scales_far_below_float16(tmp_path, rows, columns, scales, dtype):
    weight = torch.randn(rows, columns, generator=torch.Generator().manual_seed(0)) * 1e-6
    expected = write_fp8("llama", tmp_path, lambda name: True, dtype, {"lm_head.weight": weight})
    with opened(tmp_path) as weights:
        (matrix,) = weights.matrices({"lm_head": rows}, columns)
    assert matrix.scales.shape == scales and matrix.scales.max() < 2**-24
    assert torch.equal(matrix.dense(), expected["lm_head.weight"])


@pytest.mark.parametrize(
    ("scales", "words"),
    [
        (None, "lacks the tensor lm_head.weight_scale"),
        (torch.ones(4, 4), "shape"),
        (torch.ones(256, 8).byte(), "MXFP8"),
    ],
)
def test_fp8_codes_without_scales_that_fit(tmp_path, scales, words):
    tensors = {"lm_head.weight": torch.ones(256, 256).to(torch.float8_e4m3fn)}
    rewritten("llama", tmp_path, tensors | ({} if scales is None else {"lm_head.weight_scale": scales}))
    with pytest.raises(StartupError, match=words), opened(tmp_path) as weights:
        weights.matrices({"lm_head": 256}, 256)


@pytest.mark.parametrize(("stored", "flag"), [(True, None), (True, "int8"), (False, "fp8")])
def test_deltanets_gates_stay_in_16_bits_in_the_same_matrix(tmp_path, stored, flag):
    expected = write_fp8("hybrid", tmp_path, lambda name: stored and ("_qkv" in name or "_z" in name))
    expected = {text_name(name): tensor for name, tensor in expected.items()}
    parts = {f"layers.0.linear_attn.{name}": rows for name, rows in read_config(tmp_path).deltanet.inputs.items()}
    with opened(tmp_path, quantization=flag) as weights:
        (matrix,) = weights.matrices(parts, 128)
    codes, gates = torch.cat([expected[f"{name}.weight"] for name in parts]).split((matrix.rows, matrix.tail.rows))
    assert matrix.fp8 and torch.equal(matrix.tail.data, gates)
    torch.testing.assert_close(matrix.dense(), codes, rtol=0 if stored else 2**-4, atol=0 if stored else 1e-5)


def test_a_stack_splits_where_its_format_changes(tmp_path):
    expected = write_packed("qwen2", tmp_path, AWQ, lambda name: "q_proj" in name or "k_proj" in name)
    with opened(tmp_path) as weights:
        parts = weights.matrices(QKV, 256, bias=torch.float32)
    assert [(part.rows, part.bits) for part in parts] == [(384, 4), (128, 0)]
    for suffix, values in (("weight", [part.dense() for part in parts]), ("bias", [part.bias for part in parts])):
        assert torch.equal(torch.cat(values), torch.cat([expected[f"model.{name}.{suffix}"] for name in QKV]))


def test_the_flag_quantises_only_what_the_checkpoint_left(tmp_path):
    write_packed("qwen2", tmp_path, AWQ, lambda name: "q_proj" in name)
    with opened(tmp_path, quantization="int8") as weights:
        assert [(part.bits, part.group) for part in weights.matrices(QKV, 256)] == [(4, 128), (8, 32)]


def compressed(layout="pack-quantized", **weights):
    group = {"weights": {"num_bits": 4, "type": "int", "strategy": "group"} | weights}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": {"all": group}}


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"quant_method": "fp8", "weight_block_size": [1, 32]}, "FP8 in blocks"),
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        (AWQ | {"version": "gemv"}, "gemv"),
        (GPTQ | {"desc_act": True}, "act-order"),
        (GPTQ | {"bits": 3}, "3-bit GPTQ"),
        (GPTQ | {"checkpoint_format": "marlin"}, "marlin"),
        (compressed("mxfp8-quantized", type="float", num_bits=8), "mxfp8"),
        (compressed("mxfp4-pack-quantized", type="float"), "mxfp4"),
        (compressed("nvfp4-pack-quantized", type="float", actorder="group"), "act-order"),
        (compressed(num_bits=3), "int3"),
        (compressed(actorder="group"), "act-order"),
        (compressed(strategy="block"), "block"),
        (compressed("marlin-24"), "marlin-24"),
        (compressed() | {"transform_config": {"config_groups": {}}}, "transforms"),
        (compressed() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        (compressed() | {"config_groups": ["x"]}, "malformed"),
    ],
)
def test_an_unsupported_variant_is_named_from_the_config(settings, words):
    with pytest.raises(StartupError, match=words):
        check_quantization(settings)


@pytest.mark.parametrize(
    ("suffix", "change", "words"),
    [
        ("g_idx", lambda tensor: tensor.flip(0), "act-order"),
        ("qweight", lambda tensor: tensor.view(torch.int16), "int16"),
        ("qweight", lambda tensor: tensor[1:], "has the shape"),
        ("scales", lambda tensor: tensor[0], "has the shape"),
        ("scales", lambda tensor: tensor[:0], "has the shape"),
    ],
)
def test_tensors_that_contradict_the_config(tmp_path, suffix, change, words):
    write_packed("qwen2", tmp_path, GPTQ, in_attention)
    tensors = load_file(tmp_path / "model.safetensors")
    changed = {name: (change(tensor) if name.endswith(suffix) else tensor).clone() for name, tensor in tensors.items()}
    save_file(changed, tmp_path / "model.safetensors")
    with pytest.raises(StartupError, match=words), opened(tmp_path) as weights:
        weights.matrices(QKV, 256)


def test_groups_of_16(tmp_path):
    write_packed("qwen2", tmp_path, GPTQ | {"group_size": 16}, in_attention)
    with pytest.raises(StartupError, match="multiple of 32"), opened(tmp_path) as weights:
        weights.matrices(QKV, 256)


@pytest.mark.parametrize(("settings", "words"), [(None, "quantization_config"), (compressed(), "weight_scale")])
def test_integers_are_never_taken_for_weights(tmp_path, settings, words):
    tensors = {name: tensor.to(torch.int8) for name, tensor in tensors_of("qwen2").items()}
    rewritten("qwen2", tmp_path, tensors, quantization_config=settings)
    with pytest.raises(StartupError, match=words), opened(tmp_path) as weights:
        weights.matrices(QKV, 256)
