"""Loads a layer's experts, stacked or separate, into as few matrices as their formats allow."""

from dataclasses import replace

import torch

from pagemill.engine.checkpoint.files import unsupported
from pagemill.engine.models.spec import ExpertsSpec
from pagemill.engine.weights.formats import Source
from pagemill.engine.weights.layout import Scheme, row_view
from pagemill.engine.weights.loader import Weights
from pagemill.kernels.weights import Experts, Matrix

Parts = list[tuple[Source, int]]  # the modules of one matrix, each with its rows


def load_router(weights: Weights, mlp: str, spec: ExpertsSpec, width: int) -> Matrix:
    """Never quantised: it is a hundredth of a layer, and a rounded router would choose other experts."""
    parts = weights.unrounded().matrices({f"{mlp}.gate": spec.count, f"{mlp}.shared_expert_gate": 1}, width)
    router = weights.allocate(Scheme(), spec.count + 1, width)
    router.data.copy_(torch.cat([part.dense() for part in parts]))
    return router


def load_experts(weights: Weights, mlp: str, spec: ExpertsSpec, width: int) -> list[Experts]:
    """The shared expert is the last of the others' stack, unless it has another size or format."""

    def separate(modules: list[str], inner: int) -> tuple[Parts, Parts]:
        names = [f"{module}.{name}" for module in modules for name in ("gate_proj", "up_proj")]
        gate_up = [(weights.source(name, inner, width), inner) for name in names]
        return gate_up, [(weights.source(f"{module}.down_proj", width, inner), width) for module in modules]

    def stack(first: int, count: int, slots: range, inner: int, gate_up: Parts, down: Parts) -> Experts:
        return Experts(first, count, slots, _stacked(weights, gate_up, width), _stacked(weights, down, inner))

    count, top_k, inner = spec.count, spec.top_k, spec.routed_inner
    if weights.has(f"{mlp}.experts.gate_up_proj"):
        gate_up = [(weights.source(f"{mlp}.experts.gate_up_proj", count * 2 * inner, width), count * 2 * inner)]
        down = [(weights.source(f"{mlp}.experts.down_proj", count * width, inner), count * width)]
    else:
        gate_up, down = separate([f"{mlp}.experts.{index}" for index in range(count)], inner)
    shared = separate([f"{mlp}.shared_expert"], spec.shared_inner)
    joined = gate_up + shared[0], down + shared[1]
    if spec.shared_inner == inner and all(map(_scheme, joined)):
        return [stack(0, count + 1, range(top_k + 1), inner, *joined)]
    if not all(map(_scheme, (gate_up, down, *shared))):
        raise unsupported(f"experts of different formats in one layer ({mlp})")
    routed = stack(0, count, range(top_k), inner, gate_up, down)
    return [routed, stack(count, 1, range(top_k, top_k + 1), spec.shared_inner, *shared)]


def _scheme(parts: Parts) -> Scheme | None:
    """The one that holds them all. A module whose zeros all lie in the middle fits beside one whose zeros do not."""
    zeros = any(source.scheme.zeros for source, _ in parts)
    schemes = {replace(source.scheme, zeros=zeros) for source, _ in parts}
    return schemes.pop() if len(schemes) == 1 else None


def _stacked(weights: Weights, parts: Parts, columns: int) -> Matrix:
    scheme = _scheme(parts)
    assert scheme is not None
    matrix, start = weights.allocate(scheme, sum(rows for _, rows in parts), columns), 0
    if matrix.zeros is not None:
        matrix.zeros.fill_(matrix.middle)
    for source, rows in parts:
        source.fill(row_view(matrix, slice(start, start + rows)))
        start += rows
    return matrix
