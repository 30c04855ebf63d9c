"""What the collectives of a split model add to a step."""

from dataclasses import dataclass

from pagemill.engine.models.spec import ModelConfig


@dataclass(frozen=True)
class Link:
    name: str
    latency: float  # seconds for a collective of any size
    bandwidth: float  # bytes a second, each way

    def seconds(self, config: ModelConfig, ranks: int, tokens: float, samples: float) -> float:
        """In 16 bits, round a ring: an all-reduce for the embedding and for each block, and the logits gathered."""
        if ranks == 1:
            return 0
        sums = 1 + len(config.blocks)
        sent = 2 * (2 * sums * tokens * config.hidden_size + samples * config.vocab_size) * (ranks - 1) / ranks
        return (sums + 2) * self.latency + sent / self.bandwidth


# Assumed. `pagemill check --tensor-parallel-size N` measures a machine's own.
NVLINK = Link("NVLink", 15e-6, 200e9)
PCIE = Link("PCIe", 25e-6, 12e9)
LOOPBACK = Link("loopback", 200e-6, 1e9)


def link_of(name: str, is_gpu: bool) -> Link:
    return LOOPBACK if not is_gpu else NVLINK if any(card in name for card in ("A100", "H100", "H200")) else PCIE
