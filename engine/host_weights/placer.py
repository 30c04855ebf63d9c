"""Moves each chosen part of a model to host memory as soon as it has been loaded, whatever its format."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from pagemill.engine.host_weights.pinned import host_buffer, link_bandwidth, require_free_host_memory
from pagemill.engine.host_weights.prefetch import Prefetcher, staged_stack
from pagemill.engine.models.decoder import Decoder
from pagemill.engine.models.layers import ExpertsBlock
from pagemill.engine.models.placement import STAGING_BUFFERS, Placement
from pagemill.engine.multimodal.tower import Tower, VisionBlock
from pagemill.engine.weights.build import Placer
from pagemill.kernels.reference import ReferenceKernels
from pagemill.kernels.sparsity import Sparsity
from pagemill.kernels.weights import Experts, Matrix

ALIGNMENT = 512  # torch aligns its own allocations to this many bytes.


class HostWeights(Placer):
    """A part is loaded and converted on the GPU as usual, and then copied to the host if `placement` names it."""

    def __init__(self, placement: Placement, device: torch.device) -> None:
        self.placement, self._device = placement, device
        self.link_bandwidth = link_bandwidth(device) if device.type == "cuda" else 0.0
        self.prefetcher: Prefetcher | None = None

    def embedding(self, load: Callable[[], Matrix]) -> Matrix:
        if not self.placement.embedding:
            return load()
        [matrix] = in_host_memory(load())
        _release_gpu_copies()
        return matrix

    def experts(self, layer: str, load: Callable[[], list[Experts]]) -> list[Experts]:
        if layer not in self.placement.layers:
            return load()
        stacks = _routed_in_host_memory(load())
        _release_gpu_copies()
        return stacks

    def with_staging(self, decoder: Decoder) -> Decoder:
        """Gives the decoder's layers in host memory their staging buffers, which they all share."""
        # Each layer has two blocks, and its experts are the second.
        indices = [2 * int(name.removeprefix("layers.")) + 1 for name in self.placement.decoder_layers]
        chosen = {index: block for index in indices if isinstance(block := decoder.blocks[index], ExpertsBlock)}
        if not chosen:
            return decoder
        _release_gpu_copies()
        size = max(_buffer_bytes(block.stacks[0].gate_up, block.stacks[0].down) for block in chosen.values())
        count = min(len(chosen), STAGING_BUFFERS)
        buffers = [torch.empty(size, dtype=torch.uint8, device=self._device) for _ in range(count)]
        blocks = list(decoder.blocks)
        for index, block in chosen.items():
            routed, *shared = block.stacks
            blocks[index] = block.with_stacks((_with_staging(routed, buffers), *shared))
        self.prefetcher = Prefetcher(self._device)
        return replace(decoder, blocks=blocks, prefetch=self.prefetcher)

    def tower(self, tower: Tower) -> Tower:
        """Moves the tower's matrices, which are nearly all of it."""
        if not self.placement.tower:
            return tower

        def moved(part: Any) -> Any:
            return in_host_memory(part)[0] if isinstance(part, Matrix) else part

        blocks = [VisionBlock(*map(moved, block)) for block in tower.blocks]
        norm, *merger = tower.merger
        up, down = in_host_memory(*merger)
        return replace(tower, blocks=blocks, merger=(norm, up, down), kernels=_CopyingKernels())

    def sparsity(self, decoder: Decoder, slowdown: float) -> Sparsity:
        """Returns the model's sparsity for the scheduler's cost model.

        Each byte in host memory counts `slowdown` times, which is the GPU's memory bandwidth over that of PCIe.
        """
        stacks = filter(None, map(staged_stack, decoder.blocks))
        extra = (slowdown - 1) * sum(stack.gate_up.nbytes + stack.down.nbytes for stack in stacks)
        chance = decoder.config.sparsity.chance
        return Sparsity(chance, (decoder.unchosen_bytes + extra * (1 - chance)) / (decoder.step_bytes + extra * chance))


def in_host_memory(*matrices: Matrix) -> list[Matrix]:
    """Copies the matrices into one allocation of host memory."""
    copies = _views_in(host_buffer(_buffer_bytes(*matrices), matrices[0].data.device), *matrices)
    for copy, matrix in zip(copies, matrices):
        for target, source in zip(copy.tensors, matrix.tensors):
            target.copy_(source)
    return copies


def staged_copy(stack: Experts) -> Experts:
    """Returns a copy of the stack in host memory, with a staging buffer of its own."""
    gate_up, down = in_host_memory(stack.gate_up, stack.down)
    buffer = torch.zeros(_buffer_bytes(gate_up, down), dtype=torch.uint8, device=down.data.device)
    return _with_staging(replace(stack, gate_up=gate_up, down=down), [buffer])


class _CopyingKernels(ReferenceKernels):
    """Copies a matrix to the GPU before each GEMM. In place, it would cross PCIe once for each tile of tokens."""

    def linear(self, x: Tensor, matrix: Matrix, **fused: Any) -> Tensor:
        return super().linear(x, matrix.mapped(torch.clone), **fused)


def _release_gpu_copies() -> None:
    """Returns the moved weights' GPU memory to the driver.

    Otherwise torch's allocator could put a small tensor in one of those large blocks, and could then never free it.
    """
    torch.cuda.empty_cache()


def _routed_in_host_memory(stacks: list[Experts]) -> list[Experts]:
    """Moves a layer's routed experts. The shared one stays on the GPU, because every token reads it."""
    routed, shared = stacks if len(stacks) > 1 else _split_off_shared(stacks[0])
    if routed.down.data.is_cuda:
        require_free_host_memory(_buffer_bytes(routed.gate_up, routed.down))
    gate_up, down = in_host_memory(routed.gate_up, routed.down)
    return [replace(routed, gate_up=gate_up, down=down), shared]


def _split_off_shared(stack: Experts) -> list[Experts]:
    """Separates the routed experts from the shared one, which is stacked after them."""
    count, top_k = stack.count - 1, len(stack.slots) - 1

    def routed(tensor: Tensor) -> Tensor:
        return tensor[: len(tensor) // stack.count * count]

    def shared(tensor: Tensor) -> Tensor:
        return tensor[len(tensor) // stack.count * count :].clone()

    return [
        Experts(0, count, range(top_k), stack.gate_up.mapped(routed), stack.down.mapped(routed)),
        Experts(count, 1, range(top_k, top_k + 1), stack.gate_up.mapped(shared), stack.down.mapped(shared)),
    ]


def _with_staging(stack: Experts, buffers: list[Tensor]) -> Experts:
    """Returns the stack with a view of each buffer as its `staging`."""
    places = [_views_in(buffer, stack.gate_up, stack.down) for buffer in buffers]
    return replace(stack, staging=tuple(replace(stack, gate_up=gate_up, down=down) for gate_up, down in places))


def _aligned(nbytes: int) -> int:
    return nbytes + -nbytes % ALIGNMENT


def _buffer_bytes(*matrices: Matrix) -> int:
    return sum(_aligned(tensor.nbytes) for matrix in matrices for tensor in matrix.tensors)


def _views_in(buffer: Tensor, *matrices: Matrix) -> list[Matrix]:
    """Returns matrices of the same shapes and formats, which are views of `buffer`."""
    start = 0

    def view(like: Tensor) -> Tensor:
        nonlocal start
        piece = buffer[start : start + like.nbytes]
        start += _aligned(like.nbytes)
        return piece.view(like.dtype).view(like.shape)

    return [matrix.mapped(view) for matrix in matrices]
