"""Speculative decoding. This module says where drafts come from, and needs no torch. `drafter.py` runs them."""

from typing import NamedTuple

from pagemill.engine.errors import StartupError
from pagemill.engine.models.spec import ModelConfig
from pagemill.engine.options import EngineOptions
from pagemill.scheduler.plan import NGRAM, DraftSource


class DraftConfig(NamedTuple):
    # The scheduler drafts n-grams by itself. Any other source is a key of `drafter.DRAFTERS`. The main one is first.
    sources: tuple[DraftSource, ...] = ()
    # The MTP head has this many layers of KV in the pool.
    kv_layers: int = 0
    hidden_size: int = 0  # Each sequence keeps its last hidden state, of this size, for the MTP head.

    @property
    def method(self) -> str:
        return self.sources[0].name if self.sources else "off"

    @property
    def max_drafts(self) -> int:
        return max((source.max_drafts for source in self.sources), default=0)


def choose_drafts(options: EngineOptions, config: ModelConfig, has_mtp: bool) -> DraftConfig:
    """`auto` gets every source that there is, and the scheduler chooses among them in each step."""
    method, most = options.speculation, options.num_speculative_tokens
    if method == "mtp" and not has_mtp:
        raise StartupError("The checkpoint has no MTP head (mtp.* tensors). Use --speculation auto or ngram.")
    with_mtp = has_mtp and method in ("auto", "mtp")
    sources = []
    if with_mtp:
        sources.append(DraftSource("mtp", most))
    if method in ("auto", NGRAM):
        sources.append(DraftSource(NGRAM, most))
    return DraftConfig(tuple(sources), kv_layers=int(with_mtp), hidden_size=config.hidden_size if with_mtp else 0)
