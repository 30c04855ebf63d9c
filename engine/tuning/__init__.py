"""Autotuning and the Triton kernels' self-test. The start reaches both through `tune.tune`."""
