// Selects the GEMM tile for a format of weights.
#pragma once

#include "gemm_float.h"
#include "gemm_fp8.h"
#include "gemm_integer.h"

// Calls `body` with a value of the GEMM type for `format`.
template <class Body> INLINE void with_gemm(Format format, Body body) {
    if (format == INT8) return body(IntegerGemm<8>{});
    if (format == INT4) return body(IntegerGemm<4>{});
    if (format == FP8) return body(Fp8Gemm{});
    with_float_type(format, [&](auto weight) { body(FloatGemm<decltype(weight)>{}); });
}
