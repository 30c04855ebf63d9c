"""Limits on images, which are checked before any costly work."""

# An image's file may have this many bytes.
MAX_BYTES = 2**25
# An image may have this many pixels, by the size that its header states.
MAX_PIXELS = 2**26
# These limit all the images of a request together.
MAX_BYTES_IN_ALL, MAX_PIXELS_IN_ALL = 2**28, 2**31
FETCH_SECONDS, FETCH_SECONDS_IN_ALL = 10.0, 30.0
MAX_REDIRECTS = 5


class Unusable(Exception):
    """An image cannot be used. The message is a clause that quotes no client input, since the model may see it."""


def check_bytes(count: int) -> None:
    if count > MAX_BYTES:
        raise Unusable(f"its file is larger than {MAX_BYTES >> 20} MiB")
