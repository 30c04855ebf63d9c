"""Compiles the C++ kernels for this processor, and caches the library."""

import errno
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

SOURCES = Path(__file__).with_name("native")
FLAGS = ["-std=c++17", "-O2", "-shared", "-fPIC", "-pthread", "-fvisibility=hidden", "-fno-exceptions"]
FLAGS += ["-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing", "-pipe"]
AVX2 = ("avx2", "fma", "f16c")
AVX512 = (*AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512_vnni")
# The code paths, fastest first, each with the CPU features that it needs, as /proc/cpuinfo names them.
PATHS = {
    "avx512_bf16": (*AVX512, "avx512_bf16"),
    "avx512": AVX512,
    "avx2": AVX2,
    "arm_i8mm": ("asimddp", "i8mm"),
    "arm_dotprod": ("asimddp",),
    "portable": (),
}
# The compiler and macOS have other names for Arm's features.
ARM_EXTENSIONS = {"asimddp": "dotprod", "i8mm": "i8mm"}
REMEDY = (
    "Install a C++17 compiler (`apt install g++`, `dnf install gcc-c++` or `xcode-select --install`), "
    "or name one in the CXX environment variable."
)
SPACE_REMEDY = "Free some space in the temporary folder, or set TMPDIR to a writable folder that has room."


class Unavailable(Exception):
    """The C++ kernels cannot be built or loaded on this machine. The message gives the remedy."""


def runnable_paths() -> list[str]:
    """Returns the code paths that this processor supports, fastest first."""
    features = _features()
    return [path for path, needs in PATHS.items() if features.issuperset(needs)]


def _features() -> set[str]:
    try:
        if platform.system() != "Darwin":
            return set(Path("/proc/cpuinfo").read_text().split())
        listed = subprocess.run(["/usr/sbin/sysctl", "hw.optional.arm"], capture_output=True, text=True).stdout.lower()
        return {feature for feature, name in ARM_EXTENSIONS.items() if f"feat_{name}: 1" in listed}
    except OSError:
        return set()


@contextmanager
def library_file(path: str) -> Iterator[Path]:
    """Yields the compiled library's file. On a cache miss it is built, and then cached if the cache is writable."""
    digest = hashlib.sha256(repr((flags(path), platform.machine(), platform.libc_ver())).encode())
    for source in sorted([*SOURCES.glob("*.h"), *SOURCES.glob("*.cpp")]):
        digest.update(source.read_bytes())
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "pagemill").absolute()
    cached = cache / f"cpu-{path}-{digest.hexdigest()[:16]}.so"
    if os.access(cached, os.R_OK):
        yield cached
        return
    try:
        folder = tempfile.TemporaryDirectory()
    except OSError as error:
        raise Unavailable(f"The CPU kernels cannot be built ({error.strerror}). {SPACE_REMEDY}") from None
    with folder:
        built = Path(folder.name, cached.name)
        compile_library(_compiler(), path, built)
        with suppress(OSError):
            _store(built, cached)
        yield cached if os.access(cached, os.R_OK) else built


def flags(path: str) -> list[str]:
    if path.startswith("arm"):
        target = ["+".join(["-march=armv8.2-a", *(ARM_EXTENSIONS[feature] for feature in PATHS[path])])]
    else:
        target = [f"-m{feature.replace('_', '')}" for feature in PATHS[path]]
    return [*FLAGS, f"-DPATH_{path.upper()}", *target]


def compile_library(compiler: list[str], path: str, target: Path) -> None:
    # All files are compiled as one unit, because parsing the system headers takes longer than most of the files.
    unit = "".join(f'#include "{source.name}"\n' for source in sorted(SOURCES.glob("*.cpp")))
    command = [*compiler, *flags(path), "-I", str(SOURCES), "-x", "c++", "-", "-o", str(target)]
    # The compiler's messages are matched below, so they must be in English.
    env = os.environ | {"LC_ALL": "C"}
    try:
        done = subprocess.run(command, input=unit, capture_output=True, text=True, errors="replace", env=env)
    except OSError as error:
        raise Unavailable(f"The compiler {compiler[0]} cannot be run ({error.strerror}). {REMEDY}") from None
    if done.returncode:
        for full in map(os.strerror, (errno.ENOSPC, errno.EDQUOT)):
            if full in done.stderr:
                raise Unavailable(f"The CPU kernels cannot be built in {target.parent.parent} ({full}). {SPACE_REMEDY}")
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


def _store(built: Path, cached: Path) -> None:
    """Syncs and then renames, so that neither a power cut nor a concurrent start can see a partial file."""
    cached.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cached.parent) as folder:
        copy = Path(shutil.copy(built, folder))
        with copy.open("rb") as file:
            os.fsync(file)
        copy.replace(cached)
