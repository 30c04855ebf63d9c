// GEMM tiles for integer weights. Activations are quantised to int8 by group, so a group's sum is exact.
#pragma once

#include "dot.h"
#include "tile.h"

// A code has BITS bits, and COLUMNS columns share a scale. With TABLE, a code is the index of an int8 value.
template <int BITS, int COLUMNS = GROUP, bool TABLE = false> struct IntegerGemm {
#if defined(PATH_AVX512) || defined(PATH_ARM_DOTPROD)
    static constexpr int TOKENS = 8, FEW = 4;
#else
    static constexpr int TOKENS = 4, FEW = 1;
#endif
    static constexpr int VALUE_BITS = TABLE ? 8 : BITS, PARTS = GROUP / COLUMNS;
    using Dot = ByteDot<VALUE_BITS>;
    using Sum = typename Dot::Sum;

    struct Input {
        int8_t values[GROUP];
        float scale;
        // For each part of COLUMNS columns, these are the start of its `Dot::Sum`, and minus its activations' sum.
        uint32_t start[PARTS];
        float negated_sum[PARTS];
    };

    static void prepare(Input& input, const float* x) {
        Words top{};
        for (int i = 0; i < GROUP; i += LANES) top = greater(top, (Words)magnitude(load(x + i)));
        // As integers, the bits of NaN exceed those of any number. So a value that is not finite reaches the scale.
        const float most = reduce((Floats)top, [](Floats a, Floats b) { return (Floats)greater((Words)a, (Words)b); });
        const float inverse = most > 1e-30f ? 127 / most : 0;
        for (int i = 0; i < GROUP; i += LANES) store_low_bytes(input.values + i, load(x + i) * inverse + ROUNDER);
        input.scale = most / 127 + most * 0;
        for (int part = 0; part < PARTS; part++) {
            Sum total{};
            FOR_UNROLLED (int i = 0; i < COLUMNS; i += 4)
                total = Dot::add(total, Words{} + 0x01010101, splat_word(input.values + part * COLUMNS + i));
            input.start[part] = ((Words)(-total * Dot::EXCESS))[0];
            input.negated_sum[part] = -Dot::end(total)[0] * input.scale;
        }
    }

    static INLINE void store_low_bytes(int8_t* to, Floats x) {
        write(to, __builtin_convertvector(__builtin_convertvector((Words)x, Shorts), SignedBytes));
    }

    static INLINE Words operand_table(const Matrix& matrix) {
        ByteVector values;
        for (size_t at = 0; at < sizeof values; at += 16) memcpy((char*)&values + at, matrix.layout->table, 16);
        return Dot::operand((Words)values ^ 0x80808080);
    }

    // Returns the operand of four of the eight columns at `codes`. Their fifth bits are the lowest two of each byte of
    // `high`.
    static INLINE Words operand(const char* codes, int half, Words high, Words table) {
        if (BITS == 8) return Dot::operand(read<Words>(codes + half * sizeof(Words)));
        const Words low = read<Words>(codes) >> 4 * half & 0x0F0F0F0F;
        if (TABLE) return look_up(table, low);
        return BITS == 5 ? low | (high << (4 - half) & 0x10101010) : low;
    }

    // Returns the operand of one quarter of a group of 6-bit codes.
    static INLINE Words six_bits(const char* codes, int quarter) {
        const auto vector = [&](int index) { return read<Words>(codes + index * sizeof(Words)); };
        if (quarter < 3) return vector(quarter) & 0x3F3F3F3F;
        return (vector(0) >> 6 & 0x03030303) | (vector(1) >> 4 & 0x0C0C0C0C) | (vector(2) >> 2 & 0x30303030);
    }

    // Adds the COLUMNS columns at `panels`, and moves past them. `values(m)` points to token m's activations.
    template <int M, int V, class Values>
    static INLINE void add_columns(TileSums<VALUE_BITS, M, V>& sums, Reader<V>& panels, Values values, Words table) {
        if constexpr (BITS == 6) {
            FOR_UNROLLED (int i = 0; i < COLUMNS; i += 8)
                sums.add([&](int v, int half) { return six_bits(panels[v], i / 4 + half); },
                         [&](int m) { return values(m) + i; });
            FOR_UNROLLED (int vector = 0; vector < 3; vector++) panels.advance(sizeof(Words));
        } else {
            Words high[V] = {};
            if (BITS == 5) {
                FOR_UNROLLED (int v = 0; v < V; v++) high[v] = read<Words>(panels[v]);
                panels.advance(sizeof(Words));
            }
            FOR_ROLLED (int i = 0; i < COLUMNS; i += 8) {
                sums.add([&](int v, int half) { return operand(panels[v], half, high[v], table); },
                         [&](int m) { return values(m) + i; });
                panels.advance(sizeof(Words));
                if (BITS == 8) panels.advance(sizeof(Words));
                FOR_UNROLLED (int v = 0; v < V; v++) high[v] >>= 2;
            }
        }
    }

    template <int M, int V> static void multiply(const Tile& tile) {
        Floats totals[M][V] = {};
        const Input* x = static_cast<const Input*>(tile.inputs);
        const Floats *scales = tile.scales, *mins = tile.mins;
        for (int64_t group = 0; mins && group < tile.matrix.groups; group++)
            FOR_ROLLED (int part = 0; part < PARTS; part++, mins += V)
                FOR_UNROLLED (int m = 0; m < M; m++)
                    FOR_UNROLLED (int v = 0; v < V; v++)
                        totals[m][v] = fma(mins[v], splat(x[group * TOKENS + m].negated_sum[part]), totals[m][v]);

        const Words table = TABLE ? operand_table(tile.matrix) : Words{};
        Reader<V> panels(tile);
        for (int64_t groups = tile.matrix.groups; groups--; x += TOKENS) {
            FOR_ROLLED (int part = 0; part < PARTS; part++, scales += V) {
                TileSums<VALUE_BITS, M, V> sums([&](int m) { return x[m].start + part; });
                add_columns(sums, panels, [&](int m) { return x[m].values + part * COLUMNS; }, table);
                FOR_UNROLLED (int m = 0; m < M; m++)
                    FOR_UNROLLED (int v = 0; v < V; v++)
                        totals[m][v] = fma(sums.result(m, v), scales[v] * x[m].scale, totals[m][v]);
            }
        }
        FOR_UNROLLED (int m = 0; m < M; m++)
            FOR_UNROLLED (int v = 0; v < V; v++) tile.out[m * V + v] = totals[m][v];
    }
};
