"""In a long prefill, copies each layer's experts from host memory to the GPU while the layer before it runs."""

from collections.abc import Iterator
from typing import Any

import torch

from pagemill.engine.models.layers import Block, ExpertsBlock, ForwardContext
from pagemill.kernels.weights import Experts

# A step of this many tokens chooses nearly every expert, so the copies need not wait for the router.
PREFETCH_TOKENS = 256


class Prefetcher:
    """The copies run on a side stream. The host never waits for them, so a CUDA graph can capture them."""

    def __init__(self, device: torch.device) -> None:
        self._module: Any = torch.cuda if device.type == "cuda" else torch.cpu
        self._stream = self._module.Stream()
        self.enabled = True  # The self-test clears this if prefetching fails.

    def __call__(self, blocks: list[Block], step: ForwardContext) -> Iterator[Block]:
        """Yields the blocks to run. The caller launches each one before it asks for the next."""
        stacks = [stack for stack in map(staged_stack, blocks) if stack]
        if not (self.enabled and stacks and step.batch.prefill_rows and step.batch.tokens >= PREFETCH_TOKENS):
            yield from blocks
            return
        index, prefetched = 0, self._start_copy(stacks[0], 0)
        for block in blocks:
            if isinstance(block, ExpertsBlock) and staged_stack(block):
                # This layer waits for its own copy. The next layer's copy starts after that, and overlaps this layer.
                self._module.current_stream().wait_stream(self._stream)
                block = block.with_stacks((prefetched, *block.stacks[1:]))
                index += 1
                if index < len(stacks):
                    prefetched = self._start_copy(stacks[index], index)
            yield block

    def _start_copy(self, stack: Experts, index: int) -> Experts:
        """Starts copying a layer's experts, and returns the copy. Consecutive layers use different staging buffers."""
        target = stack.staging[index % len(stack.staging)]
        # The last layer to read this buffer has been launched, and the copy waits until it has finished.
        self._stream.wait_stream(self._module.current_stream())
        with self._module.stream(self._stream):
            for on_gpu, on_host in zip(target.tensors, stack.tensors):
                on_gpu.copy_(on_host, non_blocking=True)
        return target


def staged_stack(block: Block) -> Experts | None:
    """Returns the block's routed experts if they are in host memory and have staging buffers."""
    return block.stacks[0] if isinstance(block, ExpertsBlock) and block.stacks[0].staging else None
