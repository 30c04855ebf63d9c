"""Speculative decoding. This module says where drafts come from, and needs no torch. `drafter.py` runs them."""

from typing import NamedTuple

from pagemill.engine.errors import StartupError
from pagemill.engine.models.spec import ModelConfig
from pagemill.engine.options import EngineOptions
from pagemill.scheduler.plan import NGRAM, DraftSource, Row

# Qwen3.5's vocabulary starts with English and code, and ends with the special tokens. These ids lie between them, and
# hold the other languages. A drafter reads their rows of the output head only while some sequence uses them.
RARE_TOKENS = range(96_256, 247_808)
QWEN_VOCABULARY = 248_320
RECENT_TOKENS = 64  # A sequence uses the rare tokens if one is among this many of its latest.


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


def has_rare_tokens(head_rows: int) -> bool:
    return head_rows == QWEN_VOCABULARY


def uses_rare_tokens(rows: list[Row]) -> bool:
    recent = (row.sequence.tokens[-RECENT_TOKENS:] for row in rows if row.count > 1 and not row.ngram_drafts)
    return any(token in RARE_TOKENS for tokens in recent if max(tokens) >= RARE_TOKENS.start for token in tokens)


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
