"""One-off measurements behind docs/performance.md. Each runs as `python -m pagemill.benchmarks.studies.NAME`."""
