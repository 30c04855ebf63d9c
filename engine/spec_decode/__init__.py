"""Speculative decoding. This module says where drafts come from, and needs no torch. `drafter.py` runs them."""

from typing import NamedTuple

from pagemill.engine.checkpoint.drafter import check_fit, read_drafter
from pagemill.engine.errors import StartupError
from pagemill.engine.models.drafter_spec import DrafterSpec
from pagemill.engine.models.spec import RARE_TOKENS, ModelConfig
from pagemill.engine.options import EngineOptions
from pagemill.scheduler.plan import NGRAM, DraftSource, Row

# By default the MTP head and n-grams make this many drafts. `auto` may make more, if the pool has room for them.
FEW_DRAFTS, AUTO_DRAFTS = 3, 7
BLOCK_DRAFTS = 15  # By default a block drafter fills its block, up to this many drafts.
RECENT_TOKENS = 64  # The draft head skips RARE_TOKENS unless a sequence has one among this many latest tokens.


class DraftConfig(NamedTuple):
    # The scheduler drafts n-grams by itself. Any other source is a key of `drafter.DRAFTERS`. The main one is first.
    sources: tuple[DraftSource, ...] = ()
    # The MTP head has this many layers of KV in the pool.
    kv_layers: int = 0
    hidden_size: int = 0  # Each sequence keeps its last hidden state, of this size, for the MTP head.
    block_drafter: DrafterSpec | None = None

    @property
    def method(self) -> str:
        return self.sources[0].name if self.sources else "off"

    @property
    def max_drafts(self) -> int:
        return max((source.max_drafts for source in self.sources), default=0)


def uses_rare_tokens(rows: list[Row]) -> bool:
    """Returns whether a row that wants a drafter's drafts has recently had one of the vocabulary's RARE_TOKENS."""
    recent = (row.sequence.tokens[-RECENT_TOKENS:] for row in rows if row.count > 1 and not row.ngram_drafts)
    return any(token in RARE_TOKENS for tokens in recent if max(tokens) >= RARE_TOKENS.start for token in tokens)


def choose_drafts(options: EngineOptions, config: ModelConfig, has_mtp: bool) -> DraftConfig:
    """`auto` gets every source that there is, and the scheduler chooses among them in each step."""
    method = options.speculation
    most = options.num_speculative_tokens or (AUTO_DRAFTS if method == "auto" else FEW_DRAFTS)
    if method == "mtp" and not has_mtp:
        raise StartupError("The checkpoint has no MTP head (mtp.* tensors). Use --speculation auto or ngram.")
    with_mtp = has_mtp and method in ("auto", "mtp")
    sources, block_drafter = [], _block_drafter(options, config)
    if block_drafter:
        drafts = min(options.num_speculative_tokens or BLOCK_DRAFTS, block_drafter.block_size - 1)
        sources.append(DraftSource("dflash", drafts, whole_block=True))
    if with_mtp:
        sources.append(DraftSource("mtp", most))
    if method in ("auto", NGRAM):
        sources.append(DraftSource(NGRAM, max([most, *(source.max_drafts for source in sources)])))
    return DraftConfig(tuple(sources), int(with_mtp), config.hidden_size if with_mtp else 0, block_drafter)


def _block_drafter(options: EngineOptions, config: ModelConfig) -> DrafterSpec | None:
    if options.speculation == "dflash" and not options.draft_model:
        raise StartupError("--speculation dflash needs a drafter. Name its folder or hub name with --draft-model.")
    if options.speculation not in ("auto", "dflash") or not options.draft_model:
        return None
    spec = read_drafter(options.draft_model)
    check_fit(spec, config, options.tensor_parallel_size)
    return spec
