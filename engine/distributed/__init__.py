"""Tensor parallelism. Rank 0 is the engine's own process, and each other rank is a worker that runs the same steps."""

from pagemill.engine.distributed.executor import start_ranks

__all__ = ["start_ranks"]
