import pytest
import torch

from pagemill.kernels.cpu import CpuKernels
from pagemill.kernels.cpu.build import runnable_paths


@pytest.fixture(params=runnable_paths())
def kernels(request):
    """The reference's many small operations are fastest on one thread, especially on a busy machine."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield CpuKernels(path=request.param)
    torch.set_num_threads(threads)
