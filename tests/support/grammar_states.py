"""Drives guides without an engine, waiting for each mask."""

import sys

import numpy as np
import psutil
from checkpoints import IM_END, TOKEN_COUNT, VOCAB_SIZE, checkpoint

from pagemill.engine.ipc.messages import Request
from pagemill.engine.structured_output.manager import StructuredOutputManager

ENDLESS = "start: /" + "a?" * 100_000 + "/"  # compiles for minutes, and grows all the while
AMBIGUOUS = "start: x\nx: x x | /[a-z ]/"  # each mask is slower than the last


def new_guides(kind="hybrid"):
    return StructuredOutputManager(str(checkpoint(kind)), VOCAB_SIZE, TOKEN_COUNT, slots=4)


def host_command(**limits):
    """For `client.COMMAND`: the real host, with other limits."""
    code = f"from pagemill.engine.structured_output.grammars import host, limits; vars(limits).update({limits!r}); host.main()"
    return [sys.executable, "-P", "-c", code]


def build(guides, **fields):
    return guides.build(Request(0, [1], 99, stop_tokens=[IM_END], **fields))


def masks_of(guides, guide, drafts=()):
    """The tokens that each mask allows, or None for all."""
    guides.wait([guide], 60)
    guide.look_ahead(drafts)
    guides.wait([guide], 60)
    return [mask if mask is None else set(_tokens(mask)) for mask in guide.masks()]


def allowed(guides, guide):
    return masks_of(guides, guide)[0]


def workers(guides):
    return psutil.Process(guides.grammars().process.pid).children()


def _tokens(mask):
    return np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")).tolist()
