// Splits a GEMM into tasks, each of which is a few panels (blocks of LANES rows, see matrix.h) times all the tokens.
// Linear layers and experts share it.
#pragma once

#include "gemm.h"
#include "scales.h"
#include "threads.h"

// This is the prefetch distance in bytes when the weights are read only once.
constexpr int64_t FETCH_AHEAD = 4096;
// An operation on fewer items than this runs on one thread.
constexpr int64_t SHARED_ITEMS = 16384;

// With few tokens the GEMM is memory-bound. These shorter distances measured faster on a Zen 5 and on a Zen 3.
#if defined(PATH_AVX512_BF16)
constexpr int64_t FETCH_NEAR = 1536;
#elif defined(PATH_AVX2)
constexpr int64_t FETCH_NEAR = 512;
#else
constexpr int64_t FETCH_NEAR = FETCH_AHEAD;
#endif

// GATED is the second half of a SwiGLU whose halves are separate matrices. The output already holds the gate.
enum Epilogue : int64_t { PLAIN, SWIGLU, ADD, GATED };

struct Gemm {
    const Matrix& matrix;
    const float* x;  // [tokens, columns]
    int64_t tokens;
    // This is null if no norm is fused.
    const float* norm;
    float eps;
    Epilogue epilogue;
    // The output is [tokens, stride], and this matrix writes the first `width()` columns.
    float* out;
    int64_t stride;

    int64_t width() const { return epilogue == SWIGLU ? matrix.rows / 2 : matrix.rows; }
};

// Writes a token's `P::Input` for each group, `stride` apart.
template <class P> void prepare_token(const Gemm& gemm, int64_t token, typename P::Input* inputs, int stride) {
    static thread_local Scratch scratch;
    const Matrix& matrix = gemm.matrix;
    const float* x = gemm.x + token * matrix.columns;
    if (gemm.norm || matrix.columns % GROUP) {
        float* copy = scratch.get<float>(matrix.groups * GROUP);
        memset(copy + matrix.columns, 0, (matrix.groups * GROUP - matrix.columns) * sizeof(float));
        if (gemm.norm)
            rms_norm(copy, x, gemm.norm, gemm.eps, matrix.columns);
        else
            memcpy(copy, x, matrix.columns * sizeof(float));
        x = copy;
    }
    for (int64_t group = 0; group < matrix.groups; group++) P::prepare(inputs[group * stride], x + group * GROUP);
}

// Tiles of 4 panels are compiled for every number of tokens, and tiles of 2 panels only for even numbers. Padding by
// one token costs little, and saves compile time.
template <class P, int V, int M> INLINE void multiply(const Tile& tile, int64_t tokens) {
    constexpr int SMALLER = V == MAX_PANELS ? M - 1 : M - 2;
    if constexpr (SMALLER > 0)
        if (tokens <= SMALLER) return multiply<P, V, SMALLER>(tile, tokens);
    P::template multiply<M, V>(tile);
}

// Writes the results of a tile's first `owned` panels (blocks of LANES rows). Any others are padding. With SwiGLU the
// panels come in pairs, one from each half of the matrix.
inline void finish(const Gemm& gemm, const Tile& tile, int panels, int64_t owned, int64_t first_token, int64_t tokens) {
    const Matrix& matrix = gemm.matrix;
    const int64_t width = gemm.width();
    for (int v = 0; matrix.bias && v < panels; v++) {
        Floats bias = load(matrix.bias + tile.panel[v] * LANES, matrix.rows - tile.panel[v] * LANES);
        for (int64_t m = 0; m < tokens; m++) tile.out[m * panels + v] += bias;
    }
    for (int v = 0; v < owned; v += gemm.epilogue == SWIGLU ? 2 : 1) {
        int64_t row = tile.panel[v] * LANES;
        for (int64_t m = 0; m < tokens; m++) {
            float* out = gemm.out + (first_token + m) * gemm.stride + row;
            Floats y = tile.out[m * panels + v];
            if (gemm.epilogue == SWIGLU) y = silu(y) * tile.out[m * panels + v + 1];
            if (gemm.epilogue == ADD) y += load(out, width - row);
            if (gemm.epilogue == GATED) y *= silu(load(out, width - row));
            store(out, y, width - row);
        }
    }
}

// Upcasts the scales of a tile's panels once, for all its passes. They are valid until this thread's next call.
inline void add_scales(Tile& tile, int panels, int64_t ahead) {
    static thread_local Scratch scratch;
    const Matrix& matrix = tile.matrix;
    const int64_t count = matrix.columns / matrix.scaled_columns() * panels;
    Floats *scales = scratch.get<Floats>(2 * count), *mins = scales + count;
    for (int v = 0; v < panels; v++) read_scales(matrix, tile.panel[v], ahead, {scales + v, mins + v, panels});
    tile.scales = scales;
    tile.mins = matrix.has_mins() ? mins : nullptr;
}

// A pass multiplies as many tokens as one tile holds. The tasks' inputs are [passes, groups, TOKENS].
template <class P> struct Tiling {
    const Gemm& gemm;
    const Matrix& matrix = gemm.matrix;
    const int64_t passes = ceil_div(gemm.tokens, P::TOKENS), pass_inputs = matrix.groups * P::TOKENS;
    const int panels = gemm.tokens <= P::FEW ? MAX_PANELS : 2, halves = gemm.epilogue == SWIGLU ? 2 : 1;
    const int64_t half = matrix.panels() / halves, tasks = ceil_div(half, panels / halves);
    const int64_t bytes = matrix.panel_bytes(), code_bytes = bytes - matrix.header_bytes();
    const int64_t pace = ceil_div(matrix.unit_bytes() * LANES, passes);
    const int64_t distance = panels == MAX_PANELS ? FETCH_NEAR : FETCH_AHEAD;

    int64_t first_input(int64_t token) const { return token / P::TOKENS * pass_inputs + token % P::TOKENS; }

    void run(int64_t task, const typename P::Input* inputs) const {
        Floats out[P::TOKENS * MAX_PANELS];
        Tile tile{matrix, {}, nullptr, 0, pace, out, nullptr, nullptr};
        // A tile's panels lie far apart, and the next task's follow them, so memory is read as a few long streams.
        int64_t owned = 0;
        for (int v = 0; v < panels; v++) {
            const int64_t index = task + v / halves * tasks;
            tile.panel[v] = lesser(index, half - 1) + v % halves * half;
            owned += index < half;
        }
        if (matrix.integer()) add_scales(tile, panels, passes == 1 ? distance : bytes);
        for (int64_t pass = 0; pass < passes; pass++) {
            // Each pass fetches its part of the next task's weights, so that memory and arithmetic overlap.
            tile.inputs = inputs + pass * pass_inputs;
            tile.ahead = passes == 1 ? distance : bytes + code_bytes * pass / passes;
            int64_t first = pass * P::TOKENS, count = lesser<int64_t>(P::TOKENS, gemm.tokens - first);
            for (int64_t m = first; m < first + count; m++)
                for (int v = 0; v < panels; v += halves) prefetch(gemm.out + m * gemm.stride + tile.panel[v] * LANES);
            panels == MAX_PANELS ? multiply<P, MAX_PANELS, P::FEW>(tile, count)
                                 : multiply<P, 2, P::TOKENS>(tile, count);
            finish(gemm, tile, panels, owned, first, count);
        }
    }
};
