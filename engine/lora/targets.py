"""Lists the projections that have LoRA slots.

The usual targets are the projections of attention, DeltaNet and a dense MLP. The *extra* ones are the shared expert,
its gate, the embedding and the output head. They cost launches that the base model does not have, so they get slots
only if an adapter may need them, and run only in steps where one does.
"""

from collections.abc import Collection
from typing import NamedTuple

from pagemill.engine.models.shard import WHOLE, Shard
from pagemill.engine.models.spec import AttentionSpec, DeltaNetSpec, ExpertsSpec, MlpSpec, ModelConfig

# For each kind of block, this gives its module's and its output projection's names in a checkpoint, and then the
# block's fields for its input and output projections.
ADAPTABLE = {
    AttentionSpec: ("self_attn", "o_proj", "qkv", "out"),
    DeltaNetSpec: ("linear_attn", "out_proj", "project", "out"),
    MlpSpec: ("mlp", "down_proj", "gate_up", "down"),
}
# These are the kinds of extra targets, by their modules' names.
EXTRAS = ("shared_expert", "shared_expert_gate", "embed_tokens", "lm_head")


class Target(NamedTuple):
    """Modules that share an input, and that adapters may change."""

    block: int | None  # This is None for the embedding and the head.
    field: str
    # This maps each module's name in a checkpoint to its number of rows.
    modules: dict[str, int]
    columns: int
    extra: str | None = None  # An extra target has its entry of EXTRAS here.


def targets_of(whole: ModelConfig, extras: Collection[str] = (), shard: Shard = WHOLE) -> list[Target]:
    """Returns the usual targets and the given kinds of extra ones, with the sizes of one rank's shard."""
    config, width = shard.config(whole), whole.hidden_size
    targets = []
    for index, spec in enumerate(config.blocks):
        if isinstance(spec, ExpertsSpec):
            name, size = f"layers.{index // 2}.mlp.shared_expert", spec.shared_size
            inputs = {f"{name}.gate_proj": size, f"{name}.up_proj": size}
            targets.append(Target(index, "gate_up", inputs, width, "shared_expert"))
            targets.append(Target(index, "down", {f"{name}.down_proj": width}, size, "shared_expert"))
            targets.append(Target(index, "gate", {f"{name}_gate": 1}, width, "shared_expert_gate"))
        else:
            module, output, input_field, output_field = ADAPTABLE[type(spec)]
            name = f"layers.{index // 2}.{module}"
            inputs = {f"{name}.{projection}": rows for projection, rows in spec.inputs.items()}
            targets.append(Target(index, input_field, inputs, width))
            targets.append(Target(index, output_field, {f"{name}.{output}": width}, spec.intermediate_size))
    # The embedding counts as a projection of a one-hot vector. Every rank has all of its update.
    targets.append(Target(None, "embedding", {"embed_tokens": width}, config.vocab_size, "embed_tokens"))
    targets.append(Target(None, "head", {"lm_head": config.vocab_size // shard.size}, width, "lm_head"))
    # A new weight for the shared expert is applied where that expert is computed with its own update.
    wanted = {None, *extras, "shared_expert"} if "shared_expert_gate" in extras else {None, *extras}
    return [target for target in targets if target.extra in wanted]
