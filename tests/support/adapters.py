"""Adapters that PEFT itself writes for the test checkpoints, each with the model that PEFT makes of it."""

import copy
import tempfile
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
