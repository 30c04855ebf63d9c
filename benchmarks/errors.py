"""The one error that the benchmarks show to a user."""


class BenchError(Exception):
    """A benchmark cannot go on. The message names the cause."""
