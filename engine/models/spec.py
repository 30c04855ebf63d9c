"""A model as a list of blocks, without torch. Building, sizing, the planner and the self-test all read this."""

from dataclasses import dataclass
from typing import Any

from pagemill.engine.models.vision_spec import VisionSpec
from pagemill.kernels.sparsity import Sparsity

DRAFT_HEAD_BITS = 4  # of the copy of the output head that the MTP head drafts through


@dataclass(frozen=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    head_dim: int
    gated: bool  # `q_proj` also gives a gate for each head's output
    qk_norm: bool
    qkv_bias: bool
    out_bias: bool

    @property
    def inputs(self) -> dict[str, int]:
        """The rows of each projection of the residual stream, by its name in a checkpoint."""
        kv = self.kv_heads * self.head_dim
        return {"q_proj": (1 + self.gated) * self.intermediate_size, "k_proj": kv, "v_proj": kv}

    @property
    def intermediate_size(self) -> int:
        """The columns of the projection back into the stream."""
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
    """`inputs` and `intermediate_size` count what one token goes through: `top_k` of the routed experts, and the shared one."""

    count: int  # of routed experts
    top_k: int
    routed_size: int
    shared_size: int

    @property
    def inputs(self) -> dict[str, int]:
        return {
            "gate": self.count,
            "shared_expert_gate": 1,
            "gate_proj": self.intermediate_size,
            "up_proj": self.intermediate_size,
        }

    @property
    def intermediate_size(self) -> int:
        return self.top_k * self.routed_size + self.shared_size


BlockSpec = AttentionSpec | DeltaNetSpec | MlpSpec | ExpertsSpec


@dataclass(frozen=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int  # of the residual stream
    blocks: tuple[BlockSpec, ...]  # two for each layer: a mixer of tokens, and then an MLP. Those of one kind are equal
    mtp_blocks: tuple[BlockSpec, ...]  # of the MTP head, if the family has one; an export may still lack it
    tied_head: bool
    eps: float
    norm_offset: float  # norms scale by this plus their weight
    max_positions: int
    rotary_dim: int
    rotary: dict[str, Any]  # `rope_type`, `rope_theta`, and what that type needs
    quantization: dict[str, Any] | None = None
    vision: VisionSpec | None = None  # set at start, if the tower is to be loaded

    @property
    def attention(self) -> AttentionSpec:
        return next(block for block in self.blocks if isinstance(block, AttentionSpec))

    @property
    def deltanet(self) -> DeltaNetSpec:
        """One without heads, in a model that has no such block."""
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
        """The weights in the matrices that every token goes through, the head aside."""
        return self._parameters(self.blocks)

    @property
    def unchosen_parameters(self) -> int:
        """The weights of the experts that one token passes by."""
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
