"""Autotuning and the Triton kernels' self-test. Startup calls both through `tune.tune`."""
