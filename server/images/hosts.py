"""Which threads may download from which host. Each host has its own, so a slow one holds up only its own requests."""

import threading

NO_HOST, SEVERAL_HOSTS = "", "*"
_THREAD = threading.local()


class WrongThread(Exception):
    """The work must start again in the threads of the host that this names."""


def reserve_thread(host: str | None) -> None:
    """The calling thread is for this host's downloads. A thread that was never reserved may download from any."""
    _THREAD.host = host


def check_thread(host: str) -> None:
    """Call it before a download. All work that needs several hosts shares one set of threads."""
    own = getattr(_THREAD, "host", None)
    if own == NO_HOST:
        raise WrongThread(host)
    if own not in (None, host, SEVERAL_HOSTS):
        raise WrongThread(SEVERAL_HOSTS)
