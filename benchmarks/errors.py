"""The error that the benchmarks report to the user."""


class BenchError(Exception):
    """A benchmark cannot go on. The message names the cause."""
