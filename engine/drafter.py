"""Drafts from the MTP head, written into the batch on the device just before the model checks them."""

import torch
from torch import Tensor

from pagemill.engine.models.decoder import Decoder
from pagemill.engine.models.layers import Step
from pagemill.kernels.batch import Batch


def write_drafts(model: Decoder, step: Step, rows: int, depth: int, token_count: int) -> Tensor:
    """Fill in up to `depth` drafts for each of the first `rows` rows, which are generation rows or padding.

    A draft is sampled with the row's own settings and noise, so it is the model's sample whenever their logits agree.
    The batch's last token has to be a spare one: it takes what the rows without this draft would have written.
    """
    assert model.mtp is not None
    kernels, batch, seats, _ = step
    offset, index = batch.offset[:rows], torch.arange(rows, dtype=torch.int32, device=batch.offset.device)
    token, hidden = batch.token[offset.long()], None
    for ahead in range(depth):
        live = batch.count[:rows] > ahead + 1
        position = (batch.start[:rows] + ahead) * live
        one_each = Batch(
            generation_rows=rows,
            token=token * live,
            position=position,
            row=torch.where(live, index, -1),
            seat=batch.seat[:rows],
            offset=index,
            count=live.int(),
            start=position,
            pick=index,
        )
        drafting = step._replace(batch=one_each)
        hidden = model.mtp(model.embed(drafting), hidden, drafting)
        picks = torch.where(live, offset + ahead, -1)
        token = kernels.sample(kernels.linear(hidden, model.mtp.head), picks, batch, seats, token_count).clamp(min=0)
        batch.token.index_copy_(0, torch.where(live, picks + 1, batch.tokens - 1).long(), token)
    return batch.token
