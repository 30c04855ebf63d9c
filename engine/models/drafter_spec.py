"""Describes a block drafter, without torch. DFlash is a small Qwen3 stack, and DFlash 2 adds to it."""

from dataclasses import dataclass
from typing import NamedTuple

from pagemill.engine.models.shard import Shard
from pagemill.engine.models.spec import ModelConfig
from pagemill.kernels.layout import DraftKv


class DFlash2Spec(NamedTuple):
    conv_taps: int
    conv_group: int  # This many consecutive channels share a token's offsets to a convolution's weights.
    selector_rank: int
    selector_top_k: int


@dataclass(frozen=True)
class DrafterSpec:
    folder: str
    # This describes the drafter's own layers. It uses the target's embedding and output head.
    config: ModelConfig
    # The drafter reads the target's residual after each of these layers, which are counted from 0.
    target_layer_ids: tuple[int, ...]
    target_depth: int | None  # This is the number of layers of the target that it was trained for.
    block_size: int
    mask_token: int
    window: int
    # These two have an entry for each layer.
    sliding: tuple[bool, ...]
    causal: tuple[bool, ...]
    dflash2: DFlash2Spec | None

    def kv(self, ranks: int, max_length: int) -> DraftKv:
        """Returns the shape of one rank's KV. No window is longer than the longest sequence."""
        attention, sliding = Shard(0, ranks).config(self.config).attention, sum(self.sliding)
        window = min(self.window, max_length)
        return DraftKv(attention.kv_heads, attention.head_dim, len(self.sliding) - sliding, sliding, window)

    @property
    def conv_offsets(self) -> int:
        """The number of offsets that a token has for the two convolutions around one block."""
        return 2 * self.dflash2.conv_taps * self.config.hidden_size // self.dflash2.conv_group if self.dflash2 else 0

    def weight_bytes(self, each: float, ranks: int) -> int:
        """Returns one rank's bytes of weights, at `each` bytes a weight. DFlash 2's additions stay in 16 bits."""
        own, width = Shard(0, ranks).config(self.config), self.config.hidden_size
        # The projections to keys and values are held twice: in their layers, and stacked for the context.
        context = len(self.target_layer_ids) * width + 2 * own.attention_layers * own.attention.inputs["k_proj"]
        added = len(own.blocks) * self.conv_offsets * width
        if self.dflash2:
            added += self.dflash2.selector_rank * (2 * own.vocab_size + width)
        return int((own.layer_parameters + context * width) * each) + 2 * added
