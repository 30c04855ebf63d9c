"""The small hybrid checkpoint with a vision tower, pictures for it, and what transformers makes of those."""

import base64
import functools
import hashlib
import io
import json
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import PIL.Image
import pillow_heif
import torch
from checkpoints import TOKEN_COUNT, _tokenizer, _values, checkpoint, config_of, tensors_of
from engines import options_for
from safetensors.torch import save_file
from scripted import Api

from pagemill.engine.checkpoint.vision import read_vision
from pagemill.engine.engine import Engine
from pagemill.engine.ipc.messages import Image
from pagemill.engine.options import EngineOptions
from pagemill.server.attachments.images import ImageReader
from pagemill.server.settings import Settings
from pagemill.server.text import load_text

BEFORE, PAD, AFTER = range(TOKEN_COUNT, TOKEN_COUNT + 3)
TOWER = {"depth": 2, "hidden_size": 144, "num_heads": 2, "intermediate_size": 176, "out_hidden_size": 128}
TOWER |= {"patch_size": 16, "spatial_merge_size": 2, "temporal_patch_size": 2, "num_position_embeddings": 2304}
CONFIG = config_of("hybrid") | {"vision_config": TOWER}
CONFIG |= {"vision_start_token_id": BEFORE, "image_token_id": PAD, "vision_end_token_id": AFTER}
PROCESSOR = {"size": {"shortest_edge": 4096, "longest_edge": 2**19}, "patch_size": 16, "merge_size": 2}
PROCESSOR |= {"temporal_patch_size": 2, "image_mean": [0.5, 0.4, 0.6], "image_std": [0.5, 0.3, 0.4]}


@functools.cache
def sighted():
    """The checkpoint's folder. It is shared: copy it before changing it."""
    from transformers import Qwen3_5VisionConfig, Qwen3_5VisionModel

    plain = checkpoint("hybrid")
    folder = plain.with_name(f"sighted-{hashlib.sha256(Path(__file__).read_bytes()).hexdigest()[:8]}")
    if folder.exists():
        return folder
    draft = Path(shutil.copytree(plain, tempfile.mkdtemp(dir=plain.parent), dirs_exist_ok=True))
    for file in draft.glob("model.safetensors*"):
        file.unlink()
    tensors = tensors_of("hybrid")
    for name, like in Qwen3_5VisionModel(Qwen3_5VisionConfig(**TOWER)).state_dict().items():
        values = _values("tower", name.replace("norm", "") if "bias" in name else name, tuple(like.shape))
        tensors[f"model.visual.{name}"] = values / 8 if like.dim() == 5 else values * 8 if "pos_" in name else values
    save_file(tensors, draft / "model.safetensors", {"format": "pt"})
    words = _tokenizer()
    words.add_special_tokens(["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"])
    words.save(str(draft / "tokenizer.json"))
    (draft / "config.json").write_text(json.dumps(CONFIG))
    (draft / "preprocessor_config.json").write_text(json.dumps(PROCESSOR))
    try:
        draft.rename(folder)
    # Another process has made the checkpoint first.
    except OSError:
        shutil.rmtree(draft)
    return folder


def spec(**options):
    return read_vision(EngineOptions(str(sighted()), **options), print)


def seeing_engine(overlaps=False, **changes):
    engine = Engine(replace(options_for("hybrid", **changes), folder=str(sighted())))
    engine.overlaps = overlaps
    return engine


def seeing_api(most_images=500):
    """The server's routes for this checkpoint, over a scripted engine."""
    api = Api(replace(load_text(sighted(), Settings()), images=ImageReader(spec(), most_images)))
    api.link.info = SimpleNamespace(vocab_size=AFTER + 1, max_model_len=4096, max_pixels=0, device="cpu")
    return api


def picture(width, height, seed=0):
    coarse = np.random.default_rng(seed).integers(0, 256, (height // 12 + 2, width // 12 + 2, 3), np.uint8)
    return PIL.Image.fromarray(coarse).resize((width, height), PIL.Image.Resampling.BILINEAR)


def saved(image, format="PNG", **options):
    pillow_heif.register_heif_opener()
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def data_url(content):
    return (
        "data:image/png;base64," + base64.b64encode(content if isinstance(content, bytes) else saved(content)).decode()
    )


def prompt_with(*parts):
    """Builds a prompt and its engine images from lists of tokens and pictures, whose sides are whole tokens."""
    prompt, images = [], []
    for part in parts:
        if isinstance(part, list):
            prompt += part
            continue
        pixels = part.tobytes()
        images.append(
            Image(len(prompt) + 1, part.height // 32, part.width // 32, hashlib.sha256(pixels).digest(), pixels)
        )
        prompt += [BEFORE, *[PAD] * (len(pixels) // 3072), AFTER]
    return prompt, images


def pictures_of(images):
    return [PIL.Image.frombytes("RGB", (32 * image.columns, 32 * image.rows), image.pixels) for image in images]


@functools.cache
def processor():
    from transformers import Qwen2VLImageProcessorPil

    return Qwen2VLImageProcessorPil(**PROCESSOR)


@functools.cache
def seeing_oracle():
    from transformers import AutoModelForImageTextToText

    model, report = AutoModelForImageTextToText.from_pretrained(
        sighted(), dtype=torch.float32, output_loading_info=True
    )
    assert not report["missing_keys"], report
    return model.eval().requires_grad_(False)


def assert_sees(prompt, pictures, tokens, logprobs, tolerance=1e-3):
    """Asserts that transformers gives the reply's tokens the same logprobs."""
    ids = torch.tensor([prompt + tokens[:-1]])
    inputs = processor()(images=pictures, return_tensors="pt")
    logits = seeing_oracle()(ids, **inputs, mm_token_type_ids=(ids == PAD).int(), logits_to_keep=len(tokens)).logits
    rows = logits[0].log_softmax(-1)
    torch.testing.assert_close(torch.tensor(logprobs), rows[range(len(tokens)), tokens], atol=tolerance, rtol=0)
