"""Finding GGUF files, their tokenizers and settings, and the refusal of bad ones."""

import hashlib
import json
import random
import struct
from pathlib import Path

import pytest
import torch
from checkpoints import END_OF_TEXT, IM_END, TOKEN_COUNT, checkpoint
from gguf_files import converted, tower, vocabulary
from seeing import sighted

from pagemill.engine.checkpoint.config import read_config
from pagemill.engine.checkpoint.gguf import folder as folders
from pagemill.engine.checkpoint.gguf.choice import choose_files
from pagemill.engine.checkpoint.gguf.header import parse_header
from pagemill.engine.checkpoint.hub import fetch, pinned
from pagemill.engine.checkpoint.identity import checkpoint_identity
from pagemill.engine.checkpoint.vocabulary import read_tokenizer
from pagemill.engine.errors import StartupError
from pagemill.server.model import open_model
from pagemill.server.settings import Settings

KIND = "hybrid-wide"
REPOSITORY = """README.md BF16/m-BF16-00001-of-00002.gguf BF16/m-BF16-00002-of-00002.gguf m-F16.gguf m-Q8_0.gguf
m-UD-Q4_K_M.gguf m-UD-Q4_K_XL.gguf imatrix.gguf mmproj-Q8_0.gguf mmproj-F16.gguf mmproj-BF16.gguf
MTP/mtp-m-Q4_0.gguf MTP/mtp-m-Q8_0.gguf dflash-m-Q4_K_M.gguf""".split()  # noqa: SIM905


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def written(tmp_path, metadata=(), tensors=(), kind=KIND):
    return str(converted(kind).changed(metadata, tensors).write(tmp_path / "model.gguf", lambda name: "BF16"))


def refusal(model, **options):
    with pytest.raises(StartupError) as caught:
        fetch(str(model), **options)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("tag", "model", "mtp"),
    [
        ("", ["m-UD-Q4_K_M.gguf"], "Q4_0"),
        ("q4_k_xl", ["m-UD-Q4_K_XL.gguf"], "Q4_0"),
        ("F16", ["m-F16.gguf"], "Q8_0"),
        ("m-Q8_0.gguf", ["m-Q8_0.gguf"], "Q8_0"),
        ("BF16", REPOSITORY[1:3], "Q8_0"),
    ],
)
def test_a_tag_chooses_the_files(tag, model, mtp):
    files = choose_files("name", Path(), REPOSITORY, tag)
    assert (files.model, files.mtp) == (list(map(Path, model)), Path(f"MTP/mtp-m-{mtp}.gguf"))
    assert files.mmproj == Path("mmproj-BF16.gguf")


def test_a_wrong_tag_lists_the_right_ones():
    with pytest.raises(StartupError, match=r"do: BF16, F16, Q8_0, UD-Q4_K_M, UD-Q4_K_XL\."):
        choose_files("name", Path(), REPOSITORY, "Q4_K")


def test_another_models_mmproj_is_left_alone():
    names = ["a-9B-Q4_0.gguf", "b-9B.Q5_0.gguf", "b-9B.mmproj-f16.gguf", "c-Q8_0.gguf", "mmproj-c-F16.gguf"]
    chosen = [choose_files("name", Path(), names, tag).mmproj for tag in ("Q4_0", "Q5_0", "Q8_0")]
    assert chosen == [None, Path(names[2]), Path(names[4])]


def test_a_file_its_folder_and_a_tag_name_one_model_which_is_translated_once(tmp_path, monkeypatch):
    file = converted(KIND).write(tmp_path / "models" / "m-Q8_0.gguf")
    folder = fetch(str(file))
    monkeypatch.setattr(folders, "translate", pytest.fail)
    monkeypatch.chdir(tmp_path)
    assert {fetch(name) for name in ("models/m-Q8_0.gguf", "models", "models:q8_0", str(folder))} == {folder}
    assert pinned("models:q8_0", folder) == (str(file), None)
    assert "does not exist" in refusal("models/absent.gguf")


def test_a_cache_that_cannot_be_written_is_not_needed(tmp_path):
    (tmp_path / "cache").touch()
    assert read_config(fetch(written(tmp_path))).hidden_size == 128


def test_the_identity_follows_the_model_and_not_its_side_files(tmp_path):
    file = written(tmp_path, vocabulary(sighted()))
    tower().write(tmp_path / "mmproj.gguf")
    before = checkpoint_identity(fetch(file))
    assert checkpoint_identity(fetch(file, images=True)) == before
    assert checkpoint_identity(fetch(written(tmp_path))) != before


