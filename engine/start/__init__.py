"""From options to a runner that is ready: preflight, sizing, the choice of kernels, their self-test, and warm-up."""
