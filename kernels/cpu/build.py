"""Compiling the native code for this processor, once."""

import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

SOURCES = Path(__file__).with_name("native")
FLAGS = ["-std=c++17", "-O2", "-shared", "-fPIC", "-pthread", "-fvisibility=hidden", "-fno-exceptions"]
FLAGS += ["-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing", "-pipe"]
AVX2 = ("avx2", "fma", "f16c")
AVX512 = (*AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512_vnni")
# Best first, each with the features that it needs as /proc/cpuinfo names them.
PATHS = {
    "avx512_bf16": (*AVX512, "avx512_bf16"),
    "avx512": AVX512,
    "avx2": AVX2,
    "portable": (),
}
REMEDY = (
    "Install a C++17 compiler (`apt install g++`, `dnf install gcc-c++` or `xcode-select --install`), "
    "or name one in the CXX environment variable."
)


class Unavailable(Exception):
    """The native code cannot be built here. The message gives the remedy."""


def runnable_paths() -> list[str]:
    """Those that this processor can run, best first."""
    try:
        features = set(Path("/proc/cpuinfo").read_text().split())
    except OSError:
        features = set()
    return [path for path, needs in PATHS.items() if features.issuperset(needs)]


@contextmanager
def library_file(path: str) -> Iterator[Path]:
    """The compiled library: from the cache, or else built, and kept if the cache can be written."""
    digest = hashlib.sha256(repr((flags(path), platform.machine(), platform.libc_ver())).encode())
    for source in sorted([*SOURCES.glob("*.h"), *SOURCES.glob("*.cpp")]):
        digest.update(source.read_bytes())
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "pagemill").absolute()
    cached = cache / f"cpu-{path}-{digest.hexdigest()[:16]}.so"
    if os.access(cached, os.R_OK):
        yield cached
        return
    with _work_folder(cache) as folder:
        built = Path(folder, cached.name)
        compile_library(_compiler(), path, built)
        # Synced and then renamed, so that neither a power cut nor a start at the same moment meets half a file.
        with built.open("rb") as file:
            os.fsync(file)
        yield built.replace(cached) if built.parent.parent == cache else built


def flags(path: str) -> list[str]:
    return [*FLAGS, f"-DPATH_{path.upper()}", *(f"-m{feature.replace('_', '')}" for feature in PATHS[path])]


def compile_library(compiler: list[str], path: str, target: Path) -> None:
    # As one unit, because the compiler spends longer on the system's headers than on most of the files.
    unit = "".join(f'#include "{source.name}"\n' for source in sorted(SOURCES.glob("*.cpp")))
    command = [*compiler, *flags(path), "-I", str(SOURCES), "-x", "c++", "-", "-o", str(target)]
    try:
        done = subprocess.run(command, input=unit, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise Unavailable(f"The compiler {compiler[0]} cannot be run ({error.strerror}). {REMEDY}") from None
    if done.returncode:
        lines = done.stderr.splitlines() or [f"exit status {done.returncode}"]
        cause = next((line for line in lines if "error" in line), lines[-1])
        raise Unavailable(f"{compiler[0]} cannot compile the CPU kernels ({cause.strip()}). {REMEDY}")


def _compiler() -> list[str]:
    if named := shlex.split(os.environ.get("CXX", "")):
        return named
    for name in ("c++", "g++", "clang++"):
        if shutil.which(name):
            return [name]
    raise Unavailable(f"No C++ compiler was found for the CPU kernels. {REMEDY}")


def _work_folder(cache: Path) -> tempfile.TemporaryDirectory[str]:
    try:
        cache.mkdir(parents=True, exist_ok=True)
        return tempfile.TemporaryDirectory(dir=cache)
    except OSError:
        pass
    try:
        return tempfile.TemporaryDirectory()
    except OSError:
        raise Unavailable(
            f"The CPU kernels cannot be written to {cache}. Set XDG_CACHE_HOME to a writable folder."
        ) from None
