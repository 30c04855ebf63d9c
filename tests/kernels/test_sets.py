from types import MethodType

import pytest
import torch

from pagemill.kernels.reference import READ_ON_THE_HOST, ReferenceKernels
from pagemill.kernels.triton import TritonKernels

CPU = torch.device("cpu")


def test_only_the_triton_backend_is_graph_safe():
    assert TritonKernels(CPU).graph_safe
    assert not ReferenceKernels().graph_safe


@pytest.mark.parametrize("name", [*sorted(READ_ON_THE_HOST), "linear", "rescore"])
def test_falling_back_costs_the_graphs_only_if_the_reference_reads_on_the_host(name):
    kernels = TritonKernels(CPU)
    setattr(kernels, name, MethodType(getattr(ReferenceKernels, name), kernels))
    assert kernels.graph_safe == (name not in READ_ON_THE_HOST)


def test_an_operation_that_a_backend_lacks_is_the_references(monkeypatch):
    monkeypatch.delattr(TritonKernels, "copy_blocks")
    assert TritonKernels.copy_blocks is ReferenceKernels.copy_blocks
    assert not TritonKernels(CPU).graph_safe
