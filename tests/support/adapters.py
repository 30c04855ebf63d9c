"""Adapters that PEFT itself writes for the test checkpoints, each with the model that PEFT makes of it."""

import copy
import tempfile
import warnings
from functools import cache
from pathlib import Path

import torch
from checkpoints import oracle

STYLES = {
    "all": {"r": 16, "lora_alpha": 32, "target_modules": "all-linear"},
    "uneven": {
        "r": 5,
        "lora_alpha": 4,
        "use_rslora": True,
        "target_modules": ["q_proj", "v_proj", "in_proj_qkv", "in_proj_b", "out_proj", "up_proj"],
        "rank_pattern": {"v_proj": 20, r"layers\.0\.mlp\.up_proj": 3},
        "alpha_pattern": {"in_proj_b": 9, r"^model\.layers\.1\..*": 2},
    },
    "attention": {"r": 8, "lora_alpha": 16, "target_modules": ["k_proj", "o_proj"]},
}
_FOLDER = tempfile.TemporaryDirectory()


@cache
def adapter(style, kind="hybrid"):
    """Returns the adapter's folder and PEFT's model of it."""
    from peft import LoraConfig, get_peft_model

    # The base is loaded before the seed is set, since its first use draws random numbers.
    base = copy.deepcopy(oracle(kind))
    torch.manual_seed(list(STYLES).index(style))
    model = get_peft_model(base, LoraConfig(**STYLES[style])).eval()
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.2 / weight.shape[1] ** 0.5)
    folder = Path(_FOLDER.name, f"{kind}-{style}")
    model.save_pretrained(folder, save_embedding_layers=False)
    return folder, model


@torch.no_grad()
def adapted_logprobs(style, prompt, tokens, kind="hybrid"):
    """Returns PEFT's logprob of each of `tokens`. The style None means the base model."""
    model = adapter(style, kind)[1] if style else oracle(kind)
    rows = model(torch.tensor([prompt + tokens[:-1]])).logits[0, -len(tokens) :].log_softmax(-1)
    return rows[range(len(tokens)), tokens].tolist()


def trained(folder, base, resize=None, **settings):
    """Saves an adapter of a transformers model, after a nudge that stands for training, and returns PEFT's model."""
    from peft import LoraConfig, get_peft_model

    base = copy.deepcopy(base)
    torch.manual_seed(0)
    if resize:
        base.resize_token_embeddings(resize, mean_resizing=False)
    with warnings.catch_warnings(action="ignore"):
        model = get_peft_model(base, LoraConfig(**{"r": 4, "target_modules": ["o_proj"], **settings})).eval()
        for weight in model.parameters():
            if weight.requires_grad:
                weight.data += 0.05 * torch.randn_like(weight)
        model.save_pretrained(folder)
    return model


@torch.no_grad()
def assert_as_peft(model, prompt, reply, tolerance=5e-4):
    """Compares the logprobs of an engine's reply, and those of its prompt if it has them."""
    assert reply.finish == "length", reply.error
    tokens = prompt + reply.tokens
    rows = model(input_ids=torch.tensor([tokens[:-1]])).logits[0].log_softmax(-1)
    found = [each.value for each in reply.prompt_logprobs] + reply.values
    expected = rows[range(len(rows)), tokens[1:]][-len(found) :]
    torch.testing.assert_close(torch.tensor(found), expected, atol=tolerance, rtol=0)
