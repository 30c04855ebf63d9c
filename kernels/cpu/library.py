"""Loads the compiled library, and declares the argument types of its functions."""

import ctypes
import os
from contextlib import suppress
from ctypes import c_float, c_int64, c_void_p
from functools import cache

from pagemill.kernels.cpu.build import Unavailable, library_file, runnable_paths
from pagemill.kernels.cpu.cores import thread_count

PATH_VARIABLE = "PAGEMILL_CPU_PATH"
ARGUMENTS = {"p": c_void_p, "i": c_int64, "f": c_float}
SIGNATURES = {
    "start_threads": "i",
    "panel_rows": "",
    "read_memory": "pi",
    "quantize": "ipiipipp",
    "convert_blocks": "ipiiipp",
    "pack": "p",
    "embed": "ppip",
    "norm": "piipfp",
    "linear": "ppipfip",
    "choose_experts": "ppiiipp",
    "experts": "ppppiip",
    "lora": "pppipp",
    "attention_prologue": "pppppp",
    "attention": "ppppppp",
    "full_attention": "ipiiiiiip",
    "deltanet": "pppppp",
    "begin_step": "pp",
    "sample": "pppiiipp",
    "rescore": "ppiip",
    "convolve": "ppppiiiiiip",
    "top_logits": "piiiipp",
    "select_drafts": "ppppiiipp",
    "end_step": "ppppp",
    "copy_blocks": "ppi",
}


class Library(ctypes.CDLL):
    path: str
    threads: int


# These are the libraries that this process has loaded.
LOADED: list[Library] = []


def load(path: str | None = None) -> Library:
    """Loads the named code path, or else the fastest that both the processor and the compiler support."""
    runnable = runnable_paths()
    if path := path or os.environ.get(PATH_VARIABLE):
        if path not in runnable:
            choices = ", ".join(runnable)
            raise Unavailable(f"This processor has no {path!r} path. Set {PATH_VARIABLE} to one of: {choices}.")
        return _load(path)
    for path in runnable[:-1]:
        with suppress(Unavailable):
            return _load(path)
    return _load(runnable[-1])


@cache
def _load(path: str) -> Library:
    with library_file(path) as file:
        try:
            library = Library(str(file))
        except OSError as error:
            raise Unavailable(
                f"The CPU kernels cannot be loaded ({error}). Delete that file, or point XDG_CACHE_HOME elsewhere."
            ) from None
    for name, signature in SIGNATURES.items():
        function = getattr(library, name)
        function.argtypes, function.restype = [ARGUMENTS[letter] for letter in signature], c_int64
    library.path, library.threads = path, library.start_threads(thread_count())
    LOADED.append(library)
    return library
