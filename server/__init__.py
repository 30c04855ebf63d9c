"""The server handles HTTP and text. It imports no torch, so it starts at once and never holds up the device.

`LLM` is the project's one public class. It runs the engine in this process, so it is imported only when asked for.
"""

from typing import Any


def __getattr__(name: str) -> Any:
    if name == "LLM":
        from pagemill.server.llm import LLM

        return LLM
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
