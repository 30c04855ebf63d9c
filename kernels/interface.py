"""The type of any kernel set. Every set inherits from the reference, whose docstrings are the contracts."""

from pagemill.kernels.reference import ReferenceKernels

Kernels = ReferenceKernels
