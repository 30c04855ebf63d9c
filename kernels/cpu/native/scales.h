// Upcasts the scales of an integer matrix to one form, so that all integer formats share their GEMM tiles:
//
//     weight = (code - middle) * scale - min
//
// `middle` is the middle of the codes' range. With a table, the table's value takes the place of `code - middle`.
#pragma once

#include "matrix.h"

// Each array has a vector for every `Matrix::scaled_columns()` columns of a panel, `stride` vectors apart.
struct Scales {
    Floats* scales;
    // This is written only if the matrix has mins.
    Floats* mins;
    int64_t stride;
};

inline void read_separate_scales(const Matrix& matrix, int64_t panel, Scales out) {
    const int64_t count = matrix.scale_count, repeats = matrix.groups / count, middle = 1 << (matrix.bits() - 1);
    const Float16* scales = matrix.scales + panel * count * LANES;
    const uint8_t* zeros = matrix.zeros ? matrix.zeros + panel * count * LANES : nullptr;
    for (int64_t index = 0, at = 0; index < count; index++) {
        prefetch_near(scales + (count + index) * LANES);
        const Floats scale = load(scales + index * LANES);
        for (int64_t repeat = 0; repeat < repeats; repeat++, at += out.stride) {
            out.scales[at] = scale;
            if (zeros) out.mins[at] = (to_floats((Ints)upcast(zeros + index * LANES)) - (float)middle) * scale;
        }
    }
}

template <Subscales KIND, bool MINS> void read_header(const Matrix& matrix, int64_t panel, int64_t ahead, Scales out) {
    const BlockLayout layout = *matrix.layout;
    const char* scales = matrix.data + panel * matrix.panel_bytes();
    const char* subscales = scales + (layout.row_bytes - layout.scales_at) * LANES;
    const int64_t blocks = matrix.columns / layout.block, groups = layout.block / layout.group;
    const float middle = 1 << (layout.bits - 1);
    for (int64_t block = 0, at = 0; block < blocks; block++, scales += (1 + MINS) * LANES * sizeof(Float16)) {
        prefetch_near(scales + ahead);
        const Floats scale = KIND == E4M3_SUBSCALES ? load((const float*)scales) : load((const Float16*)scales);
        const Floats min = MINS ? load((const Float16*)scales + LANES) : Floats{};
        for (int64_t group = 0; group < groups; group++, at += out.stride, subscales += (1 + MINS) * LANES) {
            const auto subscale = [&](int entry) {
                if (KIND == NO_SUBSCALES) return splat(1);
                if (KIND == E4M3_SUBSCALES) return load((const E4M3*)subscales);
                return load((const int8_t*)subscales + entry * LANES);
            };
            if (KIND != NO_SUBSCALES) prefetch_near(subscales + ahead);
            const Floats product = scale * subscale(0);
            out.scales[at] = product;
            if (MINS) out.mins[at] = fma(product, splat(-middle), min * subscale(1));
        }
    }
}

// Reads a panel's scales. In the block format, it also prefetches as many bytes from `ahead` past the panel's start.
inline void read_scales(const Matrix& matrix, int64_t panel, int64_t ahead, Scales out) {
    if (!matrix.layout) return read_separate_scales(matrix, panel, out);
    const bool mins = matrix.layout->mins;
    auto read = mins ? read_header<NO_SUBSCALES, true> : read_header<NO_SUBSCALES, false>;
    if (matrix.layout->subscales == INT8_SUBSCALES)
        read = mins ? read_header<INT8_SUBSCALES, true> : read_header<INT8_SUBSCALES, false>;
    if (matrix.layout->subscales == E4M3_SUBSCALES) read = read_header<E4M3_SUBSCALES, false>;
    read(matrix, panel, ahead, out);
}
