// The parameters of an attention layer, as in kernels/weights.py. The head size is a multiple of LANES.
#pragma once

#include "step.h"

struct Attention {
    int64_t layer, heads, gated, first_position, pairs;
    const float *query_norm, *key_norm, *rotary;
    float query_eps, key_eps;

    // These count heads within a token's projection, which holds queries (with their gates), keys and values.
    int64_t query_at(int64_t head) const { return head * (1 + gated); }
    int64_t row_heads(const Layout& layout) const { return query_at(heads) + 2 * layout.kv_heads; }
};
