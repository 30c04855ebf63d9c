// Selects the GEMM tile for a format of weights.
#pragma once

#include "gemm_float.h"
#include "gemm_fp8.h"
#include "gemm_integer.h"

// Calls `body` with a value of the GEMM type for `matrix`.
template <class Body> INLINE void with_gemm(const Matrix& matrix, Body body) {
    if (matrix.format == FP8) return body(Fp8Gemm{});
    if (!matrix.integer())
        return with_float_type(matrix.format, [&](auto weight) { body(FloatGemm<decltype(weight)>{}); });
    if (matrix.bits() == 8) return body(IntegerGemm<8>{});
    if (matrix.bits() == 6) return body(IntegerGemm<6, 16>{});
    if (matrix.bits() == 5) return body(IntegerGemm<5>{});
    const bool table = matrix.layout && matrix.layout->table;
    if (matrix.scaled_columns() == 16) return table ? body(IntegerGemm<4, 16, true>{}) : body(IntegerGemm<4, 16>{});
    return table ? body(IntegerGemm<4, GROUP, true>{}) : body(IntegerGemm<4>{});
}
