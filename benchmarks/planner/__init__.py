"""`pagemill plan`: what a model will do on a device, from its config.json alone."""

from pagemill.benchmarks.planner.cli import main

__all__ = ["main"]
