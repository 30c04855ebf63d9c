"""A device as a few rates, a model as bytes and operations, and the time of a step that follows from the two."""

import json
import math
import re
from dataclasses import dataclass

from pagemill.engine.models.spec import DRAFT_HEAD_BITS, ModelConfig
from pagemill.engine.start import sizing
from pagemill.kernels.layout import Layout
from pagemill.scheduler.cost import Load

# The makers' figures: GiB that a program sees, GB/s, and dense 16-bit TFLOP/s with 32-bit sums.
GPUS = {
    "l4": (22.0, 300, 121),
    "a10g": (22.0, 600, 70),
    "l40s": (44.5, 864, 362),
    "a100-40gb": (39.5, 1555, 312),
    "a100-80gb": (79.2, 2039, 312),
    "h100": (79.2, 3350, 989),
    "h200": (139.8, 4800, 989),
    "rtx3060": (11.7, 360, 25),
    "rtx4060": (7.6, 272, 30),
    "rtx3090": (23.6, 936, 71),
    "rtx4090": (23.5, 1008, 165),
    "rtx5090": (31.4, 1792, 209),
}
# The shares of those peaks that a GPU is assumed to reach.
BANDWIDTH_SHARE = 0.8
MATRIX_SHARE = 0.6


@dataclass(frozen=True)
class Hardware:
    name: str
    is_gpu: bool
    memory: int  # bytes: all of a GPU's, or what is free on the host
    bandwidth: float  # bytes a second, reading weights
    pool_bandwidth: float  # the same for states and KV, with the arithmetic on them
    flops: float  # a second


def named_gpu(name: str) -> Hardware:
    gib, gigabytes, teraflops = GPUS[name]
    bandwidth = BANDWIDTH_SHARE * gigabytes * 1e9
    return Hardware(name.upper(), True, int(gib * sizing.GIB), bandwidth, bandwidth, MATRIX_SHARE * teraflops * 1e12)


def weight_bytes(config: ModelConfig, quantization: str | None, with_mtp: bool = False) -> tuple[int, int]:
    """All of the weights in 16 bits or as quantised, and those that each step reads."""
    head = config.vocab_size * config.width
    each = head_each = _bytes_each(int(quantization.removeprefix("int")) if quantization else 16)
    if config.quantization:  # such checkpoints leave the embedding and the head in 16 bits
        bits = re.search(r'"(?:num_)?bits": (\d+)', json.dumps(config.quantization))
        each = _bytes_each(int(bits[1]) if bits else 4)
    read = config.layer_parameters * each + head * head_each
    unread = 0 if config.tied_head else head * head_each
    if with_mtp:
        copy_each = _bytes_each(DRAFT_HEAD_BITS)
        unread += config.mtp_parameters * head_each + (0 if head_each == copy_each else head * copy_each)
    return int(read + unread), int(read)


def _bytes_each(bits: int) -> float:
    return 2 if bits == 16 else bits / 8 + 2 / 32  # a 16-bit scale for each 32 weights


@dataclass(frozen=True)
class Work:
    """What one step asks of any device."""

    weight_bytes: float
    pool_bytes: float
    flops: float

    def matrix_seconds(self, hardware: Hardware) -> float:
        """Reading and multiplying overlap, though never perfectly."""
        return math.hypot(self.weight_bytes / hardware.bandwidth, self.flops / hardware.flops)

    def seconds(self, hardware: Hardware) -> float:
        return self.matrix_seconds(hardware) + self.pool_bytes / hardware.pool_bandwidth


class Model:
    def __init__(self, config: ModelConfig, layout: Layout, quantization: str | None) -> None:
        self._weights = weight_bytes(config, quantization)[1]
        self._state_bytes, self._token_bytes = sizing.sequence_bytes(layout)
        self._token_flops = 2 * config.layer_parameters
        self._state_flops = 8 * config.recurrent_layers * config.deltanet.inner * config.deltanet.head_dim
        self._head_flops = 2 * config.vocab_size * config.width
        self._pair_flops = 4 * config.attention_layers * config.attention.inner

    def work(self, load: Load) -> Work:
        rows = load.decode_rows + load.prefill_rows
        flops = (load.decode_rows + load.prompt_tokens) * self._token_flops + rows * self._head_flops
        flops += load.prompt_tokens * self._state_flops + load.pairs * self._pair_flops
        return Work(self._weights, rows * self._state_bytes + load.context * self._token_bytes, flops)
