"""The sizes of a model's parts, from its config or from its checkpoint. It imports no torch."""

import json
import math
import re
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from pagemill.engine.models.shard import Shard
from pagemill.engine.models.spec import BlockSpec, ExpertsSpec, MlpSpec, ModelConfig, input_rows
from pagemill.engine.models.vision_spec import VisionSpec

# These are the bytes per weight. The integer formats add a 16-bit scale for each group of 32.
BYTES_PER_WEIGHT = {None: 2, "fp8": 1, "int8": 1 + 2 / 32, "int4": 0.5 + 2 / 32}
MTP_LAYER = "mtp.layers.0"
ROUTED_EXPERTS = re.compile(r"(.*)\.mlp\.experts\.")


class Precision(NamedTuple):
    """The bytes per weight of each part of a model."""

    mixers: float
    mlps: float
    embedding: float
    head: float
    mtp: float

    @classmethod
    def of(cls, quantization: str | None, item_bytes: int = 2) -> "Precision":
        """Describes what `--quantization` makes of a 16-bit checkpoint. FP8 spares the embedding and the head."""
        each = BYTES_PER_WEIGHT[quantization] if quantization else item_bytes
        vocabulary = item_bytes if quantization == "fp8" else each
        return cls(each, each, vocabulary, vocabulary, each)


@dataclass(frozen=True)
class WeightSizes:
    """The bytes of one rank's weights, once they are loaded."""

    # This is all of the decoder's layers, apart from their routed experts.
    layers: int
    head: int
    embedding: int  # This is 0 if the embedding is tied to the head.
    # This is the MTP head apart from its routed experts, or 0 if there is none.
    mtp: int
    # These are the routed experts, by the name of their layer. The MTP head's layer is among them.
    experts: dict[str, int]
    tower: int = 0

    @property
    def decoder_experts(self) -> int:
        return sum(self.experts.values()) - self.experts.get(MTP_LAYER, 0)

    @property
    def total(self) -> int:
        return self.layers + self.head + self.embedding + self.mtp + sum(self.experts.values()) + self.tower

    def loaded(self, with_mtp: bool, vision: VisionSpec | None, item_bytes: int) -> "WeightSizes":
        """Leaves out the MTP head unless it is used, and adds the vision tower if there is one."""
        sizes = replace(self, tower=item_bytes * sum(map(math.prod, vision.shapes.values())) if vision else 0)
        if with_mtp:
            return sizes
        return replace(sizes, mtp=0, experts={name: size for name, size in self.experts.items() if name != MTP_LAYER})


def stored_format(settings: dict[str, Any]) -> str:
    """Returns the key of `BYTES_PER_WEIGHT` that is nearest to a checkpoint's `quantization_config`."""
    text = json.dumps(settings)
    if settings.get("quant_method") == "fp8" or '"type": "float"' in text:
        return "fp8"
    return "int8" if re.findall(r'"(?:num_)?bits": (\d+)', text)[:1] == ["8"] else "int4"


def predicted_sizes(whole: ModelConfig, precision: Precision, ranks: int = 1) -> WeightSizes:
    """Computes the sizes from the config alone."""
    config = Shard(0, ranks).config(whole)
    width, vocabulary = config.hidden_size, config.vocab_size * config.hidden_size // ranks

    def unrouted(blocks: tuple[BlockSpec, ...], mixers: float, mlps: float) -> int:
        total = 0.0
        for block in blocks:
            if isinstance(block, ExpertsSpec):
                total += 3 * block.shared_size * mlps + 2 * (block.count + 1)  # The router stays in 16 bits.
            else:
                total += (input_rows(block) + block.intermediate_size) * (
                    mlps if isinstance(block, MlpSpec) else mixers
                )
        return int(width * total)

    experts, mtp = {}, 0
    if spec := config.experts:
        routed = 3 * spec.count * spec.routed_size * width
        experts = {f"layers.{index}": int(routed * precision.mlps) for index in range(len(config.blocks) // 2)}
    if config.mtp_blocks and precision.mtp:
        mtp = unrouted(config.mtp_blocks, precision.mtp, precision.mtp) + int(2 * width**2 * precision.mtp)
        if spec:
            experts[MTP_LAYER] = int(routed * precision.mtp)
    layers = unrouted(config.blocks, precision.mixers, precision.mlps)
    embedding = 0 if config.tied_head else int(vocabulary * precision.embedding)
    return WeightSizes(layers, int(vocabulary * precision.head), embedding, mtp, experts)


def stored_sizes(tensor_bytes: dict[str, int], tied_head: bool, ranks: int) -> WeightSizes:
    """Adds up a checkpoint's tensors, whatever their format."""
    parts, experts = Counter[str](), Counter[str]()
    for name, size in tensor_bytes.items():
        if match := ROUTED_EXPERTS.match(name):
            experts[match[1]] += size // ranks
        else:
            parts[name.partition(".")[0]] += size // ranks
    head, embedding, mtp = (parts.pop(name, 0) for name in ("lm_head", "embed_tokens", "mtp"))
    if tied_head:
        head, embedding = head + embedding, 0
    in_order = sorted(experts, key=lambda name: (len(name), name))
    return WeightSizes(parts.total(), head, embedding, mtp, {name: experts[name] for name in in_order})
