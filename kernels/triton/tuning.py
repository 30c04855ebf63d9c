"""Which kernels and tiles a card uses. The defaults are the plain ones, and a choice replaces one by measuring faster.

Choices come from `MEASURED`, or from the timings of a first start (`engine/tuning/candidates.py`).
"""

import ctypes
from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
import triton

# Shared memory that one program may use, in KiB, by compute capability.
SHARED_KIB = {80: 163, 86: 99, 87: 163, 89: 99, 90: 227, 100: 227, 103: 227, 110: 227, 120: 99, 121: 99}
# The multiprocessors of each target's best-known card: A100, A10G, L4, H100, B200, RTX 5090.
TARGET_SMS = {80: 108, 86: 80, 89: 58, 90: 132, 100: 148, 120: 170}
GEMM_STEPS = (8, 16, 32, 64, 256, 512)  # the numbers of tokens after which a product may take another kernel or tile
LEAST_TOKENS = (1, *(most + 1 for most in GEMM_STEPS))
PDL_STEPS = (32, 256)  # PDL is chosen separately for the ranges of tokens that end at these numbers.
LEAST_PDL_TOKENS = (1, *(most + 1 for most in PDL_STEPS))
PDL_GRAPHS_VERSION = 12030  # Before CUDA 12.3, a graph has no programmatic edges.
MEMORY_BOUND_TOKENS = 64  # up to so many, memory limits a product, and FP8 arithmetic would only lose precision
EXPERT_STEPS = (8, 16, 256, 512, 1536)  # the same for a mixture of experts
LEAST_EXPERT_TOKENS = (1, *(most + 1 for most in EXPERT_STEPS))
UNGROUPED_TOKENS = 16  # so many fit one tile, and need no launch that groups them by expert
# Before 3.9, triton's assembler for Hopper reuses the registers of a left operand that the tensor cores may still read.
EARLY_REUSE = tuple(map(int, triton.__version__.split(".")[:2])) < (3, 9)


@dataclass(frozen=True)
class GemmTile:
    tokens: int
    rows: int  # of the matrix
    depth: int  # columns in one step
    split: int  # slices of the columns that a program's warps sum apart
    warps: int
    stages: int


@dataclass(frozen=True)
class WeightOnlyTile:
    """For `weight_only_gemm.py`."""

    tokens: int
    rows: int
    depth: int  # at least 32 for each warp
    warps: int
    stages: int


@dataclass(frozen=True)
class DequantGemm:
    """Stands for `dequant_gemm.py`, which has no tile to choose."""


@dataclass(frozen=True)
class Fp8Tile:
    """For `fp8_gemm.py`."""

    tokens: int
    rows: int  # at most 128
    warps: int
    stages: int


@dataclass(frozen=True)
class ScaledMm:
    """Stands for torch's product in FP8."""


@dataclass(frozen=True)
class TorchGemm:
    """Stands for the reference, which replaces a GEMM that has failed its self-test."""


Gemm = GemmTile | WeightOnlyTile | DequantGemm | Fp8Tile | ScaledMm | TorchGemm
GemmKey = tuple[int, str, int, int]  # bits, role, columns, and the least tokens


def gemm_key(bits: int, role: str, columns: int, tokens: int) -> GemmKey:
    """`role` is "plain", "norm", "swiglu" (after a norm) or "add"."""
    return bits, role, columns, LEAST_TOKENS[bisect_left(GEMM_STEPS, tokens)]


def pdl_range(tokens: int) -> int:
    return LEAST_PDL_TOKENS[bisect_left(PDL_STEPS, tokens)]


# For each range of EXPERT_STEPS, with 8 of 256 experts. Unmeasured. From 9 tokens, those for 16-bit weights follow the
# tunings that vLLM publishes for the 35B-A3B's shape on an H100. For one token, all of its 288 programs run at once.
EXPERT_TILES = (
    GemmTile(8, 32, 64, 4, 4, 4),
    GemmTile(16, 64, 128, 1, 4, 3),
    GemmTile(16, 64, 128, 1, 4, 3),
    GemmTile(32, 128, 128, 1, 8, 3),
    GemmTile(64, 128, 64, 1, 4, 3),
    GemmTile(128, 128, 64, 1, 8, 3),
)
WEIGHT_ONLY_EXPERT_TILES = (  # for quantised weights, while memory is the limit
    WeightOnlyTile(8, 32, 512, 4, 3),
    WeightOnlyTile(16, 64, 256, 4, 3),
    WeightOnlyTile(16, 64, 256, 4, 3),
    WeightOnlyTile(32, 32, 256, 4, 3),
)
# For `gate_up`, by the tokens in a tile. With fewer than these for each expert, memory is the limit.
FP8_EXPERT_TILES = {64: Fp8Tile(64, 128, 4, 3), 128: Fp8Tile(128, 128, 8, 3)}
SHORT_ROW_TILES = GemmTile(8, 64, 128, 1, 4, 4), WeightOnlyTile(8, 64, 256, 4, 3)  # for few tokens' `down`


