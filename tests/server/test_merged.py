"""An adapter that is named as the model. The engine's tests check the arithmetic."""

import json
import shutil

import pytest
import tokenizers
import torch
from adapters import trained
from checkpoints import TOKEN_COUNT, checkpoint, oracle

from pagemill.engine.checkpoint.identity import weights_identity
from pagemill.engine.errors import StartupError
from pagemill.server import LLM
from pagemill.server.model import open_model
from pagemill.server.settings import Settings

TEMPLATE = "{% for m in messages %}<mine>{{ m.content }}{% endfor %}"


def opened(folder, **flags):
    return open_model(Settings(model=str(folder), **flags))


def name_base(folder, base):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"base_model_name_or_path": base}))


def test_it_is_served_with_its_own_tokens_and_template(tmp_path):
    model = trained(tmp_path, oracle("hybrid"), resize=TOKEN_COUNT + 1, trainable_token_indices=[TOKEN_COUNT])
    words = tokenizers.Tokenizer.from_file(str(checkpoint("hybrid") / "tokenizer.json"))
    words.add_special_tokens(["<mine>"])
    words.save(str(tmp_path / "tokenizer.json"))
    assert opened(tmp_path).text.template.source == opened(checkpoint("hybrid")).text.template.source
    (tmp_path / "chat_template.jinja").write_text(TEMPLATE)
    with LLM(str(tmp_path), dtype="float32", max_model_len=256, kv_cache_memory_bytes="32M") as llm:
        [reply] = llm.chat([{"role": "user", "content": "the"}], max_tokens=1, logprobs=0)
    prompt = [TOKEN_COUNT, *words.encode("the").ids]
    expected = model(input_ids=torch.tensor([prompt])).logits[0, -1].log_softmax(0)[reply.token_ids[0]]
    assert reply.prompt_token_ids == prompt and reply.logprobs == pytest.approx([expected.item()], abs=5e-4)
    assert opened(tmp_path, chat_template="{{ 1 }}").text.template.source == "{{ 1 }}"
    with pytest.raises(StartupError, match=f"pagemill serve {tmp_path}"):
        opened(checkpoint("hybrid"), lora_modules=[f"a={tmp_path}"])


def test_the_base_is_the_one_that_it_names_or_that_of_the_flag(tmp_path):
    trained(tmp_path, oracle("hybrid"))
    base = str(checkpoint("hybrid"))
    assert (opened(tmp_path).options.folder, opened(tmp_path).names.base) == (base, [str(tmp_path)])
    for named in ("/a/trainers/disk", None):
        name_base(tmp_path, named)
        with pytest.raises(StartupError, match="--base-model"):
            opened(tmp_path)
        assert opened(tmp_path, base_model=base).options.folder == base
    with pytest.raises(StartupError, match="is a whole model"):
        opened(base, base_model=base)


def test_its_identity_has_the_adapters_contents(tmp_path):
    trained(tmp_path / "one", oracle("hybrid"))
    trained(tmp_path / "other", oracle("hybrid"), lora_alpha=1)
    shutil.copytree(tmp_path / "one", tmp_path / "copy")
    folders = [*(tmp_path / name for name in ("one", "copy", "other")), checkpoint("hybrid")]
    one, copy, other, base = (weights_identity(opened(folder).options) for folder in folders)
    assert one == copy and len({one, other, base}) == 3


def test_a_whole_model_with_an_adapters_files_beside_it_is_not_merged_again(tmp_path):
    trained(tmp_path, oracle("hybrid"))
    shutil.copytree(checkpoint("hybrid"), tmp_path, dirs_exist_ok=True)
    assert opened(tmp_path).options.merged_adapter is None


def test_a_trainers_output_folder_names_its_newest_checkpoint(tmp_path):
    for name in ("checkpoint-500", "checkpoint-1000", "runs"):
        (tmp_path / name).mkdir()
    for model, flags in ((tmp_path, {}), (checkpoint("hybrid"), {"lora_modules": [f"a={tmp_path}"]})):
        with pytest.raises(StartupError, match="checkpoint-1000"):
            opened(model, **flags)
