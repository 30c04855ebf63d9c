"""Chooses the parts of a model that go to host memory. It imports no torch, so the planner can use it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from pagemill.engine.models.sizes import MTP_LAYER, WeightSizes

# Experts are copied to this many staging buffers on the GPU in turn: one is read while the other is filled.
STAGING_BUFFERS = 2


@dataclass(frozen=True)
class Placement:
    """The parts of a model that are in host memory."""

    embedding: bool = False
    tower: bool = False
    # These layers have their routed experts there.
    layers: tuple[str, ...] = ()
    nbytes: int = 0

    @property
    def decoder_layers(self) -> list[str]:
        return [name for name in self.layers if name != MTP_LAYER]

    def expert_bytes(self, sizes: WeightSizes) -> int:
        return sum(sizes.experts[name] for name in self.decoder_layers)

    def device_bytes(self, sizes: WeightSizes) -> int:
        """Returns what the weights still take on the GPU, with the staging buffers."""
        staged = [sizes.experts[name] for name in self.decoder_layers]
        return sizes.total - self.nbytes + min(len(staged), STAGING_BUFFERS) * max(staged, default=0)

    def __str__(self) -> str:
        parts = {
            "the embedding": self.embedding,
            "the vision tower": self.tower,
            "the MTP head's experts": MTP_LAYER in self.layers,
            f"the routed experts of {len(self.decoder_layers)} layers": self.decoder_layers,
        }
        return " and ".join(", ".join(name for name, placed in parts.items() if placed).rsplit(", ", 1))


def placements(sizes: WeightSizes) -> Iterator[Placement]:
    """Yields ever larger placements, starting with the parts of which a step reads least.

    The last layers go first, so that a prefill can copy their experts while the earlier layers run.
    """
    placement = Placement()
    if sizes.embedding:
        placement = Placement(embedding=True, nbytes=sizes.embedding)
        yield placement
    if sizes.tower:
        placement = replace(placement, tower=True, nbytes=placement.nbytes + sizes.tower)
        yield placement
    for name, size in reversed(sizes.experts.items()):
        placement = replace(placement, layers=(*placement.layers, name), nbytes=placement.nbytes + size)
        yield placement


def placement_for(sizes: WeightSizes, gib: float | None) -> Placement:
    """Returns the smallest placement of at least `gib` GiB, as `--cpu-offload-gb` asks, or else the largest."""
    chosen = Placement()
    for placement in placements(sizes):
        if chosen.nbytes / 2**30 >= (gib or 0):
            break
        chosen = placement
    return chosen
