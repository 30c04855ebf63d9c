"""The products that a model asks for: which matrix, fused with what, for how many tokens."""

from typing import Any, NamedTuple

from torch import Tensor

from pagemill.engine.models.decoder import Decoder
from pagemill.engine.models.layers import Linear
from pagemill.engine.runner.drafter import COPY_ROWS
from pagemill.engine.runner.inputs import LOGIT_ROWS
from pagemill.kernels.layout import Capacity
from pagemill.kernels.weights import Matrix, Norm


class Use(NamedTuple):
    matrix: Matrix
    role: str  # "plain", "norm", "swiglu" (after a norm) or "add"
    most_tokens: int

    def fused(self, norm: Norm, residual: Tensor) -> dict[str, Any]:
        """The role, as arguments of `Kernels.linear`."""
        roles: dict[str, dict[str, Any]] = {
            "plain": {},
            "norm": {"norm": norm},
            "swiglu": {"norm": norm, "swiglu": True},
            "add": {"add_to": residual},
        }
        return roles[self.role]

    def __str__(self) -> str:
        matrix = self.matrix
        kind = matrix.kind + f", {matrix.tail_rows} dense rows after" * bool(matrix.tail)
        return f"{kind}, {matrix.rows} x {matrix.columns}{' with a bias' * (matrix.bias is not None)}, {self.role}"


def uses_of(model: Decoder, limits: Capacity) -> list[Use]:
    mtp = model.mtp
    linears = [product for block in model.all_blocks for product in block.products]
    linears += [(mtp.fc, "plain"), (mtp.kv, "norm")] if mtp else []
    uses = [Use(model.head, "plain", min(limits.max_step_tokens, LOGIT_ROWS))]
    uses += [Use(mtp.head, "plain", min(limits.seats, COPY_ROWS))] if mtp and mtp.head is not model.head else []
    return uses + [use for linear, role in linears for use in _parts(linear, role, limits.max_step_tokens)]


def _parts(linear: Linear, role: str, most_tokens: int) -> list[Use]:
    return [Use(part, linear.fuses(role), most_tokens) for part in linear.parts]
