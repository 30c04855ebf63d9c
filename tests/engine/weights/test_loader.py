import json
import shutil
import sys

import pytest
import torch
from checkpoints import CONFIG_4B, KINDS, checkpoint, tensors_of
from quantised import rewritten

from pagemill.engine import progress
from pagemill.engine.checkpoint.config import parse_config, read_config
from pagemill.engine.checkpoint.files import text_name
from pagemill.engine.errors import StartupError
from pagemill.engine.weights import layout, open_weights, quantize, shards
from pagemill.kernels.weights import Matrix, MatrixFormat

SHARD = "model.safetensors-00001-of-00002.safetensors"
INDEX = "model.safetensors.index.json"
MLP = {"layers.0.mlp.gate_proj": 384, "layers.0.mlp.up_proj": 384}


def opened(folder, dtype=torch.bfloat16, device="cpu", **options):
    return open_weights(folder, read_config(folder), device=device, dtype=dtype, **options)


def text_tensors(kind):
    return {text_name(name): tensor for name, tensor in tensors_of(kind).items() if "visual" not in name}


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    """Make the test tensors span several reads, threads and slabs, with ragged ends."""
    monkeypatch.setattr(shards, "STAGING", 70_000)
    monkeypatch.setattr(shards, "PIECE", 30_001)
    monkeypatch.setattr(layout, "CPU_SLAB", 80_000)


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(checkpoint("hybrid"), tmp_path / "model")


def edit_index(folder, **files):
    index = json.loads((folder / INDEX).read_text())
    index["weight_map"] |= files
    (folder / INDEX).write_text(json.dumps(index))


def refusal(folder):
    with pytest.raises(StartupError) as caught, opened(folder) as weights:
        weights.matrices(MLP, 128)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("kind", KINDS)
def test_every_tensor_arrives(kind, dtype):
    with opened(checkpoint(kind), dtype) as weights:
        for name, tensor in text_tensors(kind).items():
            tensor = tensor.flatten(0, 1) if ".experts." in name and tensor.ndim == 3 else tensor
            if tensor.ndim == 2:
                (matrix,) = weights.matrices({name.removesuffix(".weight"): len(tensor)}, tensor.shape[1])
                torch.testing.assert_close(matrix.data, tensor.to(dtype), rtol=0, atol=0)
            else:
                torch.testing.assert_close(weights.vector(name, tensor.shape), tensor.float(), rtol=0, atol=0)


def test_parts_and_biases_stack_in_order():
    tensors = text_tensors("qwen2")
    parts = {f"layers.1.self_attn.{x}_proj": rows for x, rows in (("v", 128), ("q", 256), ("k", 128))}
    with opened(checkpoint("qwen2")) as weights:
        (matrix,) = weights.matrices(parts, 256, bias=torch.float32)
    assert torch.equal(matrix.data, torch.cat([tensors[f"{name}.weight"] for name in parts]))
    torch.testing.assert_close(matrix.bias, torch.cat([tensors[f"{name}.bias"] for name in parts]).float())


def test_has_knows_tensors_and_modules():
    with opened(checkpoint("hybrid")) as weights:
        assert all(map(weights.has, ["mtp", "mtp.fc", "mtp.fc.weight", "layers.0.linear_attn.A_log"]))
        assert not any(map(weights.has, ["mtp.f", "lm_head", "visual", "layers.4"]))
    with opened(checkpoint("hybrid-untied")) as weights:
        assert weights.has("lm_head") and not weights.has("mtp.fc")


@pytest.mark.parametrize("bits", [4, 8])
def test_quantising_while_loading_equals_quantising_after(bits):
    with opened(checkpoint("hybrid"), quantization=f"int{bits}") as weights:
        (matrix,) = weights.matrices(MLP, 128)
    tensors = text_tensors("hybrid")
    expected = quantize(Matrix(torch.cat([tensors[f"{name}.weight"] for name in MLP])), MatrixFormat.integer(bits))
    assert (matrix.bits, matrix.group, matrix.zeros) == (bits, 32, None)
    assert torch.equal(matrix.dense(), expected.dense())


def test_columns_that_do_not_divide_stay_in_16_bits(tmp_path):
    tensor = torch.randn(8, 40).bfloat16()
    with opened(rewritten("llama", tmp_path, {"embed_tokens.weight": tensor}), quantization="int4") as weights:
        assert torch.equal(weights.matrices({"embed_tokens": 8}, 40)[0].data, tensor)


def test_a_tied_embedding_may_be_stored_as_the_head(tmp_path):
    tensor = torch.randn(8, 32).bfloat16()
    with opened(rewritten("llama", tmp_path, {"lm_head.weight": tensor})) as weights:
        assert torch.equal(weights.matrices({"embed_tokens": 8}, 32)[0].data, tensor)


@pytest.mark.parametrize("dummy", [False, True])
@pytest.mark.parametrize("quantization", [None, "int8", "int4", "fp8"])
@pytest.mark.parametrize("kind", ["hybrid", "qwen2"])
def test_the_size_is_known_beforehand(kind, quantization, dummy):
    shapes = {name: tensor.shape for name, tensor in text_tensors(kind).items() if tensor.ndim == 2}
    with opened(checkpoint(kind), torch.float32, quantization=quantization, dummy=dummy) as weights:
        loaded = [weights.matrices({name[: -len(".weight")]: n}, m)[0] for name, (n, m) in shapes.items()]
        # From the config alone, FP8's scales are left out. They matter only in so narrow a model.
        tolerance = 0.06 if dummy and quantization == "fp8" else 0.03
        assert weights.sizes.total == pytest.approx(sum(matrix.nbytes for matrix in loaded), rel=tolerance)


