"""Describes a model as a list of blocks, without torch. Loading, sizing, the planner and the self-test read it."""

from dataclasses import dataclass
from typing import Any

from pagemill.engine.models.vision_spec import VisionSpec
from pagemill.kernels.sparsity import Sparsity

DRAFT_HEAD_BITS = 4  # Drafters read a copy of the output head that is quantised to this many bits.
QWEN_VOCABULARY = 248_320
# That vocabulary starts with English and code, and ends with the special tokens. These ids lie between them, and hold
# the other languages. A drafter reads their rows of the output head only while some sequence uses them.
RARE_TOKENS = range(96_256, 247_808)


@dataclass(frozen=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    head_dim: int
    # If this is true, `q_proj` also produces a gate for each head's output.
    gated: bool
    qk_norm: bool
    qkv_bias: bool
    out_bias: bool

    @property
    def inputs(self) -> dict[str, int]:
        """The output size of each input projection, by its name in a checkpoint."""
        kv = self.kv_heads * self.head_dim
        return {"q_proj": (2 if self.gated else 1) * self.intermediate_size, "k_proj": kv, "v_proj": kv}

    @property
    def intermediate_size(self) -> int:
        """The input size of the output projection."""
        return self.heads * self.head_dim


@dataclass(frozen=True)
class DeltaNetSpec:
    key_heads: int
    value_heads: int
    head_dim: int

    @property
    def inputs(self) -> dict[str, int]:
        qkv, heads = 2 * self.key_heads * self.head_dim + self.intermediate_size, self.value_heads
        return {"in_proj_qkv": qkv, "in_proj_z": self.intermediate_size, "in_proj_a": heads, "in_proj_b": heads}

    @property
    def intermediate_size(self) -> int:
        return self.value_heads * self.head_dim


@dataclass(frozen=True)
class MlpSpec:
    intermediate_size: int
    bias: bool

    @property
    def inputs(self) -> dict[str, int]:
        return {"gate_proj": self.intermediate_size, "up_proj": self.intermediate_size}


@dataclass(frozen=True)
class ExpertsSpec:
    """`inputs` and `intermediate_size` count only what one token uses: `top_k` routed experts and the shared one."""

    # This counts the routed experts only.
    count: int
    top_k: int
    routed_size: int
    shared_size: int

    @property
    def inputs(self) -> dict[str, int]:
        size = self.intermediate_size
        return {"gate": self.count, "shared_expert_gate": 1, "gate_proj": size, "up_proj": size}

    @property
    def intermediate_size(self) -> int:
        return self.top_k * self.routed_size + self.shared_size


BlockSpec = AttentionSpec | DeltaNetSpec | MlpSpec | ExpertsSpec


@dataclass(frozen=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    # Each layer has two blocks: attention or DeltaNet, and then an MLP. Blocks of one kind have equal specs.
    blocks: tuple[BlockSpec, ...]
    # These are the MTP head's blocks, if the family has one. An exported checkpoint may still lack the weights.
    mtp_blocks: tuple[BlockSpec, ...]
    tied_head: bool
    eps: float
    # An RMSNorm multiplies by this offset plus its stored weight.
    norm_offset: float
    max_positions: int
    rotary_dim: int
    # This holds `rope_type`, `rope_theta` and that type's parameters.
    rotary: dict[str, Any]
    quantization: dict[str, Any] | None = None
    # Startup sets this if the vision tower is to be loaded.
    vision: VisionSpec | None = None

    @property
    def attention(self) -> AttentionSpec:
        return next(block for block in self.blocks if isinstance(block, AttentionSpec))

    @property
    def deltanet(self) -> DeltaNetSpec:
        """The DeltaNet blocks' spec. It has zero heads if the model has no such block."""
        return next((block for block in self.blocks if isinstance(block, DeltaNetSpec)), DeltaNetSpec(0, 0, 0))

    @property
    def experts(self) -> ExpertsSpec | None:
        return next((block for block in self.blocks if isinstance(block, ExpertsSpec)), None)

    @property
    def intermediate_size(self) -> int:
        return self.blocks[1].intermediate_size

    @property
    def attention_layers(self) -> int:
        return self.blocks.count(self.attention)

    @property
    def recurrent_layers(self) -> int:
        return self.blocks.count(self.deltanet)

    @property
    def layer_parameters(self) -> int:
        """The number of matrix weights that every token uses, not counting the output head."""
        return self._parameters(self.blocks)

    @property
    def unchosen_parameters(self) -> int:
        """The number of weights in the experts that one token does not choose."""
        return self._unchosen(self.blocks)

    @property
    def sparsity(self) -> Sparsity:
        if not (experts := self.experts):
            return Sparsity()
        read = self.layer_parameters + self.vocab_size * self.hidden_size
        return Sparsity(experts.top_k / experts.count, self.unchosen_parameters / read)

    @property
    def mtp_parameters(self) -> int:
        blocks = self.mtp_blocks
        return self._parameters(blocks) + self._unchosen(blocks) + 2 * self.hidden_size**2 if blocks else 0

    def _unchosen(self, blocks: tuple[BlockSpec, ...]) -> int:
        mixtures = [block for block in blocks if isinstance(block, ExpertsSpec)]
        return 3 * self.hidden_size * sum((block.count - block.top_k) * block.routed_size for block in mixtures)

    def _parameters(self, blocks: tuple[BlockSpec, ...]) -> int:
        return self.hidden_size * sum(input_rows(block) + block.intermediate_size for block in blocks)


def input_rows(block: BlockSpec) -> int:
    return sum(block.inputs.values())
