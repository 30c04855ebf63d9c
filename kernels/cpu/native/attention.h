// The parameters of an attention layer, as in kernels/weights.py. The head size is a multiple of LANES.
#pragma once

#include "step.h"

struct Attention {
    int64_t layer, heads, gated, first_position, pairs, causal;
    int64_t window, ring_first, ring_pages, ring_stride, block_pages;  // These are 0 without a ring.
    const float *query_norm, *key_norm, *rotary;
    float query_eps, key_eps;

    // These count heads within a token's projection, which holds queries (with their gates), keys and values.
    int64_t query_at(int64_t head) const { return head * (1 + gated); }
    int64_t row_heads(const Layout& layout) const { return query_at(heads) + 2 * layout.kv_heads; }

    // Returns the first position that the query at `position` sees.
    int64_t lowest(int64_t position) const {
        return window ? greater<int64_t>(position - window + 1, 0) : first_position;
    }

    // Returns the keys of the 64 tokens that include `position`.
    template <class T> T* keys(const Step& step, int64_t slot, int64_t head, int64_t position) const {
        const int64_t index = position / BLOCK_TOKENS;
        if (!window) return step.keys<T>(step.slots.kv_blocks[slot * step.slots.most_blocks + index], layer, head);
        const int64_t page = ring_first + index % ring_pages * ring_stride;
        const int64_t block = step.slots.state_blocks[slot * step.layout.state_blocks + page / block_pages];
        return step.keys<T>(block, page % block_pages, head);
    }
};
