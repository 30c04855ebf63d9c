"""A roofline model: predicts a step's time from the model's bytes and FLOPs and the device's rates."""

import math
import os
from dataclasses import dataclass, replace

from pagemill.engine import sizing
from pagemill.engine.checkpoint.nvfp4 import mixed_sizes
from pagemill.engine.models.sizes import BYTES_PER_WEIGHT, Precision, WeightSizes, stored_format
from pagemill.engine.models.spec import ModelConfig
from pagemill.engine.start import driver
from pagemill.kernels.layout import Layout
from pagemill.scheduler.cost import Load

# These are the makers' figures: usable GiB, GB/s, dense 16-bit TFLOP/s with 32-bit accumulation, and PCIe's GB/s.
GPUS = {
    "l4": (22.0, 300, 121, 32),
    "a10g": (22.0, 600, 70, 32),
    "l40s": (44.5, 864, 362, 32),
    "a100-40gb": (39.5, 1555, 312, 32),
    "a100-80gb": (79.2, 2039, 312, 32),
    "h100": (79.2, 3350, 989, 64),
    "h200": (139.8, 4800, 989, 64),
    "rtx3060": (11.7, 360, 25, 32),
    "rtx3060ti": (7.6, 448, 32, 32),
    "rtx3070": (7.6, 448, 41, 32),
    "rtx3080": (9.7, 760, 60, 32),
    "rtx3090": (23.6, 936, 71, 32),
    "rtx4060": (7.6, 272, 30, 16),
    "rtx4060ti": (15.6, 288, 44, 16),
    "rtx4070": (11.6, 504, 58, 32),
    "rtx4070super": (11.6, 504, 71, 32),
    "rtx4070ti": (11.6, 504, 80, 32),
    "rtx4070tisuper": (15.6, 672, 88, 32),
    "rtx4080": (15.6, 717, 97, 32),
    "rtx4080super": (15.6, 736, 104, 32),
    "rtx4090": (23.5, 1008, 165, 32),
    "rtx5060": (7.5, 448, 38, 32),
    "rtx5060ti": (15.5, 448, 47, 32),
    "rtx5070": (11.5, 672, 62, 64),
    "rtx5070ti": (15.5, 896, 88, 64),
    "rtx5080": (15.5, 960, 113, 64),
    "rtx5090": (31.4, 1792, 209, 64),
}
PCIE_4 = 32  # A link of 16 lanes carries this many GB/s. Each generation doubles it.
# A GPU is assumed to reach these fractions of its peak bandwidths and its peak FLOP/s.
BANDWIDTH_SHARE = 0.8
MATRIX_SHARE = 0.6
DRIVER_GIB = 0.35  # The driver keeps about this much of the memory that nvidia-smi reports.
PINNABLE_SHARE = 7 / 8  # Weights may take this fraction of a machine's host memory.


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
    # A GPU reads host memory at this many bytes per second.
    link_bandwidth: float = BANDWIDTH_SHARE * PCIE_4 * 1e9
    # The list of what fits assumes this much host memory, in bytes.
    host_memory: int = 64 * sizing.GIB


def key_of(name: str) -> str:
    """Turns a name such as "NVIDIA GeForce RTX 4060 Ti" into its key in `GPUS`."""
    return name.lower().removeprefix("nvidia ").removeprefix("geforce ").replace(" ", "")


def named_gpu(name: str) -> Hardware:
    return gpu(name.upper(), *GPUS[name])


def gpu(name: str, gib: float, gigabytes: float, teraflops: float, link: float = PCIE_4) -> Hardware:
    bandwidth, flops = BANDWIDTH_SHARE * gigabytes * 1e9, MATRIX_SHARE * teraflops * 1e12
    return Hardware(name, True, int(gib * sizing.GIB), bandwidth, bandwidth, flops, BANDWIDTH_SHARE * link * 1e9)