def test_another_device_is_filled_through_the_staging_buffer(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    with opened(checkpoint("hybrid")) as weights:
        (matrix,) = weights.matrices({"embed_tokens": 640}, 128)
    assert torch.equal(matrix.data, text_tensors("hybrid")["embed_tokens.weight"])


@pytest.mark.parametrize("quantization", [None, "int8", "int4", "fp8"])
def test_dummy_weights_need_no_files_and_keep_the_size_of_activations(quantization):
    def load(parts, device="cpu"):
        options = {"device": device, "dtype": torch.float32, "quantization": quantization, "dummy": True}
        with open_weights("/nowhere", parse_config(CONFIG_4B), **options) as weights:
            assert weights.has("mtp.fc") and weights.vector("norm.weight", (7,)).device.type == device
            return weights.matrices(parts, 2560)[0]

    stacked = load({"a": 300, "b": 300}).dense()
    assert torch.equal(stacked[300:], load({"b": 300}).dense())
    assert len(stacked.unique(dim=0)) == 600
    assert 0.8 < (stacked @ torch.randn(2560, generator=torch.Generator().manual_seed(0))).std() < 1.2
    assert load({"lm_head": 248320}, "meta").rows == 248320


def test_a_shard_without_text_tensors_need_not_exist(folder):
    edit_index(folder, **{"model.visual.blocks.0.weight": "vision.safetensors"})
    with opened(folder) as weights:
        assert weights.matrices(MLP, 128)[0].rows == 768


def test_an_index_saved_on_windows_reads_the_same(folder):
    (folder / INDEX).write_bytes((folder / INDEX).read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    with opened(folder) as weights:
        assert weights.matrices(MLP, 128)[0].rows == 768


@pytest.mark.parametrize("keep", [0, 5, 200, -1])
def test_a_truncated_shard(folder, keep):
    (folder / SHARD).write_bytes((folder / SHARD).read_bytes()[:keep])
    assert f"{SHARD} is truncated" in refusal(folder)


def test_a_shard_cut_while_it_loads(folder):
    with pytest.raises(StartupError, match="cut short"), opened(folder) as weights:
        (folder / SHARD).write_bytes(b"")
        weights.matrices(MLP, 128)


def with_header(header):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + bytes(16)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"<!DOCTYPE html><html>", "not a safetensors file"),
        (bytes(64), "not a safetensors file"),
        (with_header([]), "not a safetensors file"),
        (with_header({"norm.weight": {"dtype": "F32", "shape": [3], "data_offsets": [0, 16]}}), "its offsets"),
        (with_header({"norm.weight": {"dtype": "F8_E5M2", "shape": [16], "data_offsets": [0, 16]}}), "FP8"),
    ],
)
def test_a_shard_that_is_something_else(folder, content, words):
    (folder / SHARD).write_bytes(content)
    assert words in refusal(folder)


def test_a_missing_shard(folder):
    (folder / SHARD).unlink()
    assert f"{SHARD} cannot be read" in refusal(folder)


def test_pickled_weights(folder):
    (folder / INDEX).rename(folder / "pytorch_model.bin.index.json")
    assert "only safetensors" in refusal(folder)


@pytest.mark.parametrize("content", ["", "{}", "[]", '{"weight_map": {"norm.weight": 3}}'])
def test_a_broken_index(folder, content):
    (folder / INDEX).write_text(content)
    assert f"{INDEX} cannot be read" in refusal(folder)


def test_an_index_may_name_only_safetensors_in_its_folder(folder):
    outside = shutil.copy(folder / SHARD, folder.parent)
    for file, words in ((f"../{SHARD}", "outside"), (outside, "outside"), ("model.bin", "only safetensors")):
        edit_index(folder, **{"mtp.fc.weight": file})
        assert words in refusal(folder)


def test_a_missing_tensor(tmp_path):
    tensors = {name: tensor for name, tensor in tensors_of("hybrid").items() if "up_proj" not in name}
    assert "lacks the tensor layers.0.mlp.up_proj.weight" in refusal(rewritten("hybrid", tmp_path, tensors))


def test_a_wrong_shape():
    assert "[384, 192], but config.json implies [384, 128]" in refusal(checkpoint("llama"))


def test_progress_is_quiet_in_a_log_and_cleans_up_on_a_terminal(monkeypatch, capsys):
    def output(terminal):
        clock = iter(range(1000))
        monkeypatch.setattr(progress, "monotonic", lambda: next(clock))
        monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
        with progress.Progress(30, "lines", done=10) as bar:
            for _ in range(20):
                bar.update()
        return capsys.readouterr().err

    log, screen = output(False), output(True)
    assert log.count("\n") == 2 and "67% of 30 lines, 1.0/s, 0:00:10 left" in log and "\r" not in log
    assert screen.count("\r") == 20 and "100%" in screen and screen.endswith("\x1b[K")
