"""A GGUF file gives the tensors and the answers of the checkpoint that it was converted from."""

import os
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import gguf
import pytest
import torch
from checkpoints import KINDS, checkpoint, tensors_of
from engines import finish, options_for, prompt_of, request_for
from gguf_files import converted, is_matrix, tower, vocabulary
from quantised import rewritten
from safetensors.torch import load_file
from seeing import sighted, spec

from pagemill.engine.checkpoint.config import read_config
from pagemill.engine.checkpoint.gguf.header import TYPES
from pagemill.engine.checkpoint.hub import fetch
from pagemill.engine.checkpoint.vision import read_vision
from pagemill.engine.engine import Engine
from pagemill.engine.errors import StartupError
from pagemill.engine.models.rotary import rotary_table
from pagemill.engine.models.shard import Shard
from pagemill.engine.options import EngineOptions
from pagemill.engine.spec_decode.mtp import load_mtp
from pagemill.engine.weights import layout, open_weights
from pagemill.engine.weights.build import Builder
from pagemill.engine.weights.gguf_blocks import BLOCK_TYPES
from pagemill.engine.weights.gguf_shards import GgufTowerShards
from pagemill.kernels.reference import ReferenceKernels
from pagemill.kernels.weights import Matrix
from pagemill.server import LLM

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("pagemill.engine.checkpoint.gguf.folder.cache_folder", lambda: tmp_path / "cache")


def values_in(part):
    """Every tensor of a built model, in order. Matrices are dequantised, and those of one projection are joined."""
    if isinstance(part, torch.Tensor):
        return [part]
    if isinstance(part, Matrix):
        return [
            torch.cat([each.dense() for each in (replace(m, tail=None) for m in part.chain)]),
            *values_in(part.bias),
        ]
    if isinstance(part, list | tuple):
        return [tensor for each in part for tensor in values_in(each)]
    return values_in(list(vars(part).values())) if hasattr(part, "__dataclass_fields__") else []


def built(folder, **options):
    config = read_config(folder)
    with open_weights(folder, config, device=CPU, dtype=torch.float32, **options) as weights:
        builder = Builder(weights.config, weights, ReferenceKernels(), torch.float32, rotary_table(config, 200, CPU))
        parts = [load_mtp(builder)] if weights.has("mtp.fc") else []
        parts.append(builder.decoder())
        assert not weights.unused_warnings(False)
    return values_in(parts)


def assert_same_model(file, folder, **options):
    torch.testing.assert_close(built(fetch(str(file)), **options), built(folder, **options), atol=2e-5, rtol=1e-6)


@pytest.mark.parametrize(
    ("kind", "how"),
    [(kind, "plain") for kind in KINDS]
    + [(kind, "fused") for kind in ("hybrid-wide", "hybrid-moe", "llama", "qwen2")]
    + [("hybrid-wide", "ollama"), ("hybrid-moe", "ollama")],
)
def test_every_family_in_every_layout(tmp_path, caplog, kind, how):
    assert_same_model(converted(kind, how).write(tmp_path / "model.gguf"), checkpoint(kind))
    assert {record.levelname for record in caplog.records} <= {"INFO"}


@pytest.mark.parametrize("kind", ["hybrid-wide", "hybrid-moe", "llama"])
def test_a_ranks_slice_of_a_16_bit_file_is_quantised_like_the_checkpoints(tmp_path, monkeypatch, kind):
    # Small slabs end within the heads that are reordered.
    monkeypatch.setattr(layout, "CPU_SLAB", 40 * 128 * 4)
    file = converted(kind).write(tmp_path / "model.gguf", lambda name: "BF16")
    assert_same_model(file, checkpoint(kind), shard=Shard(1, 2), quantization="int8")


def scores(folder, kind):
    engine = Engine(replace(options_for(kind, kernels="torch", speculation="auto"), folder=str(folder)))
    (reply,) = finish(engine, [request_for(prompt_of(20), 0, prompt_logprobs=0)])
    return torch.tensor([logprob.value for logprob in reply.prompt_logprobs])


