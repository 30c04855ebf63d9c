import pytest
import torch
from rigs import CPU, rig_of

from pagemill.engine import startup
from pagemill.engine.check.rig import Script
from pagemill.engine.check.selftest import verified
from pagemill.engine.errors import StartupError
from pagemill.kernels.triton import TritonKernels


class Faulty(TritonKernels):
    def norm(self, x, norm):
        return super().norm(x, norm).roll(1, 1)

    def deltanet(self, *args):
        raise RuntimeError("out of resource: shared memory\nReduce the block sizes.")


def test_right_kernels_are_kept():
    rig = rig_of("miniature", CPU, dtype="float32", speculation="off")
    assert verified(rig.kernels, rig.model, rig.layout, rig.limits, CPU) == (rig.kernels, {})


def test_the_reference_replaces_a_kernel_that_is_wrong_or_does_not_run():
    rig, notices = rig_of("miniature", CPU, dtype="float32"), startup.Notices()
    mended = startup.verify_kernels(Faulty(CPU), rig.model, rig.layout, rig.limits, CPU, notices)
    assert notices.fallbacks == ["norm", "deltanet"]
    assert "differs from its reference" in notices.warnings[0]
    assert "(RuntimeError: out of resource: shared memory)" in notices.warnings[1]
    found, wanted = (Script(rig.runner(each)).logprobs([[5, 6, 7]], [[8]], 8) for each in (mended, rig.kernels))
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=0)


def test_a_kernel_that_spoils_the_device_is_named_and_no_other_is_blamed(monkeypatch):
    def fault(*args):
        raise RuntimeError("an illegal memory access was encountered")

    rig = rig_of("miniature", CPU, dtype="float32")
    monkeypatch.setattr(TritonKernels, "norm", fault)
    monkeypatch.setattr(torch.cpu, "synchronize", fault)
    with pytest.raises(StartupError, match=r"kernel norm made the GPU fault .*illegal memory access.*--kernels torch"):
        verified(rig.kernels, rig.model, rig.layout, rig.limits, CPU)
