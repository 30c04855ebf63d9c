"""The parameters that kernels take."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum
from functools import cached_property

import torch
from torch import Tensor

from pagemill.kernels.blocks import BlockLayout
from pagemill.kernels.layout import Ring

# This is the largest finite E4M3 value.
FP8_MAX = 448.0
# In a block-quantised FP8 checkpoint, this many rows and columns share a scale.
FP8_BLOCK = 128
# One GEMM takes a chain of at most this many quantised matrices. DeltaNet fuses as many projections.
MOST_CHAINED = 4
# LoRA ranks are padded to a multiple of this, the smallest dimension of a tensor-core GEMM.
RANK_STEP = 16


class MatrixFormat(Enum):
    """How a matrix is stored. Dispatch and tuning use this name, because two formats can have equally many bits."""

    DENSE = "dense"  # Unquantised, in any float dtype.
    INT8 = "int8"
    INT4 = "int4"
    FP8 = "FP8"
    BLOCKS = "blocks"  # GGUF's types and NVFP4. `Matrix.layout` has the details, the size of a code among them.

    @property
    def bits(self) -> int:
        """The size of one code, for computing sizes and offsets. It is 0 for a dense matrix."""
        return {"dense": 0, "int8": 8, "int4": 4, "FP8": 8}[self.value]

    @classmethod
    def integer(cls, bits: int) -> "MatrixFormat":
        return cls(f"int{bits}")


@dataclass(frozen=True)
class Matrix:
    """A linear layer's weight, `[rows, columns]` as in the checkpoint, in the layout that all kernels read.

    In a dense matrix, `data` is that tensor. In a quantised one, it is uint8 `[rows, columns * bits / 8]`, with even
    columns in the low nibbles for int4, and `weight = (code - zero) * scale` over groups of consecutive columns. The
    group size is a multiple of 32. In FP8 a code is an E4M3 number, there is no zero point, and `block_rows`
    consecutive rows may share their scales. FP8 scales are float32, since they are often below float16's normal range.
    In the block format, `data` holds each row's scales too, as `kernels/blocks.py` describes.
    """

    data: Tensor
    format: MatrixFormat = MatrixFormat.DENSE
    # Scales are [rows / block_rows, groups], in float16 (float32 for FP8), and may be negative.
    scales: Tensor | None = None
    # Zero points are uint8 [rows, groups]. If there are none, every zero point is `middle`.
    zeros: Tensor | None = None
    # The bias is [rows], in the activations' dtype.
    bias: Tensor | None = None
    # True if `Kernels.pack` has reordered the tensors, so that only that kernel set can read them.
    packed: bool = False
    block_rows: int = 1
    # The tail's outputs follow this matrix's, so that a fused projection of another format needs no extra launch. It is
    # a few dense rows, or in the block format also another matrix of that format, which may have a tail in turn. A
    # matrix with a tail has no bias or residual. With SwiGLU it is the gate, and its tail is the up projection.
    tail: "Matrix | None" = None
    layout: BlockLayout | None = None

    @cached_property
    def bits(self) -> int:
        return self.layout.bits if self.layout else self.format.bits

    @cached_property
    def quantised(self) -> bool:
        return self.format is not MatrixFormat.DENSE

    @cached_property
    def fp8(self) -> bool:
        return self.format is MatrixFormat.FP8

    @property
    def rows(self) -> int:
        return self.data.shape[0]

    @property
    def tail_rows(self) -> int:
        return 0 if self.tail is None else self.tail.outputs

    @property
    def chain(self) -> list["Matrix"]:
        """This matrix, its tail, and so on."""
        return [self] if self.tail is None else [self, *self.tail.chain]

    @property
    def outputs(self) -> int:
        return self.rows + self.tail_rows

    @property
    def columns(self) -> int:
        if self.layout:
            return self.layout.columns
        return self.data.shape[1] * 8 // self.bits if self.quantised else self.data.shape[1]

    @property
    def group(self) -> int:
        return self.columns if self.scales is None else self.columns // self.scales.shape[1]

    @property
    def form(self) -> tuple[object, ...]:
        """A key that is equal for matrices that use the same kernel variants."""
        tail = self.tail and self.tail.form
        return self.data.shape, self.format, self.group, self.block_rows, self.zeros is None, self.layout, tail

    @property
    def middle(self) -> int:
        """The implicit zero point of a matrix that has no `zeros`."""
        return 0 if self.fp8 else 2**self.bits // 2

    @property
    def kind(self) -> str:
        """Describes the format, such as "int4 in groups of 32"."""
        if not self.quantised:
            return "unquantised"
        if self.layout:
            return self.layout.kind
        zeros = "" if self.zeros is None else " with zeros"
        blocks = f" by {self.block_rows} rows" if self.block_rows > 1 else ""
        return f"{self.format.value} in groups of {self.group}{zeros}{blocks}"

    @property
    def nbytes(self) -> int:
        parts = self.data, self.scales, self.zeros, self.bias, self.tail
        return sum(part.nbytes for part in parts if part is not None)

    @property
    def tensors(self) -> list[Tensor]:
        """The tensors of the weights, with the tail's and without the bias."""
        return [part for each in self.chain for part in (each.data, each.scales, each.zeros) if part is not None]

    def mapped(self, function: Callable[[Tensor], Tensor]) -> "Matrix":
        """Returns this matrix with `function` applied to each of `tensors`, in their order."""
        data = function(self.data)
        scales, zeros = (None if part is None else function(part) for part in (self.scales, self.zeros))
        return replace(self, data=data, scales=scales, zeros=zeros, tail=self.tail and self.tail.mapped(function))

    def dense(self, rows: Tensor | slice = slice(None)) -> Tensor:
        """Dequantises the given rows to float32. The matrix must not be packed."""
        data = self.data[rows]
        if self.layout:
            return self.layout.dequantise(data)
        if self.scales is None:
            return data.float()
        codes = torch.stack((data & 15, data >> 4), -1) if self.format is MatrixFormat.INT4 else data
        codes = codes.view(torch.float8_e4m3fn) if self.fp8 else codes
        codes = codes.reshape(len(data), self.scales.shape[1], self.group).float()
        zeros = self.middle if self.zeros is None else self.zeros[rows].float()[..., None]
        if self.block_rows > 1:
            rows = torch.arange(self.rows, device=data.device)[rows] // self.block_rows
        return ((codes - zeros) * self.scales[rows].float()[..., None]).flatten(1)


