import ctypes
import errno
import os
import platform
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from pagemill.kernels.cpu import CpuKernels, Unavailable, build, library


@pytest.fixture
def source(tmp_path, monkeypatch):
    """Replaces the kernels' sources with one small file, and empties the cache."""
    monkeypatch.setattr(build, "SOURCES", tmp_path)
    monkeypatch.setattr(library, "LOADED", [])
    monkeypatch.setattr(library, "_load", library._load.__wrapped__)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "a cache"))
    monkeypatch.delenv(library.PATH_VARIABLE, raising=False)
    file = tmp_path / "answer.cpp"
    file.write_text('extern "C" __attribute__((visibility("default"))) int answer() { return 1; }\n')
    return file


def answer(_=None):
    with build.library_file("portable") as file:
        return ctypes.CDLL(str(file)).answer()


def test_starts_at_the_same_moment_leave_one_file_that_needs_no_compiler(source, monkeypatch):
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(answer, range(4))) == [1] * 4
    assert len(list((source.parent / "a cache" / "pagemill").iterdir())) == 1
    monkeypatch.setenv("PATH", "")
    assert answer() == 1


def test_a_changed_source_is_compiled_again(source):
    assert answer() == 1
    source.write_text(source.read_text().replace("1", "2"))
    assert answer() == 2


def test_a_cache_that_cannot_be_written_is_done_without(source, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(source))
    assert answer() == 1


def test_a_full_cache_is_done_without_and_keeps_no_half_file(source, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    assert answer() == 1 and not list((source.parent / "a cache" / "pagemill").iterdir())


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("PATH", "", r"No C\+\+ compiler.*apt install"),
        ("CXX", "no-such-compiler", "no-such-compiler cannot be run.*apt install"),
        ("CXX", "false", "false cannot compile.*apt install"),
        ("CXX", f"sh -c 'echo ld: {os.strerror(errno.ENOSPC)} >&2; exit 1'", "No space left.*set TMPDIR[^+]*$"),
        ("CXX", f"sh -c 'echo ld: {os.strerror(errno.EDQUOT)} >&2; exit 1'", "quota exceeded.*set TMPDIR[^+]*$"),
        (library.PATH_VARIABLE, "altivec", "no 'altivec' path.*portable"),
    ],
)
def test_what_stops_a_build_is_named_with_its_remedy(source, monkeypatch, variable, value, message):
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv(variable, value)
    with pytest.raises(Unavailable, match=message):
        CpuKernels()


def test_a_damaged_library_is_named(source):
    with build.library_file("portable") as file:
        file.write_bytes(b"")
    with pytest.raises(Unavailable, match=f"{file.name}.*Delete"):
        CpuKernels(path="portable")


def test_a_compiler_too_old_for_the_best_path_builds_a_later_one(source, monkeypatch):
    monkeypatch.setattr(library, "SIGNATURES", {})
    export = 'extern "C" __attribute__((visibility("default"))) int start_threads() { return 1; }'
    source.write_text(f"#ifndef PATH_PORTABLE\n#error too old\n#endif\n{export}\n")
    assert library.load().path == "portable"


@pytest.mark.parametrize(
    ("listed", "paths"),
    [
        ("hw.optional.arm.FEAT_DotProd: 1\nhw.optional.arm.FEAT_I8MM: 1\n", ["arm_i8mm", "arm_dotprod", "portable"]),
        ("hw.optional.arm.FEAT_DotProd: 1\nhw.optional.arm.FEAT_I8MM: 0\n", ["arm_dotprod", "portable"]),
        ("", ["portable"]),
    ],
)
def test_a_mac_gets_the_paths_that_sysctl_allows(monkeypatch, listed, paths):
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: subprocess.CompletedProcess([], 0, listed))
    assert build.runnable_paths() == paths
