from dataclasses import replace

import pytest
import torch
from rigs import CPU, META, rig_of

from pagemill.engine.check.loaded import ManualScheduler
from pagemill.engine.errors import StartupError
from pagemill.engine.start import choosing, startup, warmup
from pagemill.engine.start.selftest import verify
from pagemill.engine.start.selftest.trial import LIMITS
from pagemill.engine.start.selftest.verify import verified
from pagemill.kernels.reference import READ_ON_THE_HOST, ReferenceKernels
from pagemill.kernels.triton import TritonKernels, linear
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


def started(rig, kernels):
    notices = startup.Notices()
    kernels = startup.choose_and_verify(kernels, rig.model, rig.layout, rig.limits, notices)
    return kernels, kernels.graph_safe, notices


def test_right_kernels_are_kept_and_not_tested_again(monkeypatch):
    rig = rig_of("miniature", CPU, dtype="float32", **SMALL)
    kernels, graphs, notices = started(rig, TritonKernels(CPU))
    assert graphs and not notices.warnings and vars(kernels) == vars(rig.kernels) and "self-test" in notices.phases
    monkeypatch.setattr(verify, "verified", lambda *args: pytest.fail("tested again"))
    assert "self-test" not in started(rig, TritonKernels(CPU))[2].phases
    with pytest.raises(pytest.fail.Exception):
        started(rig, TritonKernels(CPU, deterministic=True))


def test_the_reference_replaces_a_kernel_that_is_wrong_or_does_not_run():
    rig = rig_of("miniature", CPU, dtype="float32", **SMALL)
    for _ in range(2):  # a failure is never taken for a pass
        mended, graphs, notices = started(rig, Faulty(CPU))
        assert notices.fallbacks == ["norm", "deltanet"] and not graphs
    assert "differs from its reference" in notices.warnings[0]
    assert "(RuntimeError: out of resource: shared memory)" in notices.warnings[1]
    found, wanted = (
        ManualScheduler(rig.runner(each)).logprobs([[5, 6, 7]], [[8]], 8) for each in (mended, rig.kernels)
    )
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=0)


def test_a_new_kernel_that_fails_gives_way_to_the_measured_one_and_keeps_the_graphs(monkeypatch):
    rig = rig_of("miniature", CPU, quantization="int4", challengers=True, **SMALL)
    right = linear.narrow_product
    monkeypatch.setattr(linear, "narrow_product", lambda *args: right(*args) * 1.03)
    monkeypatch.setattr(choosing.Chooser, "at_start", lambda self: rig.kernels.tuning)
    kernels, graphs, notices = started(rig, TritonKernels(CPU))
    assert graphs and notices.fallbacks == ["linear"] and "The plain one serves" in notices.warnings[0]
    assert kernels.tuning == replace(rig.kernels.tuning, products={}, fp8_arithmetic=False) and "linear" not in vars(
        kernels
    )


def test_a_race_in_a_graph_turns_overlap_off(monkeypatch):
    def racing(work):
        def replay():
            launches = []
            with intercepted(launches.append):
                result = work()
            launches[-1].run()  # before the one that makes its input
            for launch in launches[:-1]:
                launch.run()
            return result

        return replay

    rig = rig_of("miniature", CPU, quantization="int8", challengers=True, **SMALL)
    assert verify.overlap_errors(rig.kernels, rig.model, rig.layout, CPU, lambda work: work).within(LIMITS[rig.dtype])
    monkeypatch.setattr(verify, "capture_on", lambda device: racing)
    monkeypatch.setattr(verify, "model_trials", lambda *args: [])
    verdict = verified(rig.kernels, rig.model, rig.layout, rig.limits, CPU)
    assert list(verdict.reverted) == ["overlap"] and not verdict.replaced
    assert verdict.kernels.tuning == replace(rig.kernels.tuning, overlap=False)


def test_the_references_that_keep_the_graphs_never_wait():
    class Mended(TritonKernels):
        pass

    for name in vars(ReferenceKernels).keys() - READ_ON_THE_HOST:
        if not name.startswith("_"):
            setattr(Mended, name, getattr(ReferenceKernels, name))
    runner, plan = rig_of(layers=4).runner(Mended(META)), warmup.made_up_step([4, 2], [3])
    assert runner.forward(plan).hidden.shape[0] == 9  # meta tensors have no values to wait for


def test_a_kernel_that_spoils_the_device_is_named_and_no_other_is_blamed(monkeypatch):
    def fault(*args):
        raise RuntimeError("an illegal memory access was encountered")

    rig = rig_of("miniature", CPU, dtype="float32")
    monkeypatch.setattr(TritonKernels, "norm", fault)
    monkeypatch.setattr(torch.cpu, "synchronize", fault)
    with pytest.raises(StartupError, match=r"kernel norm made the GPU fault .*illegal memory access.*--kernels torch"):
        verified(rig.kernels, rig.model, rig.layout, rig.limits, CPU)
