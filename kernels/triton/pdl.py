"""Programmatic dependent launch: from sm_90, a kernel may start while the one before it is still running.

Every kernel calls `await_inputs` once, on every path. Until then it writes nothing and reads only weights. A kernel
that ended without waiting would let the next one overtake the one before it.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


def _has_pdl(_semantic=None):
    """Returns whether this kernel is being compiled with `launch_pdl`. The interpreter passes no `_semantic`."""
    return tl.constexpr(_semantic is not None and _semantic.builder.options.launch_pdl)


_has_pdl.__triton_builtin__ = True  # type: ignore[attr-defined]


@triton.jit
def await_inputs(HOLD_NEXT: tl.constexpr = False):
    """Waits until all earlier kernels have ended, and lets the next one start.

    A GEMM passes HOLD_NEXT, so that no further kernels queue up on the SMs while it is itself waiting.
    """
    if _has_pdl():
        if not HOLD_NEXT:
            gdc_launch_dependents()
        gdc_wait()
        if HOLD_NEXT:
            gdc_launch_dependents()
