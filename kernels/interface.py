"""The type of any kernel backend. Every backend inherits from the reference, whose docstrings are the contracts."""

from pagemill.kernels.reference import ReferenceKernels

Kernels = ReferenceKernels
