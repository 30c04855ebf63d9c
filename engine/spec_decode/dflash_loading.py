"""Builds a `DFlashDrafter` from its own checkpoint, in the format and on the shard that the target has."""

from dataclasses import replace

from pagemill.engine.checkpoint.drafter import refuse_other_kinds, refuse_unused
from pagemill.engine.models.drafter_spec import DFlash2Spec, DrafterSpec
from pagemill.engine.models.layers import Block, Linear
from pagemill.engine.models.rotary import rotary_table
from pagemill.engine.spec_decode.dflash import Convolutions, DFlashDrafter
from pagemill.engine.weights.build import Builder
from pagemill.engine.weights.layout import Slice
from pagemill.kernels.weights import Convolution, Selector


def load_dflash(target: Builder, spec: DrafterSpec | None) -> DFlashDrafter:
    assert spec is not None
    config, width = spec.config, spec.config.hidden_size
    with target.weights.beside(spec.folder, config) as weights:
        refuse_other_kinds(spec.folder, weights.unused())
        rotary = rotary_table(config, len(target.rotary), target.rotary.device)
        builder = Builder(config, weights, target.kernels, target.dtype, rotary)
        # DFlash 2's own matrices are small, and `--quantization` leaves them alone.
        exact = Builder(config, weights.unquantised(), target.kernels, target.dtype, rotary)
        drafter = DFlashDrafter(
            spec=spec,
            fc=builder.linear({"fc": width}, len(spec.target_layer_ids) * width),
            context_norm=builder.norm("hidden_norm"),
            context_kv=_context_kv(builder),
            layers=_layers(builder, spec),
            norm=builder.norm("norm"),
            convolutions=_convolutions(exact, spec, spec.dflash2) if spec.dflash2 else [],
            selector=_selector(exact, spec.dflash2) if spec.dflash2 else None,
        )
        refuse_unused(spec.folder, weights.unused())
    target.matrices += builder.matrices + exact.matrices
    return drafter


def _layers(builder: Builder, spec: DrafterSpec) -> list[Block]:
    layers: list[Block] = []
    for index, causal in enumerate(spec.causal):
        block = builder.attention(f"layers.{index}", spec.config.attention, index)
        layers.append(replace(block, attention=replace(block.attention, causal=causal)))
        layers.append(builder.block(f"layers.{index}", spec.config.blocks[1], index))
    return layers


def _context_kv(builder: Builder) -> Linear:
    attention, width = builder.config.attention, builder.config.hidden_size
    layers = range(builder.config.attention_layers)
    modules = [f"layers.{index}.self_attn.{name}" for index in layers for name in ("k_proj", "v_proj")]
    own = Slice(builder.shard.rows(attention)["k_proj"], range(width))
    rows = dict.fromkeys(modules, attention.inputs["k_proj"])
    return builder.linear(rows, width, attention.qkv_bias, dict.fromkeys(modules, own))


def _convolutions(builder: Builder, spec: DrafterSpec, sizes: DFlash2Spec) -> list[Convolutions]:
    convolutions, width = [], spec.config.hidden_size
    for index in range(len(spec.sliding)):
        for module in (f"layers.{index}.attention_conv", f"layers.{index}.mlp_conv"):
            base = builder.weights.vector(f"{module}.base_kernel", (2, sizes.conv_taps, width))
            project = builder.linear({f"{module}.kernel_projection": spec.conv_offsets}, width)
            convolutions.append(Convolutions(project, Convolution(base[0], 0), Convolution(base[1], 1)))
    return convolutions


def _selector(builder: Builder, sizes: DFlash2Spec) -> tuple[Linear, Selector]:
    config, name = builder.config, "candidate_selector"
    shape = config.vocab_size, sizes.selector_rank
    codebooks = [builder.weights.table(f"{name}.{side}_codebook", shape) for side in ("predecessor", "successor")]
    builder.matrices += codebooks
    project = builder.linear({f"{name}.hidden_projection": sizes.selector_rank}, config.hidden_size)
    return project, Selector(codebooks[0].data, codebooks[1].data, sizes.selector_top_k)
