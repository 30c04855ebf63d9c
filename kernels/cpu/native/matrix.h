// A packed matrix.
//
// Rows are taken LANES at a time, as a panel, and a panel is transposed so that one vector holds the same columns of
// all its rows: one column of float32 or float16, two of bfloat16, four of int8, eight of int4. Scales and zeros are
// laid out likewise. A product then reads memory in order, and each output is summed in one lane from the first column
// to the last, so its bits do not depend on how many tokens there are.
#pragma once

#include "simd.h"

constexpr int GROUP = 32;  // columns that are processed, and whose activations are quantised, together

struct Matrix {
    Format format;
    int64_t rows, columns;
    int64_t groups;       // of GROUP columns in a row, counting the padding
    int64_t scale_count;  // in a row
    const char* data;
    const Float16* scales;
    const uint8_t* zeros;  // or null
    const float* bias;     // or null

    int64_t panels() const { return ceil_div(rows, LANES); }
    int64_t panel_bytes() const { return groups * GROUP * LANES * bits() / 8; }
    int bits() const { return format == FLOAT32 ? 32 : format == INT8 ? 8 : format == INT4 ? 4 : 16; }
};