def test_the_text_is_the_checkpoints(tmp_path):
    file = written(tmp_path, {"general.sampling.temp": 0.6, "general.sampling.top_p": 0.95})
    text, original = (open_model(Settings(model=str(model))).text for model in (file, checkpoint(KIND)))
    sample = "<|im_start|>The  rivér,\n\t12<think>[PAD630]你好</tool_call>"
    assert text.tokenizer.encode(sample, 99) == original.tokenizer.encode(sample, 99)
    assert (text.tokenizer.special, text.template.source) == (original.tokenizer.special, original.template.source)
    assert (text.token_count, text.end_tokens) == (TOKEN_COUNT, [END_OF_TEXT, IM_END])
    assert text.defaults == {"temperature": 0.6, "top_p": 0.95}


def test_audio_tokens_are_known_and_never_sampled(tmp_path):
    keys = [f"tokenizer.ggml.{key}" for key in ("tokens", "token_type")]
    tokens, kinds = (list(converted(KIND).metadata[key]) for key in keys)
    tokens[TOKEN_COUNT], kinds[TOKEN_COUNT] = "<|audio_start|>", 3
    text = open_model(Settings(model=written(tmp_path, zip(keys, (tokens, kinds))))).text
    assert (text.token_count, text.tokenizer.encode("<|audio_start|>", 9)) == (TOKEN_COUNT, [TOKEN_COUNT])


@pytest.mark.parametrize(
    ("name", "words"), [("qwen35", [4, 1, 1, 1, 1]), ("default", [4, 1, 1, 1, 1]), ("qwen2", [1, 3, 1, 1, 1, 1])]
)
def test_a_pre_tokenizers_name_gives_its_pattern(tmp_path, name, words):
    splitter = read_tokenizer(fetch(written(tmp_path, {"tokenizer.ggml.pre": name}))).pre_tokenizer
    assert [end - start for _, (start, end) in splitter.pre_tokenize_str("aिbc1234")] == words


def test_a_sentencepiece_vocabulary(tmp_path):
    pieces = {"▁": -9.0, "a": -9.0, "b": -9.0, "c": -9.0, "bc": -1.0, "ab": -2.0, "▁a": -3.0}
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    keys = {"model": "llama", "tokens": tokens, "scores": [0.0] * 259 + list(pieces.values()), "merges": None}
    keys |= {"token_type": [2, 3, 3] + [6] * 256 + [1] * 7, "bos_token_id": 1, "eos_token_id": 2}
    file = written(tmp_path, {f"tokenizer.ggml.{key}": value for key, value in keys.items()}, kind="llama")
    tokenizer = open_model(Settings(model=file)).text.tokenizer
    ids = tokenizer.encode("abc abé", 99, add_special_tokens=True)
    assert [tokens[each] for each in ids] == ["<s>", "▁a", "bc", "▁", "ab", "<0xC3>", "<0xA9>"]
    assert tokenizer.decode(ids[1:]) == "abc abé"


def test_an_unknown_tokenizer_can_be_replaced(tmp_path):
    file = written(tmp_path, {"tokenizer.ggml.pre": "tekken"})
    assert "'tekken'" in refusal(file) and "--tokenizer" in refusal(file)
    assert open_model(Settings(model=file, tokenizer=str(checkpoint(KIND)))).text.token_count == TOKEN_COUNT


def test_yarn_in_the_metadata(tmp_path):
    yarn = {"type": "yarn", "factor": 4.0, "original_context_length": 32768}
    config = read_config(fetch(written(tmp_path, {f"ARCH.rope.scaling.{key}": value for key, value in yarn.items()})))
    assert (config.rotary["rope_type"], config.max_positions) == ("yarn", 131072)


@pytest.mark.parametrize(
    ("metadata", "tensors", "words"),
    [
        ({"general.type": "adapter"}, {}, "'adapter', and not a model"),
        ({"prism.hadamard.version": 1}, {}, "Hadamard"),
        ({"ARCH.expert_count": 8}, {}, "with experts"),
        ({"ARCH.ssm.group_count": None}, {}, "lacks 'ssm.group_count'"),
        ({"ARCH.block_count": 2**31 - 1}, {}, "is damaged"),
        ({"ARCH.attention.head_count": "many"}, {}, "is damaged"),
        ({"ARCH.feed_forward_length": 2**30}, {}, "ffn_gate.weight has the shape [384, 128]"),
        ({"split.count": 3}, {}, "one of 3 parts"),
        ({}, {"blk.1.ffn_down.weight": None}, "lacks the tensor blk.1.ffn_down.weight"),
        ({}, {"blk.0.ffn_up.scale": torch.ones(1)}, "a separate scale"),
    ],
)
def test_unsupported_contents_are_named(tmp_path, metadata, tensors, words):
    message = refusal(written(tmp_path, metadata, tensors))
    assert words in message and "model.gguf" in message


@pytest.mark.parametrize("odd", ["ffn_up_exps", "ffn_gate_shexp"])
def test_experts_that_no_gemm_takes_are_refused_from_the_header(tmp_path, odd):
    file = converted("hybrid-moe").write(tmp_path / "model.gguf", lambda name: "BF16" if odd in name else "Q8_0")
    assert f"{odd}.weight is BF16" in refusal(file)


