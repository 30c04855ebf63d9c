// The tile product for each format of weights.
#pragma once

#include "product_float.h"
#include "product_fp8.h"
#include "product_integer.h"

// Calls `body` with a value of the product for `format`.
template <class Body> INLINE void with_product(Format format, Body body) {
    if (format == INT8) return body(IntegerProduct<8>{});
    if (format == INT4) return body(IntegerProduct<4>{});
    if (format == FP8) return body(Fp8Product{});
    with_float_type(format, [&](auto weight) { body(FloatProduct<decltype(weight)>{}); });
}
