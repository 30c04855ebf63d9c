"""The draft head skips the rows of other languages, but only while no sequence uses them."""

from types import SimpleNamespace

import pytest
import torch

from pagemill.engine.models.spec import QWEN_VOCABULARY, RARE_TOKENS
from pagemill.engine.models.tp_group import SINGLE_RANK
from pagemill.engine.spec_decode import RECENT_TOKENS, uses_rare_tokens
from pagemill.engine.spec_decode.head import load_draft_head
from pagemill.engine.tuning.selftest.cases import make_matrix
from pagemill.kernels.cpu import CpuKernels
from pagemill.kernels.reference import ReferenceKernels
from pagemill.kernels.weights import MatrixFormat
from pagemill.scheduler.plan import Row

EDGES = [0, RARE_TOKENS.start - 1, RARE_TOKENS.start, RARE_TOKENS.stop - 1, RARE_TOKENS.stop, QWEN_VOCABULARY - 1]


@pytest.mark.parametrize("kernel_set", [ReferenceKernels, CpuKernels])
@pytest.mark.parametrize("format", [MatrixFormat.DENSE, MatrixFormat.INT4])
def test_each_logit_is_at_its_own_token(kernel_set, format):
    kernels, matrix = kernel_set(), make_matrix(QWEN_VOCABULARY, 32, torch.float32, format, zeros=True)
    hidden = matrix.dense(torch.tensor(EDGES))
    exact = hidden @ matrix.dense().T
    head = load_draft_head(SimpleNamespace(unpacked_head=matrix, packed=kernels.pack))
    model = SimpleNamespace(head=kernels.pack(matrix), tp_group=SINGLE_RANK)
    whole, skipping = (head.logits(model, kernels, skip_rare, hidden) for skip_rare in (False, True))

    likely = torch.ones(QWEN_VOCABULARY, dtype=torch.bool)
    likely[RARE_TOKENS.start : RARE_TOKENS.stop] = False
    assert (whole - exact).std() < 0.15 * exact.std() and (skipping - exact)[:, likely].std() < 0.15 * exact.std()
    assert skipping[:, ~likely].isneginf().all() and head.likely.rows == likely.sum()
    torch.testing.assert_close(whole.amax(1), exact.amax(1), rtol=0.02, atol=0)


def test_one_recent_rare_token_in_any_drafted_row_asks_for_the_whole_head():
    def row(*tokens, count=4, ngram_drafts=()):
        return Row(SimpleNamespace(tokens=list(tokens)), 0, len(tokens), count, True, ngram_drafts=ngram_drafts)

    english, rare = row(5, RARE_TOKENS.start - 1, RARE_TOKENS.stop), RARE_TOKENS.start
    assert uses_rare_tokens([english, row(rare, *[5] * (RECENT_TOKENS - 1))])
    assert not uses_rare_tokens([english, row(rare, *[5] * RECENT_TOKENS)])
    assert not uses_rare_tokens([english, row(rare, count=1), row(rare, count=2, ngram_drafts=(7,))])
