"""Loads a layer's experts, stacked or separate, into as few matrices as their formats allow."""

from dataclasses import replace

import torch

from pagemill.engine.checkpoint.files import unsupported
from pagemill.engine.models.spec import ExpertsSpec
from pagemill.engine.weights.formats import Source
from pagemill.engine.weights.layout import Scheme, Slice
from pagemill.engine.weights.loader import Weights
from pagemill.kernels.weights import Experts, Matrix, chained

# This lists the modules that are stacked into one matrix.
Parts = list[Source]


def load_router(weights: Weights, mlp: str, spec: ExpertsSpec, width: int) -> Matrix:
    """Loads a layer's router.

    The router is never quantised. It is about 1% of a layer, and quantising it would change the chosen experts.
    """
    parts = weights.unquantised().matrices({f"{mlp}.gate": spec.count, f"{mlp}.shared_expert_gate": 1}, width)
    router = weights.allocate(Scheme(), spec.count + 1, width)
    router.data.copy_(torch.cat([matrix.dense() for part in parts for matrix in part.chain]))
    return router


def load_experts(weights: Weights, mlp: str, spec: ExpertsSpec, width: int) -> list[Experts]:
    """Loads a layer's experts.

    The shared expert is stacked after the routed ones, unless it has another size or format.
    """

    def load_input(module: str, matrices: int, size: int) -> Source:
        runs = [range(matrices * size)]  # A single rank reads all the matrices in one long read.
        if weights.shard.size > 1:
            runs = [weights.shard.of(size, start=index * size) for index in range(matrices)]
        return weights.source(module, matrices * size, width, Slice(runs, range(width)))

    def load_output(module: str, rows: int, size: int) -> Source:
        return weights.source(module, rows, size, Slice([range(rows)], weights.shard.of(size)))

    def separate(modules: list[str], size: int) -> tuple[Parts, Parts]:
        gate_up = [load_input(f"{module}.{name}", 1, size) for module in modules for name in ("gate_proj", "up_proj")]
        return gate_up, [load_output(f"{module}.down_proj", width, size) for module in modules]

    def stacked(parts: Parts) -> Matrix:
        if (scheme := _scheme(parts)) is None:
            raise unsupported(f"experts of different formats in one layer ({mlp})")
        return weights.stacked(scheme, parts)

    def stack(first: int, count: int, slots: range, gate_up: Parts, down: Parts) -> Experts:
        if _scheme(gate_up) is None and all(source.scheme.layout for source in gate_up):
            gate, up = stacked(gate_up[0::2]), stacked(gate_up[1::2])
            return Experts(first, count, slots, chained([gate, up]), stacked(down))
        return Experts(first, count, slots, stacked(gate_up), stacked(down))

    count, top_k, intermediate_size = spec.count, spec.top_k, spec.routed_size
    if weights.has(f"{mlp}.experts.gate_up_proj"):
        gate_up = [load_input(f"{mlp}.experts.gate_up_proj", 2 * count, intermediate_size)]
        down = [load_output(f"{mlp}.experts.down_proj", count * width, intermediate_size)]
    else:
        gate_up, down = separate([f"{mlp}.experts.{index}" for index in range(count)], intermediate_size)
    shared = separate([f"{mlp}.shared_expert"], spec.shared_size)
    joined = gate_up + shared[0], down + shared[1]
    if spec.shared_size == intermediate_size and all(map(_scheme, joined)):
        return [stack(0, count + 1, range(top_k + 1), *joined)]
    return [stack(0, count, range(top_k), gate_up, down), stack(count, 1, range(top_k, top_k + 1), *shared)]


def _scheme(parts: Parts) -> Scheme | None:
    """Returns the scheme that can hold all the parts, if any. Symmetric parts fit a scheme with zero points."""
    zeros = any(source.scheme.zeros for source in parts)
    schemes = {replace(source.scheme, zeros=zeros) for source in parts}
    return schemes.pop() if len(schemes) == 1 else None
