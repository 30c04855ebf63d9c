"""Small operations for the MTP head. None reads a value on the host, so a CUDA graph can capture them."""

import torch
import torch.nn.functional as F
from torch import Tensor

from pagemill.kernels.batch import RESCORED, Batch


def begin(batch: Batch, drafted: Tensor, first: bool) -> Tensor:
    drafted.copy_(torch.zeros_like(drafted) if first else drafted + 1)
    rows, fields = len(drafted), (batch.count, batch.start, batch.offset, drafted)
    count, start, offset, ahead = (F.pad(field[:rows], (0, -rows % 4)) for field in fields)
    live = count > ahead + 1
    index = torch.arange(len(count), device=count.device)
    # These are in the order of `DraftFields`.
    token, position = batch.token[((offset + ahead) * live).long()] * live, (start + ahead) * live
    row, logits_indices = torch.where(live, index, -1), torch.where(live, offset + ahead, -1)
    return torch.stack([field.int() for field in (token, position, row, live, index, logits_indices)])


def likeliest(logits: Tensor) -> Tensor:
    """Returns the ids of the tokens to rescore: [samples, vocabulary] -> int64 [samples, RESCORED]."""
    width = logits.shape[1]
    classes = F.pad(logits, (0, -width % RESCORED), value=-torch.inf).unflatten(1, (-1, RESCORED))
    return (classes.argmax(1) * RESCORED + torch.arange(RESCORED, device=logits.device)).clamp(max=width - 1)


def keep(sampled: Tensor, logits_indices: Tensor, batch: Batch) -> Tensor:
    drafts = sampled.clamp(min=0)
    batch.token.index_copy_(0, torch.where(logits_indices >= 0, logits_indices + 1, batch.tokens - 1).long(), drafts)
    return drafts
