"""The GEMM kernels and tile shapes that a `Tuning` chooses among."""

from dataclasses import dataclass


@dataclass(frozen=True)
class GemmTile:
    """Selects `gemm.py`. A program multiplies `tokens` tokens by `rows` matrix rows, `depth` columns at a time."""

    tokens: int
    rows: int
    depth: int
    split: int  # A program's warps sum this many slices of the columns separately.
    warps: int
    stages: int


@dataclass(frozen=True)
class WeightOnlyTile:
    """Selects `weight_only_gemm.py`. `depth` must be at least 32 for each warp."""

    tokens: int
    rows: int
    depth: int
    warps: int
    stages: int


@dataclass(frozen=True)
class DequantGemm:
    """Selects `dequant_gemm.py`, which has no tile to choose."""


@dataclass(frozen=True)
class Fp8Tile:
    """Selects `fp8_gemm.py`. `rows` is at most 128."""

    tokens: int
    rows: int
    warps: int
    stages: int


@dataclass(frozen=True)
class ScaledMm:
    """Selects `torch._scaled_mm`."""


@dataclass(frozen=True)
class TorchGemm:
    """Selects the reference, which replaces a GEMM that has failed its self-test."""


ExpertTile = GemmTile | WeightOnlyTile
Gemm = GemmTile | WeightOnlyTile | DequantGemm | Fp8Tile | ScaledMm | TorchGemm


@dataclass(frozen=True)
class AttentionTile:
    # A tile has at most this many query rows (query heads times tokens).
    lines: int
    # One loop iteration loads this many keys. It must divide the block size.
    keys: int
    warps: int
    # Half of the pipeline stages are spent on the block table's entry, which is loaded before its keys.
    stages: int
    # Long contexts are split into this many programs for each SM.
    per_sm: int