@dataclass(frozen=True)
class AttentionTile:
    lines: int  # query rows (query heads times tokens), at most
    keys: int  # in one step; divides a block
    warps: int
    stages: int  # the block table's entry is fetched before its keys, which takes half of them
    per_sm: int  # programs for each multiprocessor that long contexts are split into


CHOICES = {  # These are the fields of `Tuning` that each kernel reads, beside `products` and those of PDL.
    "linear": ("fp8_arithmetic",),
    "experts": ("fp8_arithmetic",),
    "attention": ("decode_attention", "prefill_attention", "long_context"),
    "deltanet": ("recurrence_warps", "replay_from"),
}


@dataclass(frozen=True)
class Tuning:
    capability: int = 90  # 86 for sm_86
    sms: int = 132
    deterministic: bool = False
    decode_attention: AttentionTile | None = None  # None: by the architecture
    prefill_attention: AttentionTile | None = None
    has_pdl: bool = False  # True if the card and its driver can use PDL.
    pdl_ranges: frozenset[int] = frozenset()  # PDL is on in these ranges, each named by its least number of tokens.
    without_pdl: frozenset[str] = frozenset()  # These kernels failed their self-test with PDL.
    pdl: bool = False  # This is each launch's `launch_pdl`. `for_call` sets it.
    recurrence_warps: int = 4
    replay_from: int | None = None  # tokens in a batch from which DeltaNet decodes on the tensor cores
    gemms: Mapping[GemmKey, Gemm] = field(default_factory=dict)  # the others take cuBLAS, or `gemm_tile`
    fp8_arithmetic: bool = False  # for FP8 weights and many tokens; needs sm_89
    long_context: tuple[int, int] | None = None  # the queries and keys in one call of cuDNN's attention

    def changed(self, change: Mapping[str, Any]) -> "Tuning":
        """The change's GEMMs and PDL ranges join those that are here. A GEMM of None restores the default one."""
        gemms = {key: gemm for key, gemm in {**self.gemms, **change.get("gemms", {})}.items() if gemm}
        pdl_ranges = self.pdl_ranges.union(change.get("pdl_ranges", ()))
        return replace(self, **{**change, "gemms": gemms, "pdl_ranges": pdl_ranges})

    def for_call(self, kernel: str, tokens: int) -> "Tuning":
        """Sets `pdl` for one call of that method of `Kernels`."""
        if pdl_range(tokens) in self.pdl_ranges and kernel not in self.without_pdl:
            return self._with_pdl
        return self

    @cached_property
    def _with_pdl(self) -> "Tuning":
        return replace(self, pdl=True)

    @property
    def shared_bytes(self) -> int:
        return SHARED_KIB.get(self.capability, min(SHARED_KIB.values())) * 1024

    @property
    def waits_for_dots(self) -> bool:
        """Whether a step of the quantised product must end before the next one's weights are dequantised."""
        return self.capability == 90 and EARLY_REUSE

    def gemm_tile(self, tokens: int, item_bytes: int) -> GemmTile:
        if item_bytes == 4:  # not on the tensor cores
            return GemmTile(64, 64, 32, 1, 4, 2)
        if self.deterministic:  # one tile, and so one order of summing, for every number of tokens
            return GemmTile(64, 64, 128, 1, 4, 3)
        if tokens <= 64:
            return GemmTile(8, 16, 128, 4, 4, 4) if tokens <= 8 else GemmTile(32, 32, 64, 4, 4, 3)
        if tokens <= 512:
            return GemmTile(128, 64, 64, 1, 4, 3)
        return GemmTile(256 if self.capability == 90 else 128, 128, 64, 1, 8, 3)

    def fp8_tile(self, tokens: int) -> Fp8Tile:
        """Unmeasured. A tile holds its sums twice, so these leave registers for two programs on a multiprocessor."""
        return Fp8Tile(64, 64, 4, 4) if tokens <= 256 else Fp8Tile(64, 128, 4, 3)

    def router_tile(self, tokens: int, item_bytes: int) -> GemmTile:
        """The router has few rows, so low tiles keep more multiprocessors at work."""
        if item_bytes == 4 or self.deterministic:
            return self.gemm_tile(tokens, item_bytes)
        return GemmTile(16, 16, 128, 4, 4, 3) if tokens <= 512 else GemmTile(64, 64, 128, 1, 4, 3)

    def expert_tile(self, bits: int, gate_up: bool, tokens: int, item_bytes: int) -> GemmTile | WeightOnlyTile:
        """An expert's two products share their groups of tokens, so their tiles hold equally many."""
        if item_bytes == 4 or self.deterministic:
            return self.gemm_tile(tokens, item_bytes)
        step = bisect_left(EXPERT_STEPS, tokens)
        if step == 0 and not gate_up:
            return SHORT_ROW_TILES[bits > 0]
        return WEIGHT_ONLY_EXPERT_TILES[step] if bits and step < len(WEIGHT_ONLY_EXPERT_TILES) else EXPERT_TILES[step]

    def attention_tile(self, decoding: bool, head_dim: int, item_bytes: int, fp8_kv: bool) -> AttentionTile:
        if chosen := self.decode_attention if decoding else self.prefill_attention:
            return chosen
        keys = min(64, 2**14 // (head_dim * item_bytes))  # 16 KiB, and as much again of values
        if item_bytes == 4:  # not on the tensor cores
            return AttentionTile(16, 16, 4, 1, 2)
        if decoding:
            return AttentionTile(32, keys, 4, 5 if self.shared_bytes > 2**17 else 3, 4)
        if fp8_kv and 100 <= self.capability < 120:  # triton cannot pipeline our widening into tensor memory
            return AttentionTile(32, keys, 4, 3, 2)
        if self.shared_bytes > 200_000:
            return AttentionTile(128, 64, 8, 3, 1)
        return AttentionTile(64, keys // 2 if fp8_kv else keys, 4, 3, 2)  # widening takes registers

    def scan_columns(self) -> int:
        """With 64, sm_100 to sm_110 multiply in tensor memory. There triton's pipelined loops race, or read a stale
        accumulator, when that is also an operand of another product, as the scan's matrix is."""
        return 32 if 100 <= self.capability < 120 else 64

    def scan_stages(self) -> int:
        """A stage of DeltaNet's scan holds 64 KiB."""
        return 3 if self.shared_bytes > 2**17 else 2


@dataclass(frozen=True)
class Measured:
    """What a card has measured for 16-bit weights. It found no gain for the widths and counts that are left out."""

    columns: tuple[int, ...]  # of the model's products
    gemms: Mapping[GemmKey, Gemm]
    pdl_ranges: frozenset[int]


# The keys are compute capability and number of SMs.
MEASURED = {
    (90, 132): Measured(  # an H100 SXM, with the 4B
        (2560, 4096, 9216),
        {
            (0, "swiglu", 2560, 1): GemmTile(8, 16, 128, 4, 4, 4),
            (0, "add", 4096, 1): GemmTile(8, 16, 128, 4, 4, 4),
            (0, "add", 9216, 1): GemmTile(8, 16, 128, 4, 4, 4),
            (0, "norm", 2560, 9): GemmTile(16, 64, 128, 1, 4, 4),
            (0, "swiglu", 2560, 9): GemmTile(16, 32, 64, 4, 4, 4),
            (0, "add", 4096, 9): GemmTile(16, 16, 64, 4, 4, 6),
            (0, "add", 9216, 9): GemmTile(16, 16, 128, 4, 4, 4),
            (0, "norm", 2560, 17): GemmTile(32, 64, 128, 1, 4, 4),
            (0, "swiglu", 2560, 17): GemmTile(32, 64, 128, 1, 4, 4),
        },
        frozenset({1}),
    )
}


def for_target(capability: int, deterministic: bool = False) -> Tuning:
    return _for_card(capability, TARGET_SMS[capability], deterministic)


def for_device(device: torch.device, deterministic: bool = False) -> Tuning:
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        tuning = _for_card(card.major * 10 + card.minor, card.multi_processor_count, deterministic)
        return tuning if cuda_driver_version(device) >= PDL_GRAPHS_VERSION else replace(tuning, has_pdl=False)
    # The interpreter runs one program at a time, so grids that fill a card would only slow it.
    return _for_card(90, 2 if device.type == "cpu" else TARGET_SMS[90], deterministic)


def _for_card(capability: int, sms: int, deterministic: bool) -> Tuning:
    return Tuning(capability, sms, deterministic, has_pdl=capability >= 90, fp8_arithmetic=capability >= 89)


def cuda_driver_version(device: torch.device) -> int:
    """Returns the newest CUDA that the driver supports, such as 12030 for 12.3, or 0 for another kind of device."""
    version = ctypes.c_int(0)
    if device.type == "cuda":
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.pointer(version))
    return version.value
