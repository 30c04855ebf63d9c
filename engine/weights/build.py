"""From a checkpoint's tensors to a `Decoder`. The tensors' names are here, and the experts' in `experts.py`."""

from dataclasses import replace

import torch
from torch import Tensor

from pagemill.engine.models.decoder import Decoder
from pagemill.engine.models.layers import AttentionBlock, Block, DeltaNetBlock, ExpertsBlock, Linear, MlpBlock
from pagemill.engine.models.mtp import MtpHead
from pagemill.engine.models.spec import (
    DRAFT_HEAD_BITS,
    AttentionSpec,
    BlockSpec,
    DeltaNetSpec,
    ExpertsSpec,
    MlpSpec,
    ModelConfig,
)
from pagemill.engine.weights import Weights, quantize
from pagemill.engine.weights.experts import load_experts, load_router
from pagemill.kernels.interface import Kernels
from pagemill.kernels.layout import CONV_WIDTH
from pagemill.kernels.weights import Attention, DeltaNet, Matrix, Norm, Router


class Builder:
    def __init__(
        self, config: ModelConfig, weights: Weights, kernels: Kernels, dtype: torch.dtype, rotary: Tensor
    ) -> None:
        self.config, self.weights, self.kernels, self.rotary = config, weights, kernels, rotary
        self.dtype = kernels.activations(dtype)
        self.matrices: list[Matrix] = []

    def decoder(self, with_mtp: bool) -> Decoder:
        config = self.config
        # The largest matrix comes first, while there is most room for the work of copying it.
        (head,) = self.weights.matrices(
            {"embed_tokens" if config.tied_head else "lm_head": config.vocab_size}, config.width
        )
        copy = quantize(head, DRAFT_HEAD_BITS) if with_mtp and head.bits != DRAFT_HEAD_BITS else head
        draft_head = None if copy is head else self.packed(copy)
        head = self.packed(head)
        embedding = (
            head if config.tied_head else self.linear({"embed_tokens": config.vocab_size}, config.width).parts[0]
        )
        layers_from = len(self.matrices)
        blocks = [
            self.block(f"layers.{index // 2}", spec, config.blocks[:index].count(spec))
            for index, spec in enumerate(config.blocks)
        ]
        unchosen = sum(block.unchosen_bytes for block in blocks if isinstance(block, ExpertsBlock))
        step_bytes = sum(matrix.nbytes for matrix in self.matrices[layers_from:]) - unchosen + head.nbytes
        mtp = self.mtp(draft_head or head) if with_mtp else None
        return Decoder(
            config, embedding, blocks, self.norm("norm"), head, mtp, self.dtype, self.matrices, step_bytes, unchosen
        )

    def block(self, layer: str, spec: BlockSpec, index: int) -> Block:
        """`index` counts the earlier blocks of its kind, and so is its place in the pool."""
        match spec:
            case AttentionSpec():
                return self.attention(layer, spec, index)
            case DeltaNetSpec():
                return self.deltanet(layer, spec, index)
            case MlpSpec():
                return self.mlp(layer, spec)
            case ExpertsSpec():
                return self.experts(layer, spec)

    def attention(self, layer: str, spec: AttentionSpec, index: int, qkv: Linear | None = None) -> AttentionBlock:
        name = f"{layer}.self_attn"
        query_norm, key_norm = (self.norm(f"{name}.{x}_norm", spec.head_dim) if spec.qk_norm else None for x in "qk")
        return AttentionBlock(
            self.norm(f"{layer}.input_layernorm"),
            qkv or self.inputs(name, spec.inputs, spec.qkv_bias),
            Attention(index, spec.heads, spec.gated, query_norm, key_norm, self.rotary),
            self.linear({f"{name}.o_proj": self.config.width}, spec.inner, spec.out_bias),
        )

    def deltanet(self, layer: str, spec: DeltaNetSpec, index: int) -> DeltaNetBlock:
        name, vector, heads = f"{layer}.linear_attn", self.weights.vector, spec.value_heads
        deltanet = DeltaNet(
            index,
            conv=vector(f"{name}.conv1d.weight", (spec.inputs["in_proj_qkv"], 1, CONV_WIDTH))[:, 0].T.contiguous(),
            rate=-vector(f"{name}.A_log", (heads,)).exp(),
            dt_bias=vector(f"{name}.dt_bias", (heads,)),
            norm=Norm(vector(f"{name}.norm.weight", (spec.head_dim,)), self.config.eps),  # the one without the offset
        )
        return DeltaNetBlock(
            self.norm(f"{layer}.input_layernorm"),
            self.inputs(name, spec.inputs),
            deltanet,
            self.linear({f"{name}.out_proj": self.config.width}, spec.inner),
        )

    def mlp(self, layer: str, spec: MlpSpec) -> MlpBlock:
        return MlpBlock(
            self.norm(f"{layer}.post_attention_layernorm"),
            self.inputs(f"{layer}.mlp", spec.inputs, spec.bias),
            self.linear({f"{layer}.mlp.down_proj": self.config.width}, spec.inner, spec.bias),
        )

    def experts(self, layer: str, spec: ExpertsSpec) -> ExpertsBlock:
        where = self.weights, f"{layer}.mlp", spec, self.config.width
        stacks = tuple(
            replace(stack, gate_up=self.packed(stack.gate_up), down=self.packed(stack.down))
            for stack in load_experts(*where)
        )
        norm = self.norm(f"{layer}.post_attention_layernorm")
        return ExpertsBlock(Router(norm, self.packed(load_router(*where)), spec.top_k), stacks)

    def mtp(self, head: Matrix) -> MtpHead:
        layer, width, (spec, mlp) = "mtp.layers.0", self.config.width, self.config.mtp_blocks
        assert isinstance(spec, AttentionSpec)
        queries, kv = (
            self.inputs(f"{layer}.self_attn", {name: spec.inputs[name] for name in names}, spec.qkv_bias)
            for names in (["q_proj"], ["k_proj", "v_proj"])
        )
        block = self.attention(layer, spec, self.config.attention_layers, Linear(queries.parts + kv.parts))
        return MtpHead(
            input_norms=(self.norm("mtp.pre_fc_norm_embedding"), self.norm("mtp.pre_fc_norm_hidden")),
            fc=self.linear({"mtp.fc": width}, 2 * width),
            attention=replace(block, attention=replace(block.attention, first_position=1)),
            mlp=self.block(layer, mlp, 0),
            norm=self.norm("mtp.norm"),
            kv=kv,
            kv_only=replace(block.attention, heads=0),
            head=head,
        )

    def norm(self, name: str, width: int | None = None) -> Norm:
        weight = self.weights.vector(f"{name}.weight", (width or self.config.width,))
        return Norm(self.config.norm_offset + weight, self.config.eps)

    def inputs(self, module: str, rows: dict[str, int], bias: bool = False) -> Linear:
        return self.linear({f"{module}.{name}": count for name, count in rows.items()}, self.config.width, bias)

    def linear(self, rows: dict[str, int], columns: int, bias: bool = False) -> Linear:
        parts = self.weights.matrices(rows, columns, bias=self.dtype if bias else None)
        return Linear([self.packed(part) for part in parts])

    def packed(self, matrix: Matrix) -> Matrix:
        self.matrices.append(self.kernels.pack(matrix))
        return self.matrices[-1]
