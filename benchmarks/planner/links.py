"""Predicts the time that tensor parallelism's collectives add to a step."""

from dataclasses import dataclass

from pagemill.engine.models.spec import ModelConfig


@dataclass(frozen=True)
class Link:
    name: str
    # A collective of any size takes at least this many seconds.
    latency: float
    # The link carries this many bytes per second in each direction.
    bandwidth: float

    def seconds(self, config: ModelConfig, ranks: int, tokens: float, samples: float) -> float:
        """Counts a 16-bit ring all-reduce for the embedding and for each block, and an all-gather of the logits."""
        if ranks == 1:
            return 0
        sums = 1 + len(config.blocks)
        sent = 2 * (2 * sums * tokens * config.hidden_size + samples * config.vocab_size) * (ranks - 1) / ranks
        return (sums + 2) * self.latency + sent / self.bandwidth


# These figures are assumptions. `pagemill check --tensor-parallel-size N` measures a machine's own.
NVLINK = Link("NVLink", 15e-6, 200e9)
PCIE = Link("PCIe", 25e-6, 12e9)
LOOPBACK = Link("loopback", 200e-6, 1e9)


def link_of(name: str, is_gpu: bool) -> Link:
    if not is_gpu:
        return LOOPBACK
    return NVLINK if any(card in name for card in ("A100", "H100", "H200")) else PCIE