@pytest.mark.parametrize(
    ("kind", "odd", "odd_in_file"),
    [
        ("hybrid-wide", "in_proj_z", "attn_gate"),
        ("hybrid-moe", "in_proj_z", "attn_gate"),
        ("llama", "k_proj", "attn_k"),
    ],
)
def test_quantised_files_answer_as_the_weights_that_their_blocks_stand_for(tmp_path, kind, odd, odd_in_file):
    def rounded(name, tensor):
        type_ = gguf.GGMLQuantizationType["Q8_0" if odd in name else "Q5_0"]
        return torch.from_numpy(gguf.dequantize(gguf.quantize(tensor.float().numpy(), type_), type_))

    twin = {name: rounded(name, x) if is_matrix(x) else x for name, x in tensors_of(kind).items()}
    file = converted(kind).write(tmp_path / "model.gguf", lambda name: "Q8_0" if f"{odd_in_file}." in name else "Q5_0")
    expected = scores(rewritten(kind, tmp_path / "twin", twin), kind)
    torch.testing.assert_close(scores(fetch(str(file)), kind), expected, atol=1e-3, rtol=0)


def test_experts_whose_gate_and_up_differ_in_type(tmp_path):
    contents = converted("hybrid-moe")
    file = contents.write(tmp_path / "a.gguf", lambda name: "Q8_0" if "up_exps" in name else "Q4_0")
    stored = {each.name: gguf.dequantize(each.data, each.tensor_type) for each in gguf.GGUFReader(file).tensors}
    twin = contents.changed(tensors={name: torch.tensor(x) for name, x in stored.items()}).write(tmp_path / "b.gguf")
    found, expected = (scores(fetch(str(each)), "hybrid-moe") for each in (file, twin))
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)


def test_the_parts_of_a_split_file_and_a_separate_mtp_head(tmp_path):
    contents = converted("hybrid-wide")
    without = contents.only(r"(?!blk\.2\.)").changed({"ARCH.block_count": 2, "ARCH.nextn_predict_layers": None})
    without.write(tmp_path / "Q8_0" / "m-Q8_0.gguf", split_max_tensors=12, small_first_shard=True)
    part = sorted((tmp_path / "Q8_0").iterdir())[1]
    assert not read_config(fetch(str(part))).mtp_blocks
    contents.only(r"blk\.2\.|token_embd|output").write(tmp_path / "MTP" / "mtp-m-Q8_0.gguf")
    assert_same_model(part, checkpoint("hybrid-wide"))


@pytest.mark.parametrize("how", ["plain", "ollama"])
def test_the_vision_tower(tmp_path, how):
    model, eyes = converted("hybrid", how).changed(vocabulary(sighted())), tower(how)
    if how == "ollama":
        model = model.changed(eyes.metadata, eyes.tensors)
    else:
        eyes.write(tmp_path / "mmproj-F32.gguf")
    folder = fetch(str(model.write(tmp_path / "model.gguf")), images=True)
    found = read_vision(EngineOptions(str(folder), min_pixels=4096, max_pixels=2**19), pytest.fail)
    assert found == replace(spec(), mean=pytest.approx(spec().mean), std=pytest.approx(spec().std))
    expected = load_file(sighted() / "model.safetensors")
    with ExitStack() as resources:
        shards = GgufTowerShards(folder, CPU, resources)
        for name in spec().shapes:
            assert torch.equal(shards.read_floats(shards.find(name)), expected[f"model.visual.{name}"].float()), name


def test_a_chat_through_llm(tmp_path):
    file = converted("hybrid").changed(vocabulary(sighted())).write(tmp_path / "model.gguf")
    tower().write(tmp_path / "mmproj-F32.gguf")
    replies = []
    for model in (file, sighted()):
        with LLM(model, dtype="float32", kernels="torch", max_model_len=256, kv_cache_memory_bytes=2**25) as llm:
            (reply,) = llm.chat([{"role": "user", "content": "Hello world"}], max_tokens=6, temperature=0)
            replies.append((reply.prompt_token_ids, reply.token_ids, reply.message, llm._text.images.spec.markup))
    assert replies[0] == replies[1]


def test_a_file_that_changes_after_the_start_is_not_loaded(tmp_path):
    file = converted("qwen3").write(tmp_path / "model.gguf")
    folder = fetch(str(file))
    os.utime(file, (1, 1))
    with pytest.raises(StartupError, match="has changed"):
        built(folder)
    assert Path(fetch(str(file))) != folder


def test_the_table_of_types_agrees_with_the_package_and_the_block_format():
    assert TYPES.keys() == BLOCK_TYPES.keys() | {"F32", "F16", "BF16"}
    for name, kind in TYPES.items():
        assert gguf.GGMLQuantizationType(kind.number).name == name
        assert gguf.GGML_QUANT_SIZES[kind.number] == (kind.weights, kind.nbytes)
        if name in BLOCK_TYPES:
            assert BLOCK_TYPES[name].layout(4096).row_bytes == 4096 // kind.weights * kind.loaded_bytes
