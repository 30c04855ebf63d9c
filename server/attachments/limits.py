"""Limits on attachments, which are checked before any costly work."""

# A file may have this many bytes, pages and characters of text.
MAX_BYTES, MAX_PAGES, MAX_CHARACTERS = 2**25, 2000, 2**23
# An image may have this many pixels, by the size that its header states.
MAX_PIXELS = 2**26
# These limit all the attachments of a request together.
MAX_BYTES_IN_ALL, MAX_PIXELS_IN_ALL = 2**28, 2**31
FETCH_SECONDS, FETCH_SECONDS_IN_ALL = 10.0, 30.0
MAX_REDIRECTS = 5
# A request's worker process may take this long for one page, and for all of its files.
PAGE_SECONDS, WORKER_SECONDS_IN_ALL = 20.0, 180.0
WORKER_BYTES = 2**31

DAMAGED = "its file is damaged or cut short"
TOO_MANY_PIXELS = f"it has more than {MAX_PIXELS:,} pixels"


class Unusable(Exception):
    """A file cannot be used. The message is a clause that quotes no client input, since the model may see it."""


def check_bytes(count: int) -> None:
    if count > MAX_BYTES:
        raise Unusable(f"its file is larger than {MAX_BYTES >> 20} MiB")


def check_pages(count: int) -> None:
    if count > MAX_PAGES:
        raise Unusable(f"it has more than {MAX_PAGES:,} pages. Send it in parts")


def check_characters(count: int) -> None:
    if count > MAX_CHARACTERS:
        raise Unusable(f"it has more than {MAX_CHARACTERS:,} characters of text. Send it in parts")
