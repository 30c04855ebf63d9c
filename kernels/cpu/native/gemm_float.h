// GEMM tiles for float32, float16 and bfloat16 weights.
#pragma once

#include "tile.h"

template <class Weight> struct FloatGemm {
#if defined(PATH_AVX512)
    static constexpr int TOKENS = 8, FEW = 4;
#else
    static constexpr int TOKENS = 6, FEW = 2;
#endif
#if defined(PATH_AVX512_BF16)
    // The bfloat16 dot product instruction does two columns in each lane, with activations rounded to bfloat16.
    static constexpr bool PAIRED = std::is_same_v<Weight, BFloat16>;
#else
    static constexpr bool PAIRED = false;
#endif
    // One vector of weights holds this many columns.
    static constexpr int STEP = std::is_same_v<Weight, BFloat16> ? 2 : 1;
    using Input = std::conditional_t<PAIRED, BFloat16, float>[GROUP];

    static void prepare(Input& input, const float* x) {
        for (int i = 0; i < GROUP; i += LANES) store(input + i, load(x + i));
    }

    static INLINE Floats weights(const Weight* from, int column) {
        if constexpr (STEP == 1) return load(from);
        Words pairs = read<Words>(from);
        return (Floats)(PAIRED ? pairs : column ? pairs & 0xFFFF0000 : pairs << 16);
    }

    static INLINE Floats multiply_add(Floats total, Floats weights, const void* x) {
#if defined(PATH_AVX512_BF16)
        if (PAIRED) return _mm512_dpbf16_ps(total, (__m512bh)weights, (__m512bh)splat_word(x));
#endif
        return fma(weights, splat(read<float>(x)), total);
    }

    template <int M, int V> static void multiply(const Tile& tile) {
        Floats totals[M][V] = {};
        Reader<V> panels(tile);
        const Input* x = static_cast<const Input*>(tile.inputs);
        for (int64_t groups = tile.matrix.groups; groups--; x += TOKENS) {
            FOR_ROLLED (int i = 0; i < GROUP; i += STEP, panels.advance(STEP * LANES * sizeof(Weight))) {
                FOR_UNROLLED (int column = 0; column < (PAIRED ? 1 : STEP); column++) {
                    Floats w[V];
                    FOR_UNROLLED (int v = 0; v < V; v++) w[v] = weights((const Weight*)panels[v], column);
                    FOR_UNROLLED (int m = 0; m < M; m++)
                        FOR_UNROLLED (int v = 0; v < V; v++)
                            totals[m][v] = multiply_add(totals[m][v], w[v], &x[m][i + column]);
                }
            }
        }
        FOR_UNROLLED (int m = 0; m < M; m++)
            FOR_UNROLLED (int v = 0; v < V; v++) tile.out[m * V + v] = totals[m][v];
    }
};