def test_damaged_bytes_are_named(tmp_path):
    file = Path(written(tmp_path))
    data = file.read_bytes()
    type_at = data.index(b"token_embd.weight") + len("token_embd.weight") + 4 + 2 * 8

    def with_bytes(at, new):
        return data[:at] + new + data[at + len(new) :]

    for damaged, words in [
        (b"", "is truncated"),
        (data[:5000], "is truncated"),
        (data[:-100], "is truncated"),
        (b"version https://git-lfs", "git lfs pull"),
        (b"<html>Not found</html>", "not a GGUF file"),
        (with_bytes(4, struct.pack("<I", 1)), "version 1"),
        (with_bytes(4, struct.pack(">I", 3)), "big-endian"),
        (with_bytes(24, struct.pack("<Q", 2**60)), "is damaged"),
        (with_bytes(type_at, struct.pack("<I", 16)), "not supported: IQ2_XXS."),
        (with_bytes(type_at, struct.pack("<I", 43)), "not supported: F8_E4M3."),
        (with_bytes(type_at, struct.pack("<I", 139)), "ik_llama.cpp"),
        (data.replace(b"qwen35", b"gemma3"), "'gemma3'"),
    ]:
        file.write_bytes(damaged)
        assert words in refusal(file) and str(file) in refusal(file)


def test_a_random_change_to_a_header_is_served_or_refused(tmp_path):
    file = Path(written(tmp_path, {"tokenizer.chat_template": None}))
    data, draw, refused = file.read_bytes()[:30_000], random.Random(0), 0
    tokens, tensors = data.index(b"tokenizer.ggml.tokens"), data.index(b"tokenizer.ggml.eos")
    places = [*range(tokens + 60), *range(tensors, data.index(b"blk.2.attn_norm"))]
    for _ in range(300):
        damaged = bytearray(data)
        damaged[draw.choice(places)] = draw.choice([0, 1, 9, 255, draw.randrange(256)])
        try:
            header = parse_header(file, iter([bytes(damaged)]), file.stat().st_size)
            folders.translate(folders.GgufFiles([file]), True, False, lambda _, header=header: header)
        except StartupError as error:
            refused += 1
            assert "\n" not in str(error)
    assert 100 < refused < 300


def test_a_missing_part_is_named(tmp_path):
    converted(KIND).write(tmp_path / "m.gguf", split_max_tensors=20)
    (tmp_path / "m-00002-of-00003.gguf").unlink()
    assert "m-00002-of-00003.gguf cannot be read" in refusal(tmp_path / "m-00001-of-00003.gguf")


def test_unusable_extras_cause_a_notice_at_every_start(tmp_path, caplog):
    file = written(tmp_path, vocabulary(sighted()), {"cls.output.bias": torch.ones(1)})
    mmproj = tower().changed(tensors={"mm.2.weight": torch.ones(64, 576)}).write(tmp_path / "mmproj.gguf")
    assert "only a vision tower" in refusal(mmproj)
    for _ in range(2):
        caplog.clear()
        assert open_model(Settings(model=file)).text.images is None
        assert "cls.output.bias" in caplog.text and "a model of another size" in caplog.text


def pull(store, name, **layers):
    entries = []
    for kind, data in layers.items():
        digest = hashlib.sha256(data).hexdigest()
        (store / "blobs").mkdir(exist_ok=True)
        (store / "blobs" / f"sha256-{digest}").write_bytes(data)
        entries.append({"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}"})
    (store / "manifests" / name).parent.mkdir(parents=True, exist_ok=True)
    (store / "manifests" / name).write_text(json.dumps({"layers": entries}))


def test_ollamas_names(tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    model, library = Path(written(tmp_path, vocabulary(sighted()))).read_bytes(), "registry.ollama.ai/library"
    eyes = tower().write(tmp_path / "eyes").read_bytes()
    pull(tmp_path, f"{library}/qwen3.5/latest", model=model, projector=eyes, params=b'{"top_k": 7, "num_ctx": 9}')
    pull(tmp_path, "hf.co/maker/m-GGUF/Q8_0", model=model)
    pull(tmp_path, f"{library}/qwen3.5/mlx", tensor=b"")
    pull(tmp_path, f"{library}/qwen3.5/tuned", model=model, adapter=b"")
    text = open_model(Settings(model="qwen3.5")).text
    assert text.images and text.defaults == {"top_k": 7}
    assert pinned("hf.co/maker/m-GGUF:Q8_0", fetch("hf.co/maker/m-GGUF:Q8_0")) == ("hf.co/maker/m-GGUF:Q8_0", None)
    for tag, words in (("4b", "ollama pull qwen3.5:4b"), ("mlx", "no GGUF file"), ("tuned", "adapter")):
        assert words in refusal(f"qwen3.5:{tag}")
