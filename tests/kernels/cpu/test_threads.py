import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import psutil
import pytest
import torch

from pagemill.kernels.cpu import CpuKernels, build, library, read_bandwidth
from pagemill.kernels.cpu.cores import thread_count
from pagemill.kernels.weights import Matrix

SIBLINGS = {
    f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list": f"{cpu % 4},{cpu % 4 + 4}" for cpu in range(8)
}
NESTED = {"proc/self/cgroup": "0::/pods/mine\n", "sys/fs/cgroup/pods/mine/cpu.max": "max 100000\n"}


@pytest.mark.parametrize(
    ("files", "asked", "expected"),
    [
        ({}, "", 8),
        ({}, "3", 3),
        ({}, "3,2", 3),
        ({}, "64", 8),
        ({}, "0", 8),
        ({}, "many", 8),
        (SIBLINGS, "", 4),
        (SIBLINGS, "8", 8),
        (NESTED, "", 8),
        ({**NESTED, "sys/fs/cgroup/pods/cpu.max": "250000 100000\n"}, "6", 2),
        ({"sys/fs/cgroup/cpu.max": "50000 100000\n"}, "", 1),
        ({"sys/fs/cgroup/cpu/cpu.cfs_quota_us": "300000\n", "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n"}, "", 3),
        ({"sys/fs/cgroup/cpu/cpu.cfs_quota_us": "-1\n", "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n"}, "", 8),
    ],
)
def test_the_thread_count_follows_cores_limits_and_the_environment(tmp_path, monkeypatch, files, asked, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", asked)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert thread_count(tmp_path) == expected


@pytest.fixture(scope="module")
def crowded(tmp_path_factory):
    """Loads a second copy of the library, with more threads than the machine may have cores. Also gives their ids."""
    usual, before = CpuKernels(), {thread.id for thread in psutil.Process().threads()}
    with build.library_file(usual.path) as file:
        copy = shutil.copy(file, tmp_path_factory.mktemp("library"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(library, "_load", library._load.__wrapped__)
        patch.setattr(library, "thread_count", lambda: 7)
        patch.setattr(library, "library_file", lambda _: nullcontext(copy))
        return CpuKernels(), {thread.id for thread in psutil.Process().threads()} - before


def test_many_threads_and_callers_do_each_task_once_and_give_the_same_bits(crowded):
    kernels, usual = crowded[0], CpuKernels()
    matrix, x = usual.pack(Matrix(torch.randn(1024, 64))), torch.randn(20, 64)

    def sums(kernel_set, tokens):
        total = torch.zeros(tokens, 1024)
        for _ in range(500):
            kernel_set.linear(x[:tokens], matrix, add_to=total)
        return total

    expected = sums(usual, 20)
    with ThreadPoolExecutor(3) as pool:
        totals = [*pool.map(lambda tokens: sums(kernels, tokens), (1, 5, 20)), sums(kernels, 2)]
    assert kernels.threads == 7
    assert all(torch.equal(total, expected[: len(total)]) for total in totals)


@pytest.mark.skipif(not psutil.LINUX, reason="reads the threads' states from /proc")
def test_idle_threads_sleep(crowded):
    kernels, workers = crowded
    kernels.linear(torch.ones(1, 64), kernels.pack(Matrix(torch.ones(1024, 64))))
    deadline = time.monotonic() + 30
    while {psutil.Process(worker).status() for worker in workers} != {psutil.STATUS_SLEEPING}:
        assert time.monotonic() < deadline
        time.sleep(0.01)
    assert len(workers) == 6


def test_the_bandwidth_is_one_that_memory_could_have():
    assert 1e7 < read_bandwidth() < 1e13