def local_gpu() -> Hardware | None:
    """Returns this machine's first card if `GPUS` lists it, with the memory and the PCIe link that it reports."""
    try:
        name, mebibytes, generation, lanes = driver.query("name,memory.total,pcie.link.gen.max,pcie.link.width.max")
        link = PCIE_4 * 2.0 ** (int(generation) - 4) * int(lanes) / 16
        gib = int(mebibytes) / 1024 - DRIVER_GIB
    except ValueError:
        return None
    if key_of(name) not in GPUS:
        return None
    _, gigabytes, teraflops, most_link = GPUS[key_of(name)]
    return gpu(name, gib, gigabytes, teraflops, min(link, most_link))


def on_this_machine(card: Hardware) -> Hardware:
    return replace(card, host_memory=os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))


def precision_of(config: ModelConfig, quantization: str | None) -> Precision:
    """Assumes that a quantised checkpoint keeps its embedding and head in 16 bits, and its MTP head unless in FP8."""
    precision = Precision.of(quantization)
    if not config.quantization:
        return precision
    if parts := config.quantization.get("bytes_per_weight"):  # A GGUF file's header gives each part's own.
        layers, embedding = parts.get("layers", precision.mixers), parts.get("embed_tokens", precision.embedding)
        head = embedding if config.tied_head else parts.get("lm_head", precision.head)
        return Precision(layers, parts.get("experts", layers), embedding, head, parts.get("mtp", precision.mtp))
    if mixed := mixed_sizes(config):
        return precision._replace(mixers=mixed.mixers, mlps=mixed.mlps, head=mixed.head)
    each = BYTES_PER_WEIGHT[stored := stored_format(config.quantization)]
    return precision._replace(mixers=each, mlps=each, mtp=each if stored == "fp8" else precision.mtp)


@dataclass(frozen=True)
class Work:
    """The bytes and FLOPs of one step, which do not depend on the device."""

    weight_bytes: float
    pool_bytes: float
    flops: float
    link_bytes: float = 0  # These come from host memory.

    def matrix_seconds(self, hardware: Hardware) -> float:
        """Returns the time of the GEMMs. Memory traffic and arithmetic overlap, though never perfectly."""
        return math.hypot(self.weight_bytes / hardware.bandwidth, self.flops / hardware.flops)

    def seconds(self, hardware: Hardware) -> float:
        moving = self.pool_bytes / hardware.pool_bandwidth + self.link_bytes / hardware.link_bandwidth
        return self.matrix_seconds(hardware) + moving


class Model:
    def __init__(self, config: ModelConfig, layout: Layout, sizes: WeightSizes, host_expert_bytes: int = 0) -> None:
        self._sparsity, self._unrouted_bytes = config.sparsity, sizes.layers + sizes.head
        self._expert_bytes, self._host_expert_bytes = sizes.decoder_experts - host_expert_bytes, host_expert_bytes
        self._state_bytes, self._token_bytes = sizing.sequence_bytes(layout)
        self._token_flops = 2 * config.layer_parameters
        self._state_flops = 8 * config.recurrent_layers * config.deltanet.intermediate_size * config.deltanet.head_dim
        self._head_flops = 2 * config.vocab_size * config.hidden_size
        self._pair_flops = 4 * config.attention_layers * config.attention.intermediate_size

    def work(self, load: Load) -> Work:
        rows = load.decode_rows + load.prefill_rows
        flops = (load.decode_rows + load.prompt_tokens) * self._token_flops + rows * self._head_flops
        flops += load.prompt_tokens * self._state_flops + load.pairs * self._pair_flops
        chosen = self._sparsity.chance + (1 - self._sparsity.chance) * self._sparsity.reached(load.tokens)
        pool = rows * self._state_bytes + load.context * self._token_bytes
        return Work(self._unrouted_bytes + chosen * self._expert_bytes, pool, flops, chosen * self._host_expert_bytes)
