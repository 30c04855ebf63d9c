import numpy as np
import torch

from pagemill.engine.transfer import staged


def test_staging_for_a_gpu_copies_into_pinned_memory_without_torchs_threads(monkeypatch):
    empty, pins = torch.empty, []
    monkeypatch.setattr(
        torch, "empty", lambda *args, pin_memory, **more: pins.append(pin_memory) or empty(*args, **more)
    )
    masks = np.arange(8 * 7760, dtype=np.int32).reshape(8, -1)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        host = staged(masks, torch.device("cuda"))
    assert pins == [True] and "aten::copy_" not in {event.name for event in profile.events()}
    assert host.dtype == torch.int32 and np.array_equal(host.numpy(), masks)
    assert not np.shares_memory(host.numpy(), masks)
