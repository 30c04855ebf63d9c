"""Lists a model's GEMMs: each one's matrix, what is fused into it, and its greatest number of tokens."""

from typing import Any, NamedTuple

from torch import Tensor

from pagemill.engine.model import Model
from pagemill.engine.models.layers import Linear
from pagemill.engine.runner.inputs import LOGIT_ROWS
from pagemill.engine.spec_decode.head import INT4_HEAD_TOKENS
from pagemill.kernels.layout import Capacity
from pagemill.kernels.weights import Matrix, Norm


class GemmUse(NamedTuple):
    matrix: Matrix
    # The role is "plain", "norm", "swiglu" (after a norm) or "add".
    role: str
    most_tokens: int

    def fused(self, norm: Norm, residual: Tensor) -> dict[str, Any]:
        """Returns the keyword arguments of `Kernels.linear` for this role."""
        if self.role == "add":
            return {"add_to": residual}
        if self.role == "swiglu":
            return {"norm": norm, "swiglu": True}
        return {"norm": norm} if self.role == "norm" else {}

    def __str__(self) -> str:
        matrix = self.matrix
        tail = "".join(f", then {part.rows} rows ({part.kind})" for part in matrix.chain[1:])
        bias = "" if matrix.bias is None else " with a bias"
        return f"{matrix.kind}{tail}, {matrix.rows} x {matrix.columns}{bias}, {self.role}"


def uses_of(model: Model, limits: Capacity) -> list[GemmUse]:
    gemms = [(Linear([model.decoder.head]), "plain", min(limits.max_step_tokens, LOGIT_ROWS))]
    for block in model.all_blocks:
        gemms += [(linear, role, limits.max_step_tokens) for linear, role in block.projections]
    for drafter in model.drafters.values():
        gemms += drafter.gemms(limits)
    by_block = any(drafter.whole_block for drafter in model.drafters.values())
    drafted = min(limits.slots * (1 + limits.max_drafts) if by_block else limits.slots, INT4_HEAD_TOKENS)
    gemms += [(Linear([matrix]), "plain", drafted) for matrix in model.draft_head.matrices]
    return [GemmUse(part, linear.fuses(role), tokens) for linear, role, tokens in gemms for part in linear.parts]
