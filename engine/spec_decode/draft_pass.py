"""What the runner tells a drafter about one pass."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from pagemill.kernels.batch import Batch


class DraftPass(NamedTuple):
    # The batch's first `rows` rows are decode rows or padding.
    rows: int
    # For a block drafter, the batch's first `tokens` tokens hold those rows, and then padding or a prompt's tokens.
    # For any other drafter this equals `rows`.
    tokens: int
    first: bool  # This is true in a step's first pass.
    token_count: int  # Only ids below this one may be drafted.
    # This is the draft head: [at most `tokens`, hidden_size] -> [the same, vocabulary], gathered over the ranks.
    logits: Callable[[Tensor], Tensor]
    # This adds M-RoPE's angles to a batch of one token for each row. It is None if no row has an image.
    with_mrope: Callable[[Batch], Batch] | None