def chained(matrices: list[Matrix]) -> Matrix:
    """Makes each matrix the tail of the one before it."""
    first, *rest = matrices
    return replace(first, tail=chained(rest) if rest else None)


@dataclass(frozen=True)
class Norm:
    """An RMS norm. For models that scale by `1 + w`, the loader has already added the 1."""

    weight: Tensor  # float32 [hidden_size]
    eps: float


@dataclass(frozen=True)
class Lora:
    """The LoRA slots of fused projections, which are called parts.

    For a slot of rank r, the update to part p is `B[:r, rows of p].T @ A[p * r : (p + 1) * r] @ x`. Entries outside
    those ranges may hold any bytes.
    """

    a: Tensor  # [slots, parts * max rank, columns]
    b: Tensor  # [slots, max rank, rows], with the adapter's scaling applied
    # Ranks are int32 [slots], and multiples of RANK_STEP. A rank is 0 if the adapter does not target these parts.
    ranks: Tensor
    # This has each part's number of rows. There are at most four parts.
    parts: tuple[int, ...]


@dataclass(frozen=True)
class Router:
    """The weights that choose a token's experts."""

    norm: Norm
    # This is dense [routed experts + 1, hidden_size]. Its last row is the shared expert's gate.
    matrix: Matrix
    top_k: int


@dataclass(frozen=True)
class Experts:
    """A stack of SwiGLU MLPs of one size and format. The shared expert's id follows those of the routed ones."""

    # This is the id of the stack's first expert.
    first: int
    count: int
    # These are the columns of the router's [tokens, top_k + 1] ids in which these experts can appear.
    slots: range
    # This is [count * 2 * intermediate_size, hidden_size]: each expert's gate rows, and then its up rows. If the
    # two differ in layout, it has only the gate rows, and its tail has the up rows.
    gate_up: Matrix
    down: Matrix  # [count * hidden_size, intermediate_size]
    # If the stack is in host memory, these are places for it on the GPU. Other layers use the same memory.
    staging: tuple["Experts", ...] = ()

    @property
    def tensors(self) -> list[Tensor]:
        """Each of these has the experts in order, with equally many rows for each."""
        return self.gate_up.tensors + self.down.tensors

    def matrices(self, expert: int) -> tuple[Matrix, Matrix]:
        """Returns views of one expert's `gate_up` and `down`."""

        def view(tensor: Tensor) -> Tensor:
            return tensor.unflatten(0, (self.count, -1))[expert - self.first]

        return self.gate_up.mapped(view), self.down.mapped(view)


@dataclass(frozen=True)
class Attention:
    """One attention layer, apart from its projections."""

    # This is the layer's index among the layers that keep KV.
    layer: int
    # This is the number of query heads. It is 0 in a pass that only writes KV.
    heads: int
    # If true, each query head is followed by its gate, and the output is scaled by sigmoid(gate).
    gated: bool
    # Either both norms are given, or neither is.
    query_norm: Norm | None
    key_norm: Norm | None
    # The RoPE table is float32 [positions, 2 (cos, sin), pairs]. It rotates dimension i with i + pairs, and leaves the
    # dimensions from 2 * pairs unchanged.
    rotary: Tensor
    # Earlier positions are never attended to. This is 1 for the MTP head.
    first_position: int = 0
    # If false, a query also sees the later tokens of its row. Only decode rows attend in such a layer.
    causal: bool = True
    # A sliding layer keeps its KV here, and its `layer` is 0. Only decode rows attend in such a layer.
    ring: Ring | None = None


@dataclass(frozen=True)
class Convolution:
    """One of DFlash 2's causal convolutions over a block's tokens. Each token adds its own offsets to the weights."""

    base: Tensor  # float32 [taps, hidden_size], the token's own tap first
    # A token's offsets are [2 (sides), taps, groups], and those of this side apply. A group is consecutive channels.
    side: int


@dataclass(frozen=True)
class Selector:
    """DFlash 2 chooses each draft among the `top_k` largest logits, by how well it follows the draft before."""

    # Both codebooks are [vocabulary, rank], in the weights' dtype.
    predecessor: Tensor
    successor: Tensor
    top_k: int


@dataclass(frozen=True)
class DeltaNet:
    """One Gated DeltaNet layer, apart from its projections."""

    # This is the layer's index among the layers that keep a recurrent state.
    layer: int
    conv: Tensor  # float32 [4, channels], the oldest tap first
    rate: Tensor  # float32 [value_heads]: -exp(A_log)
    dt_bias: Tensor  # float32 [value_heads]
    norm: Norm
