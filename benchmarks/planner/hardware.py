"""A roofline model: predicts a step's time from the model's bytes and FLOPs and the device's rates."""

import json
import math
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from pagemill.engine import sizing
from pagemill.engine.models.spec import DRAFT_HEAD_BITS, QWEN_VOCABULARY, RARE_TOKENS, ModelConfig
from pagemill.engine.spec_decode import DraftConfig
from pagemill.kernels.layout import Layout
from pagemill.scheduler.cost import Load

# These are the makers' figures: usable GiB, GB/s, and dense 16-bit TFLOP/s with 32-bit accumulation.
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
# A GPU is assumed to reach these fractions of its peak bandwidth and its peak FLOP/s.
BANDWIDTH_SHARE = 0.8
MATRIX_SHARE = 0.6
# These are the bytes per weight. The integer formats add a 16-bit scale for each group of 32.
BYTES_PER_WEIGHT = {None: 2, "fp8": 1, "int8": 1 + 2 / 32, "int4": 0.5 + 2 / 32}


@dataclass(frozen=True)
class Hardware:
    name: str
    is_gpu: bool
    # This is all of a GPU's memory, or the free memory of the host, in bytes.
    memory: int
    # Weights are read at this many bytes per second.
    bandwidth: float
    # State and KV are processed at this many bytes per second, including their arithmetic.
    pool_bandwidth: float
    flops: float


def named_gpu(name: str) -> Hardware:
    return gpu(name.upper(), *GPUS[name])


def gpu(name: str, gib: float, gigabytes: float, teraflops: float) -> Hardware:
    bandwidth = BANDWIDTH_SHARE * gigabytes * 1e9
    return Hardware(name, True, int(gib * sizing.GIB), bandwidth, bandwidth, MATRIX_SHARE * teraflops * 1e12)


class WeightBytes(NamedTuple):
    stored: int
    # A decode step of one token reads this many bytes.
    read: int
    # These bytes belong to the experts that such a step does not route to.
    unchosen: int


def weight_bytes(
    config: ModelConfig, quantization: str | None, drafts: DraftConfig | None = None, ranks: int = 1
) -> WeightBytes:
    """Counts the bytes of a model's weights. Quantised checkpoints and FP8 keep the embedding and head in 16 bits."""
    head = config.vocab_size * config.hidden_size
    each = mtp_each = BYTES_PER_WEIGHT[quantization]
    head_each = 2 if quantization == "fp8" else each
    if config.quantization:
        each = BYTES_PER_WEIGHT[stored := _stored_format(config.quantization)]
        mtp_each = each if stored == "fp8" else mtp_each
    read, unchosen = config.layer_parameters * each + head * head_each, config.unchosen_parameters * each
    unread = 0 if config.tied_head else head * head_each
    if drafts and (drafts.kv_layers or drafts.block_drafter):
        copy_each = BYTES_PER_WEIGHT[f"int{DRAFT_HEAD_BITS}"]
        copied = config.vocab_size
        if head_each == copy_each:  # Of a head that is in int4 already, drafters copy only the likely rows.
            copied = config.vocab_size - len(RARE_TOKENS) if config.vocab_size == QWEN_VOCABULARY else 0
        unread += drafts.kv_layers * config.mtp_parameters * mtp_each + copied * config.hidden_size * copy_each
        if drafter := drafts.block_drafter:
            settings = drafter.config.quantization
            drafter_each = BYTES_PER_WEIGHT[_stored_format(settings) if settings else quantization]
            unread += drafter.weight_bytes(drafter_each, ranks)
    return WeightBytes(int(read + unchosen + unread), int(read), int(unchosen))


def _stored_format(settings: dict[str, Any]) -> str:
    text = json.dumps(settings)
    if settings.get("quant_method") == "fp8" or '"type": "float"' in text:
        return "fp8"
    return "int8" if re.findall(r'"(?:num_)?bits": (\d+)', text)[:1] == ["8"] else "int4"


@dataclass(frozen=True)
class Work:
    """The bytes and FLOPs of one step, which do not depend on the device."""

    weight_bytes: float
    pool_bytes: float
    flops: float

    def matrix_seconds(self, hardware: Hardware) -> float:
        """Returns the time of the GEMMs. Memory traffic and arithmetic overlap, though never perfectly."""
        return math.hypot(self.weight_bytes / hardware.bandwidth, self.flops / hardware.flops)

    def seconds(self, hardware: Hardware) -> float:
        return self.matrix_seconds(hardware) + self.pool_bytes / hardware.pool_bandwidth


class Model:
    def __init__(self, config: ModelConfig, layout: Layout, quantization: str | None) -> None:
        self._weights, self._sparsity = weight_bytes(config, quantization), config.sparsity
        self._state_bytes, self._token_bytes = sizing.sequence_bytes(layout)
        self._token_flops = 2 * config.layer_parameters
        self._state_flops = 8 * config.recurrent_layers * config.deltanet.intermediate_size * config.deltanet.head_dim
        self._head_flops = 2 * config.vocab_size * config.hidden_size
        self._pair_flops = 4 * config.attention_layers * config.attention.intermediate_size

    def work(self, load: Load) -> Work:
        rows = load.decode_rows + load.prefill_rows
        flops = (load.decode_rows + load.prompt_tokens) * self._token_flops + rows * self._head_flops
        flops += load.prompt_tokens * self._state_flops + load.pairs * self._pair_flops
        weights = self._weights.read + self._weights.unchosen * self._sparsity.reached(load.tokens)
        return Work(weights, rows * self._state_bytes + load.context * self._token_bytes, flops)
