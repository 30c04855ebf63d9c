"""The table of rotary angles."""

import math

import torch
from torch import Tensor

from pagemill.engine.errors import StartupError
from pagemill.engine.models.spec import ModelConfig


def rotary_table(config: ModelConfig, positions: int, device: torch.device) -> Tensor:
    """float32 [positions, 2 (cos, sin), pairs]. Angles are rounded to float32, as they were in training."""
    try:
        speeds = _speeds(config).to(device)
    except KeyError as error:
        raise StartupError(f"The rotary settings in config.json lack {error}. Download the model again.") from None
    table = torch.arange(positions, dtype=torch.float32, device=device)[:, None, None] * speeds.expand(2, -1)
    table[:, 0].cos_()
    table[:, 1].sin_()
    return table


def _speeds(config: ModelConfig) -> Tensor:
    """Radians for each position, for each pair of dimensions."""
    settings = config.rotary
    speeds = 1.0 / settings["rope_theta"] ** (torch.arange(0, config.rotary_dim, 2).float() / config.rotary_dim)
    if settings["rope_type"] == "linear":
        return speeds / settings["factor"]
    if settings["rope_type"] == "llama3":  # slow pairs are slowed further, fast ones are kept, and the rest blend
        turns = settings["original_max_position_embeddings"] * speeds / (2 * math.pi)
        low, high = settings["low_freq_factor"], settings["high_freq_factor"]
        return torch.lerp(speeds / settings["factor"], speeds, ((turns - low) / (high - low)).clamp(0, 1))
    return speeds
