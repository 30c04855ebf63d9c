"""The self-test with real values, in Triton's interpreter. `tests/simulated` has the rules of what a failure costs."""

import pytest
import torch
from rigs import CPU, META, rig_of, shape_of

from pagemill.engine.check.loaded import ManualScheduler
from pagemill.engine.notices import Notices
from pagemill.engine.start import warmup
from pagemill.engine.tuning.selftest import graphs
from pagemill.engine.tuning.selftest.comparison import LIMITS
from pagemill.engine.tuning.tune import tune
from pagemill.kernels.reference import READ_ON_THE_HOST, ReferenceKernels
from pagemill.kernels.triton import TritonKernels
from pagemill.kernels.triton.launch import intercepted

SMALL = {"max_num_batched_tokens": 8, "speculation": "off"}


class Faulty(TritonKernels):
    def norm(self, x, norm):
        return super().norm(x, norm).roll(1, 1)

    def deltanet(self, *args):
        raise RuntimeError("out of resource: shared memory\nReduce the block sizes.")


@pytest.fixture(autouse=True)
def own_records(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))


def test_right_kernels_are_kept():
    rig, kernels, notices = rig_of("miniature", CPU, dtype="float32", **SMALL), TritonKernels(CPU), Notices()
    assert tune(kernels, *shape_of(rig), True, notices)
    assert not notices.warnings and vars(kernels) == vars(rig.kernels) and "self-test" in notices.phases


def test_the_reference_replaces_a_kernel_that_is_wrong_or_does_not_run():
    rig, kernels, notices = rig_of("miniature", CPU, dtype="float32", **SMALL), Faulty(CPU), Notices()
    assert not tune(kernels, *shape_of(rig), True, notices) and notices.fallbacks == ["norm", "deltanet"]
    assert "differs from its reference" in notices.warnings[0]
    assert "(RuntimeError: out of resource: shared memory)" in notices.warnings[1]
    found, wanted = (
        ManualScheduler(rig.runner(each)).logprobs([[5, 6, 7]], [[8]], 8) for each in (kernels, rig.kernels)
    )
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=0)


@pytest.mark.parametrize("fault", [None, "a race", "a lost launch"])
def test_a_faulty_graph_differs_from_the_eager_pass(monkeypatch, fault):
    def capture(device, work):
        launches = []
        with intercepted(launches.append):
            result = work()
        if fault == "a race":
            launches[-2:] = launches[-1], launches[-2]
        if fault == "a lost launch":
            for launch in launches:  # It runs once, during the capture, and leaves a result that looks right.
                launch.run()
            del launches[-2]

        def replay():
            for launch in launches:
                launch.run()
            return result

        return replay

    rig = rig_of("miniature", CPU, quantization="int8", candidates=True, **SMALL)
    monkeypatch.setattr(graphs, "capture_briefly", capture)
    monkeypatch.setattr(
        torch, "cat", lambda tensors, dim=0, cat=torch.cat: cat(tensors, dim) if tensors[1:] else tensors[0]
    )
    assert graphs.graph_errors(*shape_of(rig), 7, rig.kernels).within(LIMITS[rig.dtype]) == (fault is None)


def test_the_references_that_keep_the_graphs_never_wait():
    class Repaired(TritonKernels):
        pass

    for name in vars(ReferenceKernels).keys() - READ_ON_THE_HOST:
        if not name.startswith("_"):
            setattr(Repaired, name, getattr(ReferenceKernels, name))
    runner, plan = rig_of(layers=4).runner(Repaired(META)), warmup.dummy_step([4, 2], [3])
    assert runner.forward(plan).hidden.shape[0] == 9  # meta tensors have no values to wait for
