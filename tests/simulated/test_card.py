"""The simulated card refuses what CUDA would refuse."""

import pytest
import torch
from simulated_card import CUDA, Card, simulated

from pagemill.engine.runner.graphs import CudaCapture
from pagemill.kernels.triton import TritonKernels
from pagemill.kernels.weights import Norm


def normed(x):
    return TritonKernels(CUDA).norm(x, Norm(torch.ones(x.shape[1], device=CUDA), 1e-6))


@pytest.mark.parametrize(
    ("work", "words"),
    [
        (lambda x: x * x.max().item(), "a read by the host"),
        (lambda x: x.cpu(), "a read by the host"),
        (lambda x: x.copy_(torch.ones(2, 64)), "a copy from the host"),
        (lambda x: torch.tensor([1], device=CUDA), "a copy from the host"),
        (lambda x: normed(x.repeat(1, 2)), "a new variant"),
        (lambda x: x + torch.ones(2, 64), "the same device"),
    ],
)
def test_what_a_capture_cannot_hold(work, words):
    with simulated(Card()):
        x, capture = torch.ones(2, 64, device=CUDA), CudaCapture()
        capture(lambda: normed(x))
        with pytest.raises(RuntimeError, match=words):  # The error names the cause, and not "a previous error".
            capture(lambda: work(x))


def test_a_kernel_cannot_take_a_host_tensor():
    with simulated(Card()), pytest.raises(AssertionError, match="a host tensor"):
        TritonKernels(CUDA).norm(torch.ones(2, 64, device=CUDA), Norm(torch.ones(64), 1e-6))


def test_memory_is_counted_and_runs_out():
    with simulated(Card("L4")) as card:
        for _ in range(2):
            assert torch.empty(2**34, dtype=torch.uint8, device=CUDA).is_cuda
        assert (card.live_bytes, card.peak_bytes) == (0, 2**34)
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(2**35, dtype=torch.uint8, device=CUDA)
