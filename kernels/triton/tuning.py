"""The kernels and tiles that a GPU uses. A default is replaced only by a choice that has measured faster.

Choices come from `MEASURED`, or from autotuning at the first start (`engine/tuning/candidates.py`).
"""

import ctypes
from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
import triton

from pagemill.kernels.layout import Layout
from pagemill.kernels.triton.tiles import (
    AttentionTile,
    DequantGemm,
    ExpertTile,
    Fp8Tile,
    Gemm,
    GemmTile,
    WeightOnlyTile,
)
from pagemill.kernels.triton.token_ranges import EXPERT_STEPS, GEMM_STEPS, LEAST_TOKENS, pdl_range
from pagemill.kernels.weights import MatrixFormat

# One program may use this much shared memory, in KiB. The keys are compute capabilities.
SHARED_KIB = {80: 163, 86: 99, 87: 163, 89: 99, 90: 227, 100: 227, 103: 227, 110: 227, 120: 99, 121: 99}
# These are the SM counts of the best-known GPU of each target: A100, A10G, L4, H100, B200 and RTX 5090.
TARGET_SMS = {80: 108, 86: 80, 89: 58, 90: 132, 100: 148, 120: 170}
USUAL_ROW_TOKENS = 4  # Decode attention's default tile holds this many tokens of a row, as it did when measured.
PDL_GRAPHS_VERSION = 12030  # Before CUDA 12.3, a graph has no programmatic edges.
# Before 3.9, triton's assembler for Hopper reuses the registers of a left operand that the tensor cores may still read.
EARLY_REUSE = tuple(map(int, triton.__version__.split(".")[:2])) < (3, 9)


# A key holds the matrix's format, the role, the number of columns, and the lowest token count of the range that it
# covers.
GemmKey = tuple[MatrixFormat, str, int, int]


def gemm_key(format: MatrixFormat, role: str, columns: int, tokens: int) -> GemmKey:
    """Returns a GEMM's key in `Tuning.gemms`.

    `role` names what is fused into the GEMM: "plain", "norm", "swiglu" (after a norm) or "add".
    """
    return format, role, columns, LEAST_TOKENS[bisect_left(GEMM_STEPS, tokens)]


# There is one tile for each range of EXPERT_STEPS, assuming 8 of 256 experts. None has been measured. From 9 tokens,
# they follow the tunings that vLLM publishes for the 35B-A3B's shape in 16 bits on an H100. The first tile lets all 288
# programs of a single token run at once.
EXPERT_TILES = (
    GemmTile(8, 32, 64, 4, 4, 4),
    GemmTile(16, 64, 128, 1, 4, 3),
    GemmTile(16, 64, 128, 1, 4, 3),
    GemmTile(32, 128, 128, 1, 8, 3),
    GemmTile(64, 128, 64, 1, 4, 3),
    GemmTile(128, 128, 64, 1, 8, 3),
)
# Quantised weights use these tiles at the token counts that are memory-bound.
WEIGHT_ONLY_EXPERT_TILES = (
    WeightOnlyTile(8, 32, 512, 4, 3),
    WeightOnlyTile(16, 64, 256, 4, 3),
    WeightOnlyTile(16, 64, 256, 4, 3),
    WeightOnlyTile(32, 32, 256, 4, 3),
)
# `gate_up` uses these for FP8 arithmetic, keyed by the tokens in a tile. Smaller tiles are memory-bound.
FP8_EXPERT_TILES = {64: Fp8Tile(64, 128, 4, 3), 128: Fp8Tile(128, 128, 8, 3)}
# The down projection has short rows, and uses these tiles at the lowest token counts.
DOWN_TILE, WEIGHT_ONLY_DOWN_TILE = GemmTile(8, 64, 128, 1, 4, 4), WeightOnlyTile(8, 64, 256, 4, 3)


# These are the fields of `Tuning` that each kernel reads, besides `gemms` and the PDL fields.
CHOICES = {
    "linear": ("fp8_arithmetic",),
    "experts": ("fp8_arithmetic",),
    "attention": ("decode_attention", "prefill_attention", "long_context", "wide_attention_until"),
    "deltanet": ("recurrence_warps", "replay_from", "wide_replay_until"),
}


