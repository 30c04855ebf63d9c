// DFlash 2's convolution and selector. kernels/reference/__init__.py has their contracts.
#include "step.h"
#include "threads.h"

// x and out: [tokens, width]. offsets: [tokens, 2, taps, groups]. base: [taps, width].
EXPORT void convolve(const float* x, const float* offsets, const float* base, const int32_t* rows, int64_t tokens,
                     int64_t width, int64_t taps, int64_t groups, int64_t side, int64_t add, float* out) {
    const int64_t channels = width / groups;
    parallel(tokens, true, [&](int64_t token) {
        const float* own = offsets + (token * 2 + side) * taps * groups;
        for (int64_t group = 0; group < groups; group++)
            for (int64_t i = group * channels, end = i + channels; i < end; i += LANES) {
                Floats total = add ? load(out + token * width + i, end - i) : Floats{};
                for (int64_t tap = 0; tap < taps && tap <= token && rows[token - tap] == rows[token]; tap++) {
                    const Floats weight = load(base + tap * width + i, end - i) + own[tap * groups + group];
                    total = fma(weight, load(x + (token - tap) * width + i, end - i), total);
                }
                store(out + token * width + i, total, end - i);
            }
    });
}

// logits: [rows, width]. values and ids: [rows, top_k], largest first. If too few logits are finite, the rest are id 0.
EXPORT void top_logits(const float* logits, int64_t rows, int64_t width, int64_t token_count, int64_t top_k,
                       float* values, int64_t* ids) {
    parallel(rows, true, [&](int64_t row) {
        const float* x = logits + row * width;
        float* best = values + row * top_k;
        int64_t* best_ids = ids + row * top_k;
        for (int64_t k = 0; k < top_k; k++) best[k] = -INFINITY, best_ids[k] = 0;
        for (int64_t first = 0; first < token_count; first += LANES) {
            if (largest(load(x + first, token_count - first)) <= best[top_k - 1]) continue;
            for (int64_t id = first; id < lesser<int64_t>(first + LANES, token_count); id++) {
                if (!(x[id] > best[top_k - 1])) continue;
                int64_t k = top_k - 1;
                for (; k > 0 && x[id] > best[k - 1]; k--) best[k] = best[k - 1], best_ids[k] = best_ids[k - 1];
                best[k] = x[id], best_ids[k] = id;
            }
        }
    });
}

namespace {

template <class Weight> INLINE Floats load_code(const Weight* from, int64_t count) {
    Weight copy[LANES] = {};
    memcpy(copy, from, lesser<int64_t>(count, LANES) * sizeof(Weight));
    return load(copy);
}

template <class Weight> float affinity(const Weight* before, const float* projected, const Weight* next, int64_t rank) {
    Floats total{};
    for (int64_t i = 0; i < rank; i += LANES) {
        const Floats context = load_code(before + i, rank - i) * load(projected + i, rank - i);
        total = fma(context, load_code(next + i, rank - i), total);
    }
    return sum(total);
}

}  // namespace

// logits and candidates: [tokens, top_k]. projected: [tokens, rank]. The codebooks are [vocabulary, rank], in `format`.
EXPORT void select_drafts(const Batch& batch, const float* logits, const int64_t* candidates, const float* projected,
                          int64_t top_k, int64_t rank, Format format, const void* predecessor, const void* successor) {
    with_float_type(format, [&](auto weight) {
        using Codes = const decltype(weight)*;
        parallel(batch.decode_rows, true, [&](int64_t row) {
            for (int64_t i = batch.offset[row] + 1; i < batch.offset[row] + batch.count[row]; i++) {
                const Codes before = Codes(predecessor) + batch.token[i - 1] * rank;
                float best = -INFINITY;
                batch.token[i] = 0;
                for (int64_t at = i * top_k; at < (i + 1) * top_k; at++) {
                    const Codes next = Codes(successor) + candidates[at] * rank;
                    const float score = logits[at] + affinity(before, projected + i * rank, next, rank);
                    if (score > best) best = score, batch.token[i] = candidates[at];
                }
            }
        });
    });
}
