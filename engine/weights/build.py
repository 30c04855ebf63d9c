"""From a checkpoint's tensors to a `Decoder`. Every tensor name that the engine knows is here."""

from dataclasses import replace

import torch
from torch import Tensor

from pagemill.engine.checkpoint.config import ModelConfig
from pagemill.engine.models.decoder import Decoder
from pagemill.engine.models.layers import AttentionBlock, Block, DeltaNetBlock, Linear, MlpBlock
from pagemill.engine.models.mtp import MtpHead
from pagemill.engine.start.sizing import DRAFT_HEAD_BITS
from pagemill.engine.weights import Weights, quantize
from pagemill.kernels.interface import Kernels
from pagemill.kernels.weights import Attention, DeltaNet, Matrix, Norm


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
        blocks: list[Block] = []
        layers_from = len(self.matrices)
        for index, recurrent in enumerate(config.recurrent):
            name, alike_before = f"layers.{index}", config.recurrent[:index].count(recurrent)
            blocks.append(self.deltanet(name, alike_before) if recurrent else self.attention(name, alike_before))
            blocks.append(self.mlp(name))
        step_bytes = sum(matrix.nbytes for matrix in self.matrices[layers_from:]) + head.nbytes
        mtp = self.mtp(draft_head or head) if with_mtp else None
        return Decoder(embedding, blocks, self.norm("norm"), head, mtp, self.dtype, self.matrices, step_bytes)

    def attention(self, layer: str, index: int, qkv: Linear | None = None) -> AttentionBlock:
        config, name = self.config, f"{layer}.self_attn"
        normed = config.family in ("qwen3", "qwen3_5")
        query_norm, key_norm = (self.norm(f"{name}.{x}_norm", config.head_dim) if normed else None for x in "qk")
        return AttentionBlock(
            self.norm(f"{layer}.input_layernorm"),
            qkv or self.projections(name, "qkv"),
            Attention(index, config.heads, config.hybrid, query_norm, key_norm, self.rotary),
            self.linear({f"{name}.o_proj": config.width}, config.heads * config.head_dim, config.out_bias),
        )

    def projections(self, name: str, which: str) -> Linear:
        config = self.config
        heads = {"q": config.heads * (2 if config.hybrid else 1), "k": config.kv_heads, "v": config.kv_heads}
        return self.linear(
            {f"{name}.{x}_proj": heads[x] * config.head_dim for x in which}, config.width, config.qkv_bias
        )

    def deltanet(self, layer: str, index: int) -> DeltaNetBlock:
        config, name, vector = self.config, f"{layer}.linear_attn", self.weights.vector
        heads, values = config.value_heads, config.value_heads * config.state_dim
        channels = 2 * config.key_heads * config.state_dim + values
        rows = {"qkv": channels, "z": values, "a": heads, "b": heads}
        deltanet = DeltaNet(
            index,
            conv=vector(f"{name}.conv1d.weight", (channels, 1, config.conv_width))[:, 0].T.contiguous(),
            rate=-vector(f"{name}.A_log", (heads,)).exp(),
            dt_bias=vector(f"{name}.dt_bias", (heads,)),
            norm=Norm(vector(f"{name}.norm.weight", (config.state_dim,)), config.eps),  # the one norm without the 1
        )
        return DeltaNetBlock(
            self.norm(f"{layer}.input_layernorm"),
            self.linear({f"{name}.in_proj_{part}": count for part, count in rows.items()}, config.width),
            deltanet,
            self.linear({f"{name}.out_proj": config.width}, values),
        )

    def mlp(self, layer: str) -> MlpBlock:
        width, inner, bias = self.config.width, self.config.mlp_width, self.config.mlp_bias
        return MlpBlock(
            self.norm(f"{layer}.post_attention_layernorm"),
            self.linear({f"{layer}.mlp.gate_proj": inner, f"{layer}.mlp.up_proj": inner}, width, bias),
            self.linear({f"{layer}.mlp.down_proj": width}, inner, bias),
        )

    def mtp(self, head: Matrix) -> MtpHead:
        layer, width = "mtp.layers.0", self.config.width
        queries, kv = (self.projections(f"{layer}.self_attn", which) for which in ("q", "kv"))
        block = self.attention(layer, self.config.attention_layers, Linear(queries.parts + kv.parts))
        return MtpHead(
            input_norms=(self.norm("mtp.pre_fc_norm_embedding"), self.norm("mtp.pre_fc_norm_hidden")),
            fc=self.linear({"mtp.fc": width}, 2 * width),
            attention=replace(block, attention=replace(block.attention, first_position=1)),
            mlp=self.mlp(layer),
            norm=self.norm("mtp.norm"),
            kv=kv,
            kv_only=replace(block.attention, heads=0),
            head=head,
        )

    def norm(self, name: str, width: int | None = None) -> Norm:
        weight = self.weights.vector(f"{name}.weight", (width or self.config.width,))
        return Norm(1 + weight if self.config.hybrid else weight, self.config.eps)

    def linear(self, rows: dict[str, int], columns: int, bias: bool = False) -> Linear:
        parts = self.weights.matrices(rows, columns, bias=self.dtype if bias else None)
        return Linear([self.packed(part) for part in parts])

    def packed(self, matrix: Matrix) -> Matrix:
        self.matrices.append(self.kernels.pack(matrix))
        return self.matrices[-1]
