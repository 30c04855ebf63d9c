// A product cut into tasks, each a few panels times all the tokens. Linear layers and experts share it.
#pragma once

#include "products.h"
#include "threads.h"

constexpr int64_t FETCH_AHEAD = 4096;    // bytes, when the weights are read only once
constexpr int64_t SHARED_ITEMS = 16384;  // fewer are not worth sharing among threads

// For one token of 8-bit or wider weights, where the core only waits for memory: a Zen 4 is faster with this distance.
#if defined(PATH_AVX512_BF16)
constexpr int64_t FETCH_NEAR = 1024;
#else
constexpr int64_t FETCH_NEAR = FETCH_AHEAD;
#endif

enum Ending : int64_t { PLAIN, SWIGLU, ADD };

struct Product {
    const Matrix& matrix;
    const float* x;  // [tokens, columns]
    int64_t tokens;
    const float* norm;  // or null
    float eps;
    Ending ending;
    float* out;  // [tokens, stride], of which this matrix makes the first `width`
    int64_t stride;

    int64_t width() const { return ending == SWIGLU ? matrix.rows / 2 : matrix.rows; }
};

// Writes a token's `P::Input` for each group, `stride` apart.
template <class P> void prepare_token(const Product& product, int64_t token, typename P::Input* inputs, int stride) {
    static thread_local Scratch scratch;
    const Matrix& matrix = product.matrix;
    const float* x = product.x + token * matrix.columns;
    if (product.norm || matrix.columns % GROUP) {
        float* copy = scratch.get<float>(matrix.groups * GROUP);
        memset(copy + matrix.columns, 0, (matrix.groups * GROUP - matrix.columns) * sizeof(float));
        if (product.norm)
            rms_norm(copy, x, product.norm, product.eps, matrix.columns);
        else
            memcpy(copy, x, matrix.columns * sizeof(float));
        x = copy;
    }
    for (int64_t group = 0; group < matrix.groups; group++)
        P::prepare(inputs[group * stride], x + group * GROUP, matrix);
}

// Tiles of 4 panels are compiled for each count of tokens, and those of 2 for even counts: an idle token costs less
// than the time to compile them all.
template <class P, int V, int M> INLINE void multiply(const Tile& tile, int64_t tokens) {
    constexpr int SMALLER = V == MAX_PANELS ? M - 1 : M - 2;
    if constexpr (SMALLER > 0)
        if (tokens <= SMALLER) return multiply<P, V, SMALLER>(tile, tokens);
    P::template multiply<M, V>(tile);
}

// Writes the results of a tile's first `owned` panels; any others only fill it up. With SwiGLU they come in pairs, one
// from each half of the matrix.
inline void finish(const Product& product, const Tile& tile, int panels, int64_t owned, int64_t first_token,
                   int64_t tokens) {
    const Matrix& matrix = product.matrix;
    const int64_t width = product.width();
    for (int v = 0; matrix.bias && v < panels; v++) {
        Floats bias = load(matrix.bias + tile.panel[v] * LANES, matrix.rows - tile.panel[v] * LANES);
        for (int64_t m = 0; m < tokens; m++) tile.out[m * panels + v] += bias;
    }
    for (int v = 0; v < owned; v += product.ending == SWIGLU ? 2 : 1) {
        int64_t row = tile.panel[v] * LANES;
        for (int64_t m = 0; m < tokens; m++) {
            float* out = product.out + (first_token + m) * product.stride + row;
            Floats y = tile.out[m * panels + v];
            if (product.ending == SWIGLU) y = silu(y) * tile.out[m * panels + v + 1];
            if (product.ending == ADD) y += load(out, width - row);
            store(out, y, width - row);
        }
    }
}

// A pass is one tile's worth of tokens. The tasks' inputs are [passes, groups, TOKENS].
template <class P> struct Tiling {
    const Product& product;
    const Matrix& matrix = product.matrix;
    const int64_t passes = ceil_div(product.tokens, P::TOKENS), pass_inputs = matrix.groups * P::TOKENS;
    const int panels = product.tokens <= P::FEW ? MAX_PANELS : 2, halves = product.ending == SWIGLU ? 2 : 1;
    const int64_t half = matrix.panels() / halves, tasks = ceil_div(half, panels / halves);
    const int64_t bytes = matrix.panel_bytes(), pace = ceil_div(matrix.unit_bytes() * LANES, passes);
    const int64_t distance = product.tokens == 1 && matrix.bits() >= 8 ? FETCH_NEAR : FETCH_AHEAD;

    int64_t first_input(int64_t token) const { return token / P::TOKENS * pass_inputs + token % P::TOKENS; }

    void run(int64_t task, const typename P::Input* inputs) const {
        Floats out[P::TOKENS * MAX_PANELS];
        Tile tile{matrix, {}, nullptr, 0, pace, out};
        // A tile's panels lie far apart, and the next task's follow them, so memory is read as a few long streams.
        int64_t owned = 0;
        for (int v = 0; v < panels; v++) {
            const int64_t index = task + v / halves * tasks;
            tile.panel[v] = lesser(index, half - 1) + v % halves * half;
            owned += index < half;
        }
        for (int64_t pass = 0; pass < passes; pass++) {
            // Each pass fetches its part of the next task's weights, so that memory and arithmetic overlap.
            tile.inputs = inputs + pass * pass_inputs;
            tile.ahead = passes == 1 ? distance : bytes + bytes * pass / passes;
            int64_t first = pass * P::TOKENS, count = lesser<int64_t>(P::TOKENS, product.tokens - first);
            for (int64_t m = first; m < first + count; m++)
                for (int v = 0; v < panels; v += halves)
                    prefetch(product.out + m * product.stride + tile.panel[v] * LANES);
            panels == MAX_PANELS ? multiply<P, MAX_PANELS, P::FEW>(tile, count)
                                 : multiply<P, 2, P::TOKENS>(tile, count);
            finish(product, tile, panels, owned, first, count);
        }
    }
};
