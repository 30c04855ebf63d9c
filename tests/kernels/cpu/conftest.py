import pytest

from pagemill.kernels.cpu import CpuKernels
from pagemill.kernels.cpu.build import runnable_paths


@pytest.fixture(params=runnable_paths())
def kernels(request):
    return CpuKernels(path=request.param)
