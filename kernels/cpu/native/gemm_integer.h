// GEMM tiles for int8 and int4 weights. Activations are quantised to int8 by group, so a group's sum is exact.
#pragma once

#include "dot.h"
#include "tile.h"

template <int BITS> struct IntegerGemm {
#if defined(PATH_AVX512)
    static constexpr int TOKENS = 8, FEW = 4;
#else
    static constexpr int TOKENS = 4, FEW = 1;
#endif
    using Dot = ByteDot<BITS>;
    // One byte holds this many codes.
    static constexpr int PARTS = 8 / BITS;

    struct Input {
        // For int4, these are in the order of a word's nibbles: the four low ones, and then the four high ones.
        int8_t values[GROUP];
        float scale;
        // A sum starts from this, which cancels the zero point. If the matrix has zeros, it is first multiplied by
        // them.
        int32_t start;
    };

    static void prepare(Input& input, const float* x, const Matrix& matrix) {
        Floats top{}, nan_flag{}, total{};
        for (int i = 0; i < GROUP; i += LANES) {
            top = greater(top, magnitude(load(x + i)));
            // Integers cannot hold NaN, so a value that is not finite makes the scale NaN.
            nan_flag += load(x + i) * 0;
        }
        float most = largest(top), inverse = most > 1e-30f ? 127 / most : 0;
        for (int i = 0; i < GROUP; i += LANES) {
            Floats rounded = load(x + i) * inverse + ROUNDER;
            total += rounded - ROUNDER;
            store_low_bytes(input.values + i, rounded);
        }
        if (BITS == 4)
            for (int i = 0; i < GROUP; i += 8) write(input.values + i, evens_first(read<uint64_t>(input.values + i)));
        input.scale = most / 127 + sum(nan_flag);
        const int zero = matrix.zeros ? 1 : (1 << (BITS - 1)) - Dot::BIAS;
        input.start = std::isnan(input.scale) ? 0 : -(int)sum(total) * zero;
    }

    static INLINE void store_low_bytes(int8_t* to, Floats x) {
        typedef int8_t Bytes __attribute__((vector_size(LANES)));
        write(to, __builtin_convertvector(__builtin_convertvector((Words)x, Shorts), Bytes));
    }

    // Bytes 0 1 2 3 4 5 6 7 become 0 2 4 6 1 3 5 7.
    static INLINE uint64_t evens_first(uint64_t bytes) {
        uint64_t swap = (bytes ^ bytes >> 8) & 0x0000FF000000FF00;
        bytes ^= swap | swap << 8;
        swap = (bytes ^ bytes >> 16) & 0x00000000FFFF0000;
        return bytes ^ (swap | swap << 16);
    }

    template <int M, int V> static void multiply(const Tile& tile) {
        const Matrix& matrix = tile.matrix;
        Floats totals[M][V] = {};
        Reader<V> panels(tile);
        int64_t first_scale[V];
        FOR_UNROLLED (int v = 0; v < V; v++) first_scale[v] = tile.panel[v] * matrix.scale_count * LANES;
        const Input* x = static_cast<const Input*>(tile.inputs);
        const int64_t span = matrix.groups / matrix.scale_count, next_scales = matrix.scale_count * LANES;
        int64_t scale = 0, left = span;
        for (int64_t groups = matrix.groups; groups--; x += TOKENS) {
            auto start = [&](int m, int v) {
                Ints start = (Ints)splat_word(&x[m].start);
                return matrix.zeros ? start * ((Ints)upcast(matrix.zeros + first_scale[v] + scale) - Dot::BIAS) : start;
            };
            Ints dots[M][V];
            FOR_UNROLLED (int m = 0; m < M; m++)
                FOR_UNROLLED (int v = 0; v < V; v++) dots[m][v] = Dot::begin(start(m, v));
            FOR_ROLLED (int i = 0; i < GROUP; i += 4 * PARTS, panels.advance(sizeof(Words))) {
                FOR_UNROLLED (int part = 0; part < PARTS; part++) {
                    Words w[V];
                    FOR_UNROLLED (int v = 0; v < V; v++) {
                        Words bytes = read<Words>(panels[v]);
                        w[v] = Dot::codes(BITS == 8 ? bytes : bytes >> 4 * part & 0x0F0F0F0F);
                    }
                    FOR_UNROLLED (int m = 0; m < M; m++) {
                        Words values = splat_word(x[m].values + i + 4 * part);
                        FOR_UNROLLED (int v = 0; v < V; v++) dots[m][v] = Dot::add(dots[m][v], w[v], values);
                    }
                }
            }
            FOR_UNROLLED (int v = 0; v < V; v++) {
                const Float16* scales = matrix.scales + first_scale[v] + scale;
                prefetch(scales + next_scales);
                Floats w = load(scales);
                FOR_UNROLLED (int m = 0; m < M; m++)
                    totals[m][v] = fma(to_floats(Dot::end(dots[m][v], start(m, v))), w * x[m].scale, totals[m][v]);
            }
            if (--left == 0) left = span, scale += LANES;
        }
        FOR_UNROLLED (int m = 0; m < M; m++)
            FOR_UNROLLED (int v = 0; v < V; v++) tile.out[m * V + v] = totals[m][v];
    }
};
