import weakref

import pytest
import torch
from matrix_cases import make_matrix

from pagemill.kernels.weights import Norm


def test_a_replay_runs_the_kernels_on_new_values_without_python(kernels):
    matrix, x, runs = kernels.pack(make_matrix("Q4_K", 192)), torch.randn(1, 192), []
    norm = Norm(torch.rand(192), 1e-6)

    def work():
        normed = kernels.norm(x, norm)
        runs.append(weakref.ref(normed))
        return kernels.linear(normed, matrix)

    first, replay = kernels.record(work)
    assert runs[0]() is not None, "a replay would write to freed memory"
    x.normal_()
    assert replay() is first and len(runs) == 1
    assert torch.equal(first, work())


@pytest.mark.parametrize("in_torch", [torch.clone, lambda x: x * x.tolist()[0][0]], ids=["writes", "reads"])
def test_work_that_computes_in_torch_is_run_again(kernels, in_torch):
    x, norm = torch.randn(1, 192), Norm(torch.rand(192), 1e-6)
    _, replay = kernels.record(lambda: kernels.norm(in_torch(x), norm))
    x.normal_()
    assert torch.equal(replay(), kernels.norm(in_torch(x), norm))
