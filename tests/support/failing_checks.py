"""Checks that go wrong in each way, importable by the process that runs them."""

import os
import time

from pagemill.engine.check.findings import Finding


def raises(bench):
    yield Finding("before", "ok")
    raise RuntimeError("an illegal memory access was encountered\nadvice")


def dies(bench):
    yield Finding("before", "ok")
    os._exit(9)


def hangs(bench):
    time.sleep(600)
    yield Finding("late", "ok")


def passes(bench):
    yield Finding("after", "ok")
