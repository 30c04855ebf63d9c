"""The output head as drafters read it: an int4 copy, whose largest logits are recomputed with the model's own head."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pagemill.engine.models.decoder import Decoder
from pagemill.engine.models.spec import DRAFT_HEAD_BITS, QWEN_VOCABULARY, RARE_TOKENS
from pagemill.engine.weights import quantize
from pagemill.engine.weights.build import Builder
from pagemill.engine.weights.layout import rows_of
from pagemill.kernels.interface import Kernels
from pagemill.kernels.weights import Matrix, MatrixFormat

# With more tokens than this, the output head's GEMM is compute-bound, and its int4 copy is the slower of the two.
INT4_HEAD_TOKENS = 64


@dataclass(frozen=True)
class DraftHead:
    """The copy is split in two, so that a step can skip the rows of RARE_TOKENS, the tokens of other languages."""

    # These are the rows outside RARE_TOKENS. It is None for any vocabulary but Qwen3.5's, and with tensor parallelism.
    likely: Matrix | None = None
    # These are the rows that `likely` lacks. It is None if the model's own head has 4 bits, since a copy gains nothing.
    rest: Matrix | None = None

    @property
    def matrices(self) -> list[Matrix]:
        return [matrix for matrix in (self.likely, self.rest) if matrix]

    def can_skip(self, tokens: int) -> bool:
        """Whether `skip_rare` has any effect on a pass of this many tokens."""
        return self.likely is not None and tokens <= INT4_HEAD_TOKENS

    def logits(self, model: Decoder, kernels: Kernels, skip_rare: bool, hidden: Tensor) -> Tensor:
        """[tokens, hidden_size] -> [tokens, vocabulary]. With `skip_rare`, the logits of RARE_TOKENS are -inf."""
        if skip_rare and self.can_skip(len(hidden)):
            logits = self._with_likely(kernels, hidden, hidden.new_full((len(hidden), len(RARE_TOKENS)), -torch.inf))
        elif self.rest and len(hidden) <= INT4_HEAD_TOKENS:
            logits = self._with_likely(kernels, hidden, kernels.linear(hidden, self.rest))
        else:
            return model.tp_group.all_gather(kernels.linear(hidden, model.head))
        if self.rest:  # Without rescoring, int4 would lose about one accepted draft in twelve.
            kernels.rescore(logits, hidden, model.head)
        return model.tp_group.all_gather(logits)

    def _with_likely(self, kernels: Kernels, hidden: Tensor, rest: Tensor) -> Tensor:
        """Computes the logits of the likely rows, and joins them with those of the `rest` in the vocabulary's order."""
        if self.likely is None:
            return rest
        likely = kernels.linear(hidden, self.likely)
        return torch.cat((likely[:, : RARE_TOKENS.start], rest, likely[:, RARE_TOKENS.start :]), 1)


def load_draft_head(builder: Builder) -> DraftHead:
    """It must be called before the decoder is built, which packs the output head in place."""
    head, int4 = builder.unpacked_head, MatrixFormat.integer(DRAFT_HEAD_BITS)
    copy = head if head.bits == DRAFT_HEAD_BITS else quantize(head, int4)
    if copy.bits != DRAFT_HEAD_BITS:
        return DraftHead()
    # A rank has only a range of the vocabulary, so its head is never split.
    if head.rows != QWEN_VOCABULARY:
        return DraftHead(rest=None if copy is head else builder.packed(copy))
    likely = builder.packed(_rows(copy, [range(RARE_TOKENS.start), range(RARE_TOKENS.stop, head.rows)]))
    rest = None if copy is head else builder.packed(_rows(copy, [RARE_TOKENS]))
    return DraftHead(likely, rest)


def _rows(matrix: Matrix, runs: list[range]) -> Matrix:
    scales, zeros = (None if part is None else rows_of(part, runs) for part in (matrix.scales, matrix.zeros))
    return Matrix(rows_of(matrix.data, runs), matrix.format, scales, zeros, layout=matrix.layout)
