"""Tile sizes by architecture. Nothing is autotuned; `pagemill check` times the candidates for this table."""

from dataclasses import dataclass, field

import torch
import triton

# Shared memory that one program may use, in KiB, by compute capability.
SHARED_KIB = {80: 163, 86: 99, 87: 163, 89: 99, 90: 227, 100: 227, 103: 227, 110: 227, 120: 99, 121: 99}
# The multiprocessors of each target's best-known card: A100, A10G, L4, H100, B200, RTX 5090.
TARGET_SMS = {80: 108, 86: 80, 89: 58, 90: 132, 100: 148, 120: 170}
# Up to how many tokens the matrix-vector kernel replaces cuBLAS. A card is listed once it has measured faster there.
MATVEC_TOKENS: dict[int, int] = {}
PRODUCT_STEPS = (8, 64, 512)  # the numbers of tokens after which the product takes its next tile
# Before 3.9, triton's assembler for Hopper reuses the registers of a left operand that the tensor cores may still read.
EARLY_REUSE = tuple(map(int, triton.__version__.split(".")[:2])) < (3, 9)


@dataclass(frozen=True)
class ProductTile:
    tokens: int
    rows: int  # of the matrix
    depth: int  # columns in one step
    split: int  # slices of the columns that a program's warps sum apart
    warps: int
    stages: int


@dataclass(frozen=True)
class MatvecTile:
    rows: int = 8
    depth: int = 512
    warps: int = 4


@dataclass(frozen=True)
class AttentionTile:
    lines: int  # query heads times tokens, at most
    keys: int  # in one step; divides a block
    warps: int
    stages: int  # a block's number is fetched before its keys, which takes half of them
    per_sm: int  # programs for each multiprocessor that long contexts are split into


@dataclass(frozen=True)
class Tuning:
    capability: int = 90  # 86 for sm_86
    sms: int = 132
    deterministic: bool = False
    generation_attention: AttentionTile | None = None  # None: by the architecture
    prompt_attention: AttentionTile | None = None
    overlap: bool = False  # each launch's `launch_pdl`; needs sm_90
    recurrence_warps: int = 4
    replay_from: int | None = None  # tokens in a batch from which DeltaNet generates on the tensor cores
    product: ProductTile | None = None
    matvec: MatvecTile = field(default_factory=MatvecTile)
    matvec_tokens: int = 0

    @property
    def shared_bytes(self) -> int:
        return SHARED_KIB.get(self.capability, min(SHARED_KIB.values())) * 1024

    @property
    def waits_for_products(self) -> bool:
        """Whether a step of the quantised product must end before the next one's weights are dequantised."""
        return self.capability == 90 and EARLY_REUSE

    def product_tile(self, tokens: int, item_bytes: int) -> ProductTile:
        if self.product:
            return self.product
        if item_bytes == 4:  # not on the tensor cores
            return ProductTile(64, 64, 32, 1, 4, 2)
        if self.deterministic:  # one tile, and so one order of summing, for every number of tokens
            return ProductTile(64, 64, 128, 1, 4, 3)
        few, some, many = PRODUCT_STEPS
        if tokens <= some:
            return ProductTile(8, 16, 128, 4, 4, 4) if tokens <= few else ProductTile(32, 32, 64, 4, 4, 3)
        if tokens <= many:
            return ProductTile(128, 64, 64, 1, 4, 3)
        return ProductTile(256 if self.capability == 90 else 128, 128, 64, 1, 8, 3)

    def attention_tile(self, generating: bool, head_dim: int, item_bytes: int) -> AttentionTile:
        if chosen := self.generation_attention if generating else self.prompt_attention:
            return chosen
        keys = min(64, 2**14 // (head_dim * item_bytes))  # 16 KiB, and as much again of values
        if item_bytes == 4:  # not on the tensor cores
            return AttentionTile(16, 16, 4, 1, 2)
        if generating:
            return AttentionTile(32, keys, 4, 5 if self.shared_bytes > 2**17 else 3, 4)
        return AttentionTile(128, 64, 8, 3, 1) if self.shared_bytes > 200_000 else AttentionTile(64, keys, 4, 3, 2)

    def scan_columns(self) -> int:
        """With 64, sm_100 to sm_110 multiply in tensor memory. There triton's pipelined loops race, or read a stale
        accumulator, when that is also an operand of another product, as the scan's matrix is."""
        return 32 if 100 <= self.capability < 120 else 64

    def scan_stages(self) -> int:
        """A stage of DeltaNet's scan holds 64 KiB."""
        return 3 if self.shared_bytes > 2**17 else 2


def for_target(capability: int, deterministic: bool = False) -> Tuning:
    return _tuning(capability, TARGET_SMS[capability], deterministic)


def for_device(device: torch.device, deterministic: bool = False) -> Tuning:
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        return _tuning(card.major * 10 + card.minor, card.multi_processor_count, deterministic)
    # The interpreter runs one program at a time, so grids that fill a card would only slow it.
    return Tuning(90, 2 if device.type == "cpu" else TARGET_SMS[90], deterministic)


def _tuning(capability: int, sms: int, deterministic: bool) -> Tuning:
    return Tuning(capability, sms, deterministic, matvec_tokens=MATVEC_TOKENS.get(capability, 0))
