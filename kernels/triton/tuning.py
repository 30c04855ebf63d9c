"""Tile sizes by architecture. Nothing is autotuned; `pagemill check` times the candidates for this table."""

from dataclasses import dataclass

import torch

# Shared memory that one program may use, in KiB, by compute capability.
SHARED_KIB = {80: 163, 86: 99, 87: 163, 89: 99, 90: 227, 100: 227, 103: 227, 110: 227, 120: 99, 121: 99}
# The multiprocessors of each target's best-known card: A100, A10G, L4, H100, B200, RTX 5090.
TARGET_SMS = {80: 108, 86: 80, 89: 58, 90: 132, 100: 148, 120: 170}


@dataclass(frozen=True)
class Tuning:
    capability: int = 90  # 86 for sm_86
    sms: int = 132
    deterministic: bool = False

    @property
    def shared_bytes(self) -> int:
        return SHARED_KIB.get(self.capability, min(SHARED_KIB.values())) * 1024


def for_target(capability: int, deterministic: bool = False) -> Tuning:
    return Tuning(capability, TARGET_SMS[capability], deterministic)


def for_device(device: torch.device, deterministic: bool = False) -> Tuning:
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        return Tuning(card.major * 10 + card.minor, card.multi_processor_count, deterministic)
    # The interpreter runs one program at a time, so grids that fill a card would only slow it.
    return Tuning(90, 2 if device.type == "cpu" else TARGET_SMS[90], deterministic)
