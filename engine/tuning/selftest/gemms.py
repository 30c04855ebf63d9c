"""The products that a model asks for: which matrix, fused with what, for how many tokens."""

from typing import Any, NamedTuple

from torch import Tensor

from pagemill.engine.model import Model
from pagemill.engine.models.layers import Linear
from pagemill.engine.runner.inputs import LOGIT_ROWS
from pagemill.kernels.layout import Capacity
from pagemill.kernels.weights import Matrix, Norm


class GemmUse(NamedTuple):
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


def uses_of(model: Model, limits: Capacity) -> list[GemmUse]:
    gemms = [(Linear([model.decoder.head]), "plain", min(limits.max_step_tokens, LOGIT_ROWS))]
    for block in model.all_blocks:
        gemms += [(linear, role, limits.max_step_tokens) for linear, role in block.projections]
    if model.drafter:
        gemms += model.drafter.gemms(limits)
    return [GemmUse(part, linear.fuses(role), tokens) for linear, role, tokens in gemms for part in linear.parts]
