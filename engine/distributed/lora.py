"""LoRA over several ranks. Rank 0 reads each adapter, and sends every worker its shard when it gets a slot."""

from typing import NamedTuple

import torch

from pagemill.engine.distributed.workers import Workers
from pagemill.engine.lora.slots import Factors, SlotStore
from pagemill.engine.lora.targets import Target, targets_of
from pagemill.engine.models.shard import Shard
from pagemill.engine.models.spec import ExpertsSpec, ModelConfig
from pagemill.engine.weights.layout import rows_of


class Put(NamedTuple):
    """Tells a worker to fill a slot. Messages are handled in order, so it is filled before a step uses it."""

    slot: int
    factors: Factors


class ShardedLoraSlots:
    """Presents every rank's LoRA slots as those of the whole model."""

    def __init__(self, own: SlotStore, config: ModelConfig, workers: Workers) -> None:
        self.targets = targets_of(config, {target.extra for target in own.targets if target.extra})
        self.slots, self.rank, self.dtype, self.device = own.slots, own.rank, own.dtype, own.device
        self._own, self._config, self._workers = own, config, workers
        # No single rank holds a whole adapter, so a host copy of the one in each slot is kept here.
        self._whole: dict[int, Factors] = {}

    def put(self, slot: int, factors: Factors) -> None:
        size = self._workers.group.shard.size
        for rank in range(1, size):
            self._workers.send(Put(slot, shard_of(factors, self.targets, self._config, Shard(rank, size))), rank)
        self._own.put(slot, shard_of(factors, self.targets, self._config, Shard(0, size)))
        self._whole[slot] = factors

    def get(self, slot: int) -> Factors:
        return self._whole[slot]


def shard_of(factors: Factors, targets: list[Target], config: ModelConfig, shard: Shard) -> Factors:
    """Splits B for a projection that is split by rows, and A for one split by columns, so LoRA adds no collective."""
    own = []
    for (a, b), target in zip(factors, targets, strict=True):
        spec = None if target.block is None else config.blocks[target.block]
        if target.field in ("gate", "embedding"):
            own.append((a, b))
        elif target.field in ("out", "down"):
            own.append((rows_of(a.T, [shard.of(target.columns)]).T, b))
        else:
            sizes = list(target.modules.values())
            if spec is None or isinstance(spec, ExpertsSpec):
                runs = [[shard.of(size)] for size in sizes]
            else:
                runs = list(shard.rows(spec).values())
            own.append((a, torch.cat([rows_of(*part) for part in zip(b.T.split(sizes), runs)]).T))
    return own
