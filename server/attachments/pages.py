"""What passes between the server and its worker process: a job, and the pages or pixels that come of it."""

import msgspec


class Page(msgspec.Struct, tag=True, frozen=True):
    """One page of a file. A photo has only one. So has a text file, whose page has no pixels."""

    # This is the page's position among the file's pages or frames.
    index: int = 0
    width: int = 0
    height: int = 0
    text: str = ""


class Pixels(msgspec.Struct, tag=True):
    width: int
    height: int
    rgb: bytes


class Job(msgspec.Struct):
    """Asks for the pixels of these pages, each at its given size. With no pages, it asks for the list of them."""

    content: bytes
    is_pdf: bool
    pages: list[Page]


class Done(msgspec.Struct, tag=True):
    # This is the message of an `Unusable`, if the job has failed.
    error: str = ""
