// A packed matrix.
//
// Rows are taken LANES at a time, as a panel, and a panel is transposed so that one vector holds the same columns of
// all its rows: one column of float32 or float16, two of bfloat16 or FP8, four of int8, eight of int4. Scales and
// zeros are laid out likewise, unless a block of rows shares them. A product then reads memory in order, and each output
// is summed in one lane from the first column to the last, so its bits do not depend on how many tokens there are.
#pragma once

#include "simd.h"

constexpr int GROUP = 32;  // columns that are processed, and whose activations are quantised, together

struct Matrix {
    Format format;
    int64_t rows, columns;
    int64_t groups;       // of GROUP columns in a row, counting the padding
    int64_t scale_count;  // in a row
    int64_t block_rows;   // that share their scales: 1, or a multiple of LANES
    const char* data;
    const Float16* scales;  // floats in FP8: see `fp8_scales`
    const uint8_t* zeros;  // or null
    const float* bias;     // or null
    const Matrix* tail;    // or null: dense rows, whose outputs follow

    int64_t panels() const { return ceil_div(rows, LANES); }
    int64_t panel_bytes() const { return groups * GROUP * LANES * bits() / 8; }
    int bits() const { return format == FLOAT32 ? 32 : format == INT4 ? 4 : format >= INT8 ? 8 : 16; }
    int unit_bytes() const { return format == FLOAT16 || format == FP8 ? 2 : 4; }  // of a row, in one vector

    // `count` rows from `first`, which begins a panel and a block. Without the bias and the tail.
    Matrix slice(int64_t first, int64_t count) const {
        const int64_t scale_items = first / block_rows * scale_count * (format == FP8 ? 2 : 1);
        Matrix part{format, count, columns, groups, scale_count, block_rows, data + first / LANES * panel_bytes()};
        if (scales) part.scales = scales + scale_items;
        if (zeros) part.zeros = zeros + first * scale_count;
        return part;
    }

    // A panel's scales number `index`.
    INLINE Floats fp8_scales(int64_t panel, int64_t index) const {
        const float* all = (const float*)scales;
        if (block_rows == 1) return load(all + (panel * scale_count + index) * LANES);
        return splat(all[panel * LANES / block_rows * scale_count + index]);
    }
};
