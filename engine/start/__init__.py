"""Starts an executor from the options: preflight checks, loading, sizing, autotuning, the self-test and warm-up."""
