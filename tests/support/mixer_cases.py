"""Runs the Triton attention and DeltaNet kernels beside their references."""

from dataclasses import replace

import torch

from pagemill.engine.tuning.selftest.cases import Case
from pagemill.kernels.batch import Pool
from pagemill.kernels.triton.interpreter import interpret
from pagemill.kernels.triton.launch import intercepted

# Tolerances are relative to the largest value compared.
TOLERANCE = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}


def in_order(order):
    """Runs the programs of each launch in `order`."""
    return intercepted(lambda launch: interpret(launch.kernel, launch.grid, launch.args, launch.options, order))


def assert_close(found, expected, tolerance):
    assert torch.equal(found.isnan(), expected.isnan())
    found, expected = found.float().nan_to_num(0), expected.float().nan_to_num(0)
    assert (found - expected).abs().max() <= tolerance * expected.abs().max()


def with_nan_padding(activations, case):
    return activations.masked_fill((case.batch.row < 0)[:, None], torch.nan)


def hard_to_round():
    """1,280 numbers: each of FP8's, the ties between them with their neighbours, and what lies beyond the range."""
    codes = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    ties = (codes[1:] + codes[:-1]) / 2
    beyond = torch.tensor([463.0, 464, 465, 480, 1e9, torch.inf, 1e-30])
    sizes = torch.cat((codes, ties, ties.nextafter(codes[1:]), ties.nextafter(codes[:-1]), beyond))
    return torch.cat((sizes, -sizes, torch.full((256,), torch.nan)))


def moved_high(case, folder):
    """The same case with its blocks past word 2**31 of the pool, in a file that is otherwise a hole."""
    layout, data = case.pool.layout, case.pool.data
    skipped = 2**31 // layout.block_words + 1
    with open(folder / "pool", "wb") as file:
        file.truncate((skipped + len(data)) * layout.block_bytes)
    high = torch.from_file(file.name, True, (skipped + len(data)) * data.shape[1], dtype=data.dtype)
    high = high.view(-1, data.shape[1])
    high[skipped:] = data
    (folder / "pool").unlink()
    slots = replace(
        case.slots, kv_blocks=case.slots.kv_blocks + skipped, state_blocks=case.slots.state_blocks + skipped
    )
    return Case(case.batch, slots, Pool(layout, high))


def stepped(case, rows, generating):
    """Returns the same slots and pool, with a new batch of (row of `case`, start, count)."""

    def ints(values):
        return torch.tensor(values, dtype=torch.int32)

    counts = ints([count for _, _, count in rows])
    batch = replace(
        case.batch,
        decode_rows=len(rows) if generating else 0,
        token=ints([0] * int(counts.sum())),
        position=ints([start + index for _, start, count in rows for index in range(count)]),
        row=torch.arange(len(rows)).repeat_interleave(counts).int(),
        slot=case.batch.slot[[row for row, _, _ in rows]],
        offset=(counts.cumsum(0) - counts).int(),
        count=counts,
        start=ints([start for _, start, _ in rows]),
    )
    return Case(batch, case.slots, case.pool)
