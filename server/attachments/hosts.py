"""Ties download threads to hosts. Each host has its own threads, so a slow one delays only its own requests."""

import threading

NO_HOST, SEVERAL_HOSTS = "", "*"
# Worker processes count as one more host, so that a slow PDF delays no request that has only images.
WORKERS = "/workers"
_THREAD = threading.local()


class WrongThread(Exception):
    """Tells the caller to run the work again in the threads of the host that the exception names."""


def reserve_thread(host: str | None) -> None:
    """Reserves the calling thread for this host's downloads. An unreserved thread may download from any host."""
    _THREAD.host = host


def check_thread(host: str) -> None:
    """Raises WrongThread unless this thread may download from `host`.

    Requests to several hosts share one thread pool.
    """
    own = getattr(_THREAD, "host", None)
    if own == NO_HOST:
        raise WrongThread(host)
    if own not in (None, host, SEVERAL_HOSTS):
        raise WrongThread(SEVERAL_HOSTS)