@dataclass(frozen=True)
class Tuning:
    # This is the compute capability, such as 86 for sm_86.
    capability: int = 90
    sms: int = 132
    deterministic: bool = False
    # Where an attention tile is None, `attention_tile` picks one for the architecture.
    decode_attention: AttentionTile | None = None
    prefill_attention: AttentionTile | None = None
    has_pdl: bool = False  # True if the GPU and its driver support programmatic dependent launch (PDL).
    # PDL is on for these ranges of a step's token count. Each range is given by its lowest count.
    pdl_ranges: frozenset[int] = frozenset()
    without_pdl: frozenset[str] = frozenset()  # These kernels failed their self-test with PDL.
    pdl: bool = False  # This is each launch's `launch_pdl`. `for_call` sets it.
    recurrence_warps: int = 4
    # From this many tokens in a batch, DeltaNet decodes on the tensor cores.
    replay_from: int | None = None
    # Up to these numbers of tokens in a batch, the two mixers use tiles that hold a decode row with 15 drafts.
    wide_replay_until: int = 0
    wide_attention_until: int = 0
    # A GEMM that has no entry here uses cuBLAS or `gemm_tile`.
    gemms: Mapping[GemmKey, Gemm] = field(default_factory=dict)
    # If true, FP8 weights times many tokens use FP8 arithmetic, which needs sm_89.
    fp8_arithmetic: bool = False
    # These are the numbers of queries and keys in one call of cuDNN's long-context attention, or None if it is off.
    long_context: tuple[int, int] | None = None

    def changed(self, change: Mapping[str, Any]) -> "Tuning":
        """Returns a copy with the change applied. GEMMs and PDL ranges are merged, and a GEMM of None is removed."""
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
        """Whether a quantised GEMM must wait for each dot before it dequantises the next weights (`EARLY_REUSE`)."""
        return self.capability == 90 and EARLY_REUSE

    def gemm_tile(self, tokens: int, item_bytes: int) -> GemmTile:
        # float32 does not run on the tensor cores.
        if item_bytes == 4:
            return GemmTile(64, 64, 32, 1, 4, 2)
        # Using one tile for every number of tokens fixes the order of summation.
        if self.deterministic:
            return GemmTile(64, 64, 128, 1, 4, 3)
        if tokens <= 64:
            return GemmTile(8, 16, 128, 4, 4, 4) if tokens <= 8 else GemmTile(32, 32, 64, 4, 4, 3)
        if tokens <= 512:
            return GemmTile(128, 64, 64, 1, 4, 3)
        return GemmTile(256 if self.capability == 90 else 128, 128, 64, 1, 8, 3)

    def block_gemm(self, tokens: int, item_bytes: int, adds: bool) -> GemmTile | WeightOnlyTile | DequantGemm:
        """Returns the default for the block format, which has not been measured.

        A GEMM that `adds` to the residual has few rows, so it takes small tiles to give every SM some programs.
        """
        if item_bytes == 4 or self.deterministic:
            return self.gemm_tile(tokens, item_bytes)
        rows = 16 if adds else 32
        if tokens <= 8:
            # Where shared memory is small, a shallower tile lets several programs share an SM.
            deep = adds or self.shared_bytes > 2**17
            return WeightOnlyTile(8, rows, 512, 4, 3) if deep else WeightOnlyTile(8, rows, 256, 4, 4)
        if tokens <= 32:
            return WeightOnlyTile(16, rows, 256, 4, 3) if tokens <= 16 else WeightOnlyTile(32, rows, 256, 8, 3)
        if tokens <= 64:
            return GemmTile(64, 2 * rows, 128, 1, 4, 3)
        return self.gemm_tile(tokens, item_bytes) if tokens <= 512 else DequantGemm()

    def fp8_tile(self, tokens: int) -> Fp8Tile:
        """Returns a default tile, which has not been measured.

        A tile needs two accumulators, so it is kept small enough for two programs to fit on an SM.
        """
        return Fp8Tile(64, 64, 4, 4) if tokens <= 256 else Fp8Tile(64, 128, 4, 3)

    def router_tile(self, tokens: int, item_bytes: int) -> GemmTile:
        """Returns the tile for the router's GEMM. The router has few rows, so tiles of few rows keep more SMs busy."""
        if item_bytes == 4 or self.deterministic:
            return self.gemm_tile(tokens, item_bytes)
        return GemmTile(16, 16, 128, 4, 4, 3) if tokens <= 512 else GemmTile(64, 64, 128, 1, 4, 3)

    def expert_tile(self, format: MatrixFormat, gate_up: bool, tokens: int, item_bytes: int) -> ExpertTile:
        """Returns the tile for one of an expert's GEMMs.

        An expert's two GEMMs share one grouping of tokens, so their tiles must hold equally many tokens.
        """
        if item_bytes == 4 or self.deterministic:
            return self.gemm_tile(tokens, item_bytes)
        step, quantised = bisect_left(EXPERT_STEPS, tokens), format is not MatrixFormat.DENSE
        if step == 0 and not gate_up:
            return WEIGHT_ONLY_DOWN_TILE if quantised else DOWN_TILE
        if quantised and step < len(WEIGHT_ONLY_EXPERT_TILES):
            return WEIGHT_ONLY_EXPERT_TILES[step]
        return EXPERT_TILES[step]

    def attention_tile(self, decoding: bool, head_dim: int, item_bytes: int, fp8_kv: bool) -> AttentionTile:
        chosen = self.decode_attention if decoding else self.prefill_attention
        if chosen:
            return chosen
        # One loop iteration loads up to 16 KiB of keys, and as much of values.
        keys = min(64, 2**14 // (head_dim * item_bytes))
        # float32 does not run on the tensor cores.
        if item_bytes == 4:
            return AttentionTile(16, 16, 4, 1, 2)
        if decoding:
            return AttentionTile(32, keys, 4, 5 if self.shared_bytes > 2**17 else 3, 4)
        # Triton cannot pipeline the FP8 upcast into tensor memory.
        if fp8_kv and 100 <= self.capability < 120:
            return AttentionTile(32, keys, 4, 3, 2)
        if self.shared_bytes > 200_000:
            return AttentionTile(128, 64, 8, 3, 1)
        # Upcasting FP8 KV needs registers, so it takes half as many keys.
        return AttentionTile(64, keys // 2 if fp8_kv else keys, 4, 3, 2)

    def decode_tile(self, tokens: int, group: int, layout: Layout) -> AttentionTile:
        """Returns the tile for the decode rows of a batch of `tokens` tokens. A longer row takes several tiles."""
        tile = self.attention_tile(True, layout.head_dim, layout.item_bytes, layout.fp8_kv)
        row_lines = group * (1 + layout.max_drafts)
        if tokens > self.wide_attention_until:
            return replace(tile, lines=min(row_lines, group * USUAL_ROW_TOKENS, tile.lines))
        # Triton cannot pipeline the FP8 upcast into tensor memory, which a tile of 64 lines would use.
        if row_lines <= tile.lines or (layout.fp8_kv and 100 <= self.capability < 120):
            return replace(tile, lines=min(row_lines, tile.lines))
        # With four warps, this tile would spill registers.
        return AttentionTile(min(row_lines, 64), tile.keys, 8, 3, 1)

    def scan_columns(self) -> int:
        """Returns the state columns for each program of DeltaNet's scan.

        With 64, sm_100 to sm_110 multiply in tensor memory. There Triton's pipelined loops race, or read a stale
        accumulator, when that is also an operand of another dot, as the scan's matrix is.
        """
        return 32 if 100 <= self.capability < 120 else 64

    def scan_stages(self) -> int:
        """Returns the number of pipeline stages for DeltaNet's scan. Each takes 64 KiB of shared memory."""
        return 3 if self.shared_bytes > 2**17 else 2


@dataclass(frozen=True)
class Measured:
    """The choices measured on one card for 16-bit weights. No tile was faster for the keys that are left out."""

    # These are the column counts of the measured model's GEMMs.
    columns: tuple[int, ...]
    gemms: Mapping[GemmKey, Gemm]
    pdl_ranges: frozenset[int]


# The keys are compute capability and number of SMs.
MEASURED = {
    # These were measured on an H100 SXM, with the 4B.
    (90, 132): Measured(
        (2560, 4096, 9216),
        {
            (MatrixFormat.DENSE, "swiglu", 2560, 1): GemmTile(8, 16, 128, 4, 4, 4),
            (MatrixFormat.DENSE, "add", 4096, 1): GemmTile(8, 16, 128, 4, 4, 4),
            (MatrixFormat.DENSE, "add", 9216, 1): GemmTile(8, 16, 128, 4, 4, 4),
            (MatrixFormat.DENSE, "norm", 2560, 9): GemmTile(16, 64, 128, 1, 4, 4),
            (MatrixFormat.DENSE, "swiglu", 2560, 9): GemmTile(16, 32, 64, 4, 4, 4),
            (MatrixFormat.DENSE, "add", 4096, 9): GemmTile(16, 16, 64, 4, 4, 6),
            (MatrixFormat.DENSE, "add", 9216, 9): GemmTile(16, 16, 128, 4, 4, 4),
            (MatrixFormat.DENSE, "norm", 2560, 17): GemmTile(32, 64, 128, 1, 4, 4),
            (MatrixFormat.DENSE, "swiglu", 2560, 17): GemmTile(32, 64, 128, 1, 4, 4),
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
    # The interpreter runs one program at a time, so a CPU counts as two SMs, to keep the grids small.
    return _for_card(90, 2 if device.type == "cpu" else TARGET_SMS[90], deterministic)


def _for_card(capability: int, sms: int, deterministic: bool) -> Tuning:
    return Tuning(capability, sms, deterministic, has_pdl=capability >= 90, fp8_arithmetic=capability >= 89)


def cuda_driver_version(device: torch.device) -> int:
    """Returns the newest CUDA that the driver supports, such as 12030 for 12.3, or 0 for another kind of device."""
    version = ctypes.c_int(0)
    if device.type == "cuda":
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.pointer(version))
    return version.value
