"""The parameters that kernels take."""

from dataclasses import dataclass, replace
from enum import Enum
from functools import cached_property

import torch
from torch import Tensor

FP8_MAX = 448.0  # of E4M3
FP8_BLOCK = 128  # rows and columns that share a scale, in a checkpoint with blocks
RANK_STEP = 16  # the least size of a product on the tensor cores


class MatrixFormat(Enum):
    DENSE = "dense"  # in any float dtype
    INT8 = "int8"
    INT4 = "int4"
    FP8 = "FP8"

    @property
    def bits(self) -> int:
        """Of one code. A dense matrix has no codes."""
        return {"dense": 0, "int8": 8, "int4": 4, "FP8": 8}[self.value]

    @classmethod
    def integer(cls, bits: int) -> "MatrixFormat":
        return cls(f"int{bits}")


@dataclass(frozen=True)
class Matrix:
    """A linear layer's weight, `[rows, columns]` as in the model's files, in the one inner layout.

    Dense, `data` is that tensor. Quantised, it is uint8 `[rows, columns * bits / 8]`, an even column in the low
    nibble, and `weight = (code - zero) * scale` over groups of consecutive columns. A group is a multiple of 32.
    In FP8 a code is an E4M3 number, there is no zero, and `block_rows` consecutive rows may share their scales. Those
    are float32, since they are often below float16's normal range.
    """

    data: Tensor
    format: MatrixFormat = MatrixFormat.DENSE
    scales: Tensor | None = None  # float16, or float32 in FP8: [rows / block_rows, groups], of either sign
    zeros: Tensor | None = None  # uint8 [rows, groups]; None stands for 2 ** (bits - 1)
    bias: Tensor | None = None  # [rows], in the activations' dtype
    packed: bool = False  # `Kernels.pack` has reordered the tensors, and only that kernel set can read them
    block_rows: int = 1
    # A few dense rows whose outputs follow the codes', so that what a checkpoint left in 16 bits costs no launch of its
    # own. They never come with a bias, SwiGLU or a residual.
    tail: "Matrix | None" = None

    @cached_property
    def bits(self) -> int:
        return self.format.bits

    @cached_property
    def fp8(self) -> bool:
        return self.format is MatrixFormat.FP8

    @property
    def rows(self) -> int:
        return self.data.shape[0]

    @property
    def tail_rows(self) -> int:
        return 0 if self.tail is None else self.tail.rows

    @property
    def outputs(self) -> int:
        return self.rows + self.tail_rows

    @property
    def columns(self) -> int:
        return self.data.shape[1] * (2 if self.bits == 4 else 1)

    @property
    def group(self) -> int:
        return self.columns if self.scales is None else self.columns // self.scales.shape[1]

    @property
    def form(self) -> tuple[object, ...]:
        """Equal for matrices that take the same kernels."""
        return self.data.shape, self.format, self.group, self.block_rows, self.zeros is None, self.tail_rows

    @property
    def middle(self) -> int:
        """The zero of a matrix that has no `zeros`."""
        return 0 if self.fp8 else 2**self.bits // 2

    @property
    def kind(self) -> str:
        """Its format, in words."""
        grouped = f"{self.format.value} in groups of {self.group}{' with zeros' * (self.zeros is not None)}"
        return grouped + f" by {self.block_rows} rows" * (self.block_rows > 1) if self.bits else "unquantised"

    @property
    def nbytes(self) -> int:
        parts = self.data, self.scales, self.zeros, self.bias, self.tail
        return sum(part.nbytes for part in parts if part is not None)

    def dense(self, rows: Tensor | slice = slice(None)) -> Tensor:
        """Those rows of a matrix that is not packed, as float32."""
        data = self.data[rows]
        if self.scales is None:
            return data.float()
        codes = torch.stack((data & 15, data >> 4), -1) if self.bits == 4 else data
        codes = codes.view(torch.float8_e4m3fn) if self.fp8 else codes
        codes = codes.reshape(len(data), self.scales.shape[1], self.group).float()
        zeros = self.middle if self.zeros is None else self.zeros[rows].float()[..., None]
        if self.block_rows > 1:
            rows = torch.arange(self.rows, device=data.device)[rows] // self.block_rows
        return ((codes - zeros) * self.scales[rows].float()[..., None]).flatten(1)


@dataclass(frozen=True)
class Norm:
    """An RMS norm. A family that scales by `1 + w` has had the 1 added."""

    weight: Tensor  # float32 [width]
    eps: float


@dataclass(frozen=True)
class Lora:
    """Slots for adapters of projections that share an input. With a slot's rank r, part p gains B[:r, its rows]' times
    A[p r : p r + r] x. What lies beyond those may hold any bytes."""

    a: Tensor  # [slots, parts * greatest rank, columns]
    b: Tensor  # [slots, greatest rank, rows], scaled
    ranks: Tensor  # int32 [slots], multiples of RANK_STEP; 0 where an adapter leaves these projections alone
    parts: tuple[int, ...]  # the rows of each; at most four


@dataclass(frozen=True)
class Router:
    """What chooses a token's experts."""

    norm: Norm
    matrix: Matrix  # dense [routed experts + 1, width]; the last row is the shared expert's gate
    top_k: int


@dataclass(frozen=True)
class Experts:
    """A stack of SwiGLU MLPs of one size and format. The shared expert's id follows those of the routed ones."""

    first: int  # id
    count: int
    slots: range  # the places, among a token's `top_k + 1` experts, where these are named
    gate_up: Matrix  # [count * 2 * inner, width]: for each expert its gate rows, and then its up rows
    down: Matrix  # [count * width, inner]

    def matrices(self, expert: int) -> tuple[Matrix, Matrix]:
        """Views of one expert's `gate_up` and `down`."""

        def view(matrix: Matrix) -> Matrix:
            data, scales, zeros = (
                None if part is None else part.unflatten(0, (self.count, -1))[expert - self.first]
                for part in (matrix.data, matrix.scales, matrix.zeros)
            )
            assert data is not None
            return replace(matrix, data=data, scales=scales, zeros=zeros)

        return view(self.gate_up), view(self.down)


@dataclass(frozen=True)
class Attention:
    """One attention layer, apart from its projections."""

    layer: int  # among the layers that keep KV
    heads: int  # of queries; 0 in a pass that only writes KV
    gated: bool  # each query head is followed by its gate, and the output is scaled by sigmoid(gate)
    query_norm: Norm | None  # both norms are given, or neither
    key_norm: Norm | None
    rotary: Tensor  # float32 [positions, 2 (cos, sin), pairs]; turns dimension i with i + pairs, and leaves the rest
    first_position: int = 0  # earlier positions are never attended to; 1 for the MTP head


@dataclass(frozen=True)
class DeltaNet:
    """One Gated DeltaNet layer, apart from its projections."""

    layer: int  # among the layers that keep a state
    conv: Tensor  # float32 [4, channels], the oldest tap first
    rate: Tensor  # float32 [value_heads]: -exp(A_log)
    dt_bias: Tensor  # float32 [value_heads]
    norm: Norm
