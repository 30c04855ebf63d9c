"""What is refused before it can cost much."""

MAX_BYTES = 2**25  # of one file
MAX_PIXELS = 2**26  # of one image, as its header states them
MAX_BYTES_IN_ALL, MAX_PIXELS_IN_ALL = 2**28, 2**31  # of a request's images
FETCH_SECONDS, FETCH_SECONDS_IN_ALL = 10.0, 30.0
MAX_REDIRECTS = 5


class Unusable(Exception):
    """Why an image cannot be used, as a clause. It quotes nothing of the client's, since a model may be shown it."""


def check_bytes(count: int) -> None:
    if count > MAX_BYTES:
        raise Unusable(f"its file is larger than {MAX_BYTES >> 20} MiB")
