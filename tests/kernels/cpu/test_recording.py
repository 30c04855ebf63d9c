import gc

import pytest
import torch
from matrix_cases import make_matrix

from pagemill.kernels.weights import Norm


def test_a_replay_runs_the_kernels_on_new_values_without_python(kernels):
    matrix, x, runs = kernels.pack(make_matrix("Q4_K", 192)), torch.randn(1, 192), []
    norm = Norm(torch.rand(192), 1e-6)

    def work():
        runs.append(None)
        return kernels.linear(kernels.linear(kernels.norm(x, norm), matrix), matrix)

    first, replay = kernels.record(work)
    gc.collect()
    # These would take the memory of any intermediate result that the recording had freed.
    bystanders = [torch.zeros(1, 192) for _ in range(50)]
    x.normal_()
    assert replay() is first and len(runs) == 1
    assert torch.equal(first, work()) and not any(each.any() for each in bystanders)


@pytest.mark.parametrize("in_torch", [torch.clone, lambda x: x * x.tolist()[0][0]], ids=["writes", "reads"])
def test_work_that_computes_in_torch_is_run_again(kernels, in_torch):
    x, norm = torch.randn(1, 192), Norm(torch.rand(192), 1e-6)
    _, replay = kernels.record(lambda: kernels.norm(in_torch(x), norm))
    x.normal_()
    assert torch.equal(replay(), kernels.norm(in_torch(x), norm))
