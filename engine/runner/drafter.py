"""Drafts from the MTP head, written into the batch on the device just before the model checks them."""

from collections.abc import Callable

from torch import Tensor

from pagemill.engine.models.decoder import Decoder
from pagemill.engine.models.layers import ForwardContext
from pagemill.kernels.batch import Batch, DraftFields

COPY_ROWS = 64  # with more drafts at once, the head's product is bound by arithmetic, and its int4 copy is the slower


def write_drafts(
    model: Decoder,
    step: ForwardContext,
    rows: int,
    depth: int,
    token_count: int,
    turn: Callable[[Batch], Batch] | None = None,
) -> Tensor:
    """Fill in up to `depth` drafts for each of the first `rows` rows, which are decode rows or padding.

    A draft is sampled with the row's own settings and noise, so it is the model's sample whenever their logits agree.
    `turn` gives a batch its angles, where some row has an image.
    """
    assert model.mtp is not None
    kernels, batch, seats, _ = step
    token = hidden = None
    for table in kernels.begin_drafts(batch, rows, depth):
        fields = DraftFields(*table[:, :rows])
        one_each = Batch(
            decode_rows=rows,
            token=fields.token if token is None else token,
            position=fields.position,
            row=fields.row,
            seat=batch.seat[:rows],
            offset=fields.index,
            count=fields.count,
            start=fields.position,
            pick=fields.index,
        )
        drafting = step._replace(batch=turn(one_each) if turn else one_each)
        hidden = model.mtp(model.embed(drafting), hidden, drafting)
        head = model.mtp.head if rows <= COPY_ROWS else model.head
        logits = kernels.linear(hidden, head)
        if head is not model.head:  # int4 alone would lose about one accepted draft in twelve
            kernels.rescore(logits, hidden, model.head)
        logits = model.ranks.all_gather(logits)
        token = model.ranks.broadcast(kernels.sample_draft(logits, fields.picks, batch, seats, token_count))
    return model.ranks.broadcast(batch.token)
