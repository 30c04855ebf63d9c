// The packed layout of a weight matrix.
//
// Every LANES rows form a panel. A panel is transposed, so that one vector holds the same columns of all its rows: one
// column of float32 or float16, two of bfloat16 or FP8, four of int8, or eight of int4. Scales and zeros have the same
// layout, unless a block of rows shares them. A GEMM then reads memory in order. Each output is summed in one lane from
// the first column to the last, so it is bitwise independent of the number of tokens.
#pragma once

#include "simd.h"

// Columns are processed in groups of this size. A group's quantised activations share one scale.
constexpr int GROUP = 32;

struct Matrix {
    Format format;
    int64_t rows, columns;
    // A row has this many groups of GROUP columns, padding included.
    int64_t groups;
    // A row has this many scales.
    int64_t scale_count;
    // This many rows share their scales. It is 1, or a multiple of LANES.
    int64_t block_rows;
    const char* data;
    // For FP8 weights this points to float32 values, which `fp8_scales` reads.
    const Float16* scales;
    // The next three may be null. `tail` has unquantised rows, whose outputs follow those of this matrix.
    const uint8_t* zeros;
    const float* bias;
    const Matrix* tail;

    int64_t panels() const { return ceil_div(rows, LANES); }
    int64_t panel_bytes() const { return groups * GROUP * LANES * bits() / 8; }
    int bits() const { return format == FLOAT32 ? 32 : format == INT4 ? 4 : format >= INT8 ? 8 : 16; }
    // Returns the bytes of each row that one vector holds.
    int unit_bytes() const { return format == FLOAT16 || format == FP8 ? 2 : 4; }

    // Returns `count` rows without the bias and the unquantised `tail` rows. `first` must be the start of a panel and
    // of a block.
    Matrix slice(int64_t first, int64_t count) const {
        const int64_t scale_items = first / block_rows * scale_count * (format == FP8 ? 2 : 1);
        Matrix part{format, count, columns, groups, scale_count, block_rows, data + first / LANES * panel_bytes()};
        if (scales) part.scales = scales + scale_items;
        if (zeros) part.zeros = zeros + first * scale_count;
        return part;
    }

    // Returns scale number `index` of each row in a panel.
    INLINE Floats fp8_scales(int64_t panel, int64_t index) const {
        const float* all = (const float*)scales;
        if (block_rows == 1) return load(all + (panel * scale_count + index) * LANES);
        return splat(all[panel * LANES / block_rows * scale_count + index]);
    }
};
