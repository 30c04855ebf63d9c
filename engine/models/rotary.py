"""The table of cosines and sines for RoPE."""

import math

import torch
from torch import Tensor

from pagemill.engine.errors import StartupError
from pagemill.engine.models.spec import ModelConfig


def rotary_table(config: ModelConfig, positions: int, device: torch.device) -> Tensor:
    """Returns float32 [positions, 2 (cos, sin), pairs]. Angles are rounded to float32, as they were in training."""
    try:
        inv_freq = _inv_freq(config).to(device)
    except KeyError as error:
        raise StartupError(f"The rotary settings in config.json lack {error}. Add it.") from None
    table = torch.arange(positions, dtype=torch.float32, device=device)[:, None, None] * inv_freq.expand(2, -1)
    table[:, 0].cos_()
    table[:, 1].sin_()
    # YaRN's factor applies only to the rotated dimensions, so it cannot be folded into the softmax's scale.
    return table.mul_(config.rotary["attention_factor"]) if config.rotary["rope_type"] == "yarn" else table


def _inv_freq(config: ModelConfig) -> Tensor:
    """Returns each pair of dimensions' rotation, in radians per position."""
    settings = config.rotary
    pos_freq = settings["rope_theta"] ** (torch.arange(0, config.rotary_dim, 2).float() / config.rotary_dim)
    # A GGUF file gives Llama 3's scaling as a number for each pair.
    pos_freq *= torch.tensor(settings.get("frequency_divisors", 1.0))
    inv_freq = 1.0 / pos_freq
    if settings["rope_type"] == "yarn":
        # The order of operations matches transformers. At a million positions, the last bit is up to 0.06 radians.
        kept = 1 - _yarn_ramp(config)
        return 1.0 / (settings["factor"] * pos_freq) * (1 - kept) + inv_freq * kept
    if settings["rope_type"] == "linear":
        return inv_freq / settings["factor"]
    if settings["rope_type"] == "llama3":
        # Low frequencies are divided by the factor, high ones are kept, and those between are interpolated.
        turns = settings["original_max_position_embeddings"] * inv_freq / (2 * math.pi)
        low, high = settings["low_freq_factor"], settings["high_freq_factor"]
        return torch.lerp(inv_freq / settings["factor"], inv_freq, ((turns - low) / (high - low)).clamp(0, 1))
    return inv_freq


def _yarn_ramp(config: ModelConfig) -> Tensor:
    """Ramps from 0 for pairs with over `beta_fast` rotations in the original context, to 1 under `beta_slow`."""
    settings, pairs = config.rotary, config.rotary_dim // 2
    radians = settings["original_max_position_embeddings"] / (2 * math.pi)
    first = pairs * math.log(radians / settings["beta_fast"], settings["rope_theta"])
    last = pairs * math.log(radians / settings["beta_slow"], settings["rope_theta"])
    if settings.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, config.rotary_dim - 1)
    return ((torch.arange(pairs) - first) / (last - first or 0.001)).clamp(0, 1)
