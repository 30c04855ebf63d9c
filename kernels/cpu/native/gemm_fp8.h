// GEMM tiles for FP8 weights. They are upcast in registers, activations stay in float32, and scales are applied to the
// partial sums.
#pragma once

#include "gemm_float.h"

// The input format and the tile sizes are inherited from float32 weights.
struct Fp8Gemm : FloatGemm<float> {
    static INLINE Floats weights(const char* from, int column) {
        const Shorts pairs = read<Shorts>(from);
        return from_e4m3((SignedShorts)(column ? pairs : pairs << 8) >> 1);
    }

    template <int M, int V> static void multiply(const Tile& tile) {
        const Matrix& matrix = tile.matrix;
        Reader<V> panels(tile);
        const Input* x = static_cast<const Input*>(tile.inputs);
        const int64_t span = matrix.groups / matrix.scale_count;
        FOR_UNROLLED (int i = 0; i < M * V; i++) tile.out[i] = Floats{};
        for (int64_t scale = 0; scale < matrix.scale_count; scale++) {
            Floats totals[M][V] = {};
            for (int64_t groups = span; groups--; x += TOKENS) {
                FOR_ROLLED (int i = 0; i < GROUP; i += 2, panels.advance(sizeof(Shorts))) {
                    FOR_UNROLLED (int column = 0; column < 2; column++) {
                        Floats w[V];
                        FOR_UNROLLED (int v = 0; v < V; v++) w[v] = weights(panels[v], column);
                        FOR_UNROLLED (int m = 0; m < M; m++)
                            FOR_UNROLLED (int v = 0; v < V; v++)
                                totals[m][v] = fma(w[v], splat(x[m][i + column]), totals[m][v]);
                    }
                }
            }
            FOR_UNROLLED (int v = 0; v < V; v++) {
                const Floats factor = matrix.fp8_scales(tile.panel[v], scale) * E4M3_FACTOR;
                FOR_UNROLLED (int m = 0; m < M; m++)
                    tile.out[m * V + v] = fma(totals[m][v], factor, tile.out[m * V + v]);
            }
        }
    }
};
