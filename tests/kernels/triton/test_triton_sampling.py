import pytest
import torch

from pagemill.engine.tuning.selftest.cases import RowCase, make_case, noise
from pagemill.kernels.batch import INVALID
from pagemill.kernels.layout import Layout
from pagemill.kernels.reference import ReferenceKernels
from pagemill.kernels.triton import TritonKernels

LAYOUT = Layout(item_bytes=4, kv_layers=1, kv_heads=1, head_dim=16, max_drafts=3, max_updates=3)
KERNELS, REFERENCE = TritonKernels(torch.device("cpu")), ReferenceKernels()
SETTINGS = [
    {"temperature": 0},
    {"temperature": 0, "repetition": 1.7, "frequency": 0.4},
    {},
    {"top_k": 1},
    {"top_k": 20, "top_p": 0.95, "presence": 1.5},
    {"temperature": 0.7, "top_k": 20, "top_p": 0.3, "min_p": 0.05},
    {"temperature": 2, "top_k": 300, "top_p": 0.8, "repetition": 0.8},
    {"top_k": 10**6, "top_p": 0.5},
    {"top_p": 1e-9},
    {"temperature": 1.5, "min_p": 0.2, "frequency": -0.5},
]


def masked(logits):
    logits[:, torch.arange(logits.shape[1]) % 997 > 0] = -torch.inf
    return logits


def clustered(logits):
    logits[:, 100:130] += 4
    return logits


SHAPES = {
    "peaked": lambda logits: 4 * logits,
    "flat": lambda logits: (0.1 * logits - 30).bfloat16(),
    "tied": lambda logits: logits.round(),
    "equal": torch.zeros_like,
    "masked": masked,
    "clustered": clustered,
}


def both(logits, token_count, temperature=1, top_k=0, top_p=1, min_p=0, presence=0, frequency=0, repetition=1, seed=0):
    """The samples follow the last tokens of a row of drafts, and then a prompt."""
    width = logits.shape[1]
    case = make_case(LAYOUT, torch.float32, [RowCase(70, 4)], [RowCase(0, 3)], vocab=width)
    batch, slots = case.batch, case.slots
    slots.sampling_params[:] = torch.tensor([temperature, top_p, min_p, presence, frequency, repetition])
    slots.top_k[:] = top_k
    slots.seed[:, 0] += seed
    slots.token_counts[:] = noise(*slots.token_counts.shape).clamp(min=0) * 2
    batch.token[1:4] = logits[0, :token_count].float().topk(2).indices[[0, 0, 1]]
    logits_indices = torch.tensor([3, 6, 1, -1], dtype=torch.int32)[: len(logits)]
    before = logits.clone()
    got = KERNELS.sample(logits, logits_indices, batch, slots, token_count)
    torch.testing.assert_close(logits, before, rtol=0, atol=0, equal_nan=True)
    return got.tolist(), REFERENCE.sample(logits, logits_indices, batch, slots, token_count).tolist()


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("index", range(len(SETTINGS)))
def test_tokens_are_the_references(shape, index):
    got, want = both(SHAPES[shape](noise(2, 8200, seed=index)), 8190, seed=index, **SETTINGS[index])
    assert got == want


@pytest.mark.parametrize("settings", [SETTINGS[0], SETTINGS[4], {"top_p": 0.6}])
def test_at_the_published_vocabulary(settings):
    logits = (3 * noise(1, 248_320)).bfloat16()
    logits[:, 248_077:] = 100
    got, want = both(logits, 248_077, **settings)
    assert got == want


@pytest.mark.parametrize("settings", [SETTINGS[0], SETTINGS[2], SETTINGS[4]])
def test_logits_that_are_not_numbers(settings):
    logits = noise(4, 640)
    logits[0, 77], logits[1, 599], logits[2] = torch.nan, torch.inf, -torch.inf
    assert both(logits, 600, **settings) == ([INVALID, INVALID, INVALID, 0],) * 2
    logits = noise(1, 640)
    logits[0, 600] = torch.nan
    got, want = both(logits, 600, **settings)
    assert got == want != [INVALID]
