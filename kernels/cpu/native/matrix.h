// The packed layout of a weight matrix.
//
// Every LANES rows form a panel. A panel is transposed, so that one vector holds the same columns of all its rows: one
// column of float32 or float16, two of bfloat16 or FP8, four of 8-bit codes, or eight of 4-bit codes. Of those eight,
// the low nibbles are the first four. Scales and zeros have the same layout, unless a block of rows shares them. A GEMM
// then reads memory in order. Each output is summed in one lane from the first column to the last, so it is bitwise
// independent of the number of tokens.
//
// In the block format (kernels/blocks.py), a panel starts with a header: its scales, and then its subscales. The codes
// follow. With 5 bits, each group starts with one vector of its fifth bits. With 6 bits, a group is three vectors of
// four columns each, and the top two bits of their bytes make up the last four columns, lowest first.
#pragma once

#include "simd.h"

// Columns are processed in groups of this size. A group's quantised activations share one scale.
constexpr int GROUP = 32;

enum Subscales : int64_t { NO_SUBSCALES, INT8_SUBSCALES, E4M3_SUBSCALES };

struct BlockLayout {
    int64_t bits, group, block;
    Subscales subscales;
    int64_t mins;
    // These are the offsets of the planes in a row that is not packed yet. The codes are at 0.
    int64_t high_bits_at, subscales_at, scales_at, row_bytes;
    // This holds the values of the 16 codes, or is null.
    const int8_t* table;
};

struct Matrix {
    Format format;
    int64_t rows, columns;
    // A row has this many groups of GROUP columns, padding included.
    int64_t groups;
    // A row has this many scales. It is 0 in the block format.
    int64_t scale_count;
    // This many rows share their scales. It is 1, or a multiple of LANES.
    int64_t block_rows;
    const char* data;
    // For FP8 weights this points to float32 values, which `fp8_scales` reads.
    const Float16* scales;
    // The next four may be null. The outputs of `tail` follow those of this matrix.
    const uint8_t* zeros;
    const float* bias;
    const Matrix* tail;
    const BlockLayout* layout;

    int64_t panels() const { return ceil_div(rows, LANES); }
    int64_t panel_bytes() const { return layout ? layout->row_bytes * LANES : groups * GROUP * LANES * bits() / 8; }
    int64_t header_bytes() const { return layout ? (layout->row_bytes - layout->subscales_at) * LANES : 0; }
    int bits() const {
        if (layout) return layout->bits;
        return format == FLOAT32 ? 32 : format == INT4 ? 4 : format >= INT8 ? 8 : 16;
    }
    // Returns the bytes of each row that one vector holds.
    int unit_bytes() const { return format == FLOAT16 || format == FP8 ? 2 : 4; }
    int64_t outputs() const { return rows + (tail ? tail->outputs() : 0); }

    bool integer() const { return format == INT8 || format == INT4 || format == BLOCKS; }
    // Returns whether an integer matrix has offsets, besides a zero point in the middle of its codes.
    bool has_mins() const { return layout ? layout->mins : zeros != nullptr; }
    // Returns the number of columns that an integer GEMM multiplies by each scale.
    int64_t scaled_columns() const { return layout ? layout->group : GROUP; }

    // Returns `count` rows without the bias and the tail. `first` must be the start of a panel and of a block.
    Matrix slice(int64_t first, int64_t count) const {
        const int64_t scale_items = first / block_rows * scale_count * (format == FP8 ? 2 : 1);
        Matrix part{format, count, columns, groups, scale_count, block_rows, data + first / LANES * panel_bytes()};
        if (scales) part.scales = scales + scale_items;
        if (zeros) part.zeros = zeros + first * scale_count;
        part.layout = layout;
        return part;
    }

    // Returns scale number `index` of each row in a panel.
    INLINE Floats fp8_scales(int64_t panel, int64_t index) const {
        const float* all = (const float*)scales;
        if (block_rows == 1) return load(all + (panel * scale_count + index) * LANES);
        return splat(all[panel * LANES / block_rows * scale_count + index]);
    }
};
