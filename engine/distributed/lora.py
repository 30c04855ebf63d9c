"""LoRA over several ranks. Rank 0 reads each adapter, and sends every worker its shard when it gets a slot."""

from typing import NamedTuple

import torch

from pagemill.engine.distributed.workers import Workers
from pagemill.engine.lora.slots import ADAPTABLE, Factors, SlotStore, targets_of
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
        self.targets = targets_of(config)
        self.slots, self.rank, self.dtype, self.device = own.slots, own.rank, own.dtype, own.device
        self._own, self._config, self._workers = own, config, workers
        # No single rank holds a whole adapter, so a host copy of the one in each slot is kept here.
        self._whole: dict[int, Factors] = {}

    def put(self, slot: int, factors: Factors) -> None:
        size = self._workers.group.shard.size
        for rank in range(1, size):
            self._workers.send(Put(slot, shard_of(factors, self._config, Shard(rank, size))), rank)
        self._own.put(slot, shard_of(factors, self._config, Shard(0, size)))
        self._whole[slot] = factors

    def get(self, slot: int) -> Factors:
        return self._whole[slot]


def shard_of(factors: Factors, config: ModelConfig, shard: Shard) -> Factors:
    """Splits B for a projection that is split by rows, and A for one split by columns, so LoRA adds no collective."""
    own = []
    for (a, b), target in zip(factors, targets_of(config), strict=True):
        spec = config.blocks[target.block]
        assert not isinstance(spec, ExpertsSpec)
        if target.field == ADAPTABLE[type(spec)][2]:
            parts = zip(b.T.split(list(spec.inputs.values())), shard.rows(spec).values())
            own.append((a, torch.cat([rows_of(*part) for part in parts]).T))
        else:
            own.append((rows_of(a.T, [shard.of(spec.intermediate_size)]).T, b))
    return own
