"""Drives grammar states without an engine, waiting for each mask."""

import sys

import numpy as np
import psutil
from checkpoints import IM_END, TOKEN_COUNT, VOCAB_SIZE, checkpoint

from pagemill.engine.ipc.messages import Request
from pagemill.engine.structured_output.manager import StructuredOutputManager

ENDLESS = "start: /" + "a?" * 100_000 + "/"  # This compiles for minutes, and its memory keeps growing.
AMBIGUOUS = "start: x\nx: x x | /[a-z ]/"  # Each mask of this grammar takes longer than the one before.


def new_manager(kind="hybrid"):
    return StructuredOutputManager(str(checkpoint(kind)), VOCAB_SIZE, TOKEN_COUNT, slots=4)


def host_command(**limits):
    """Returns a value for `client.COMMAND` that starts the real host with other limits."""
    imports = "from pagemill.engine.structured_output.grammars import host, limits"
    code = f"{imports}; vars(limits).update({limits!r}); host.main()"
    return [sys.executable, "-P", "-c", code]


def build(manager, **fields):
    return manager.build(Request(0, [1], 99, stop_tokens=[IM_END], **fields))


def masks_of(manager, state, drafts=()):
    """Returns the tokens that each mask allows, with None for a mask that allows all."""
    manager.wait([state], 60)
    state.look_ahead(drafts)
    manager.wait([state], 60)
    return [mask if mask is None else set(_tokens(mask)) for mask in state.masks()]


def allowed(manager, state):
    return masks_of(manager, state)[0]


def workers(manager):
    return psutil.Process(manager.grammars().process.child.pid).children()


def _tokens(mask):
    return np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")).tolist()
