// Packs a matrix into panels (see matrix.h), and reads single rows back out, for embedding lookups and for rescoring
// drafts.
#include "scales.h"
#include "threads.h"

namespace {

// A panel's rows, copied aside so that the panel can be written in place.
struct PanelRows {
    char* out;
    int64_t row_bytes;
    const char* rows;

    PanelRows(const void* data, int64_t panel, int64_t row_bytes)
        : out((char*)data + panel * LANES * row_bytes), row_bytes(row_bytes) {
        static thread_local Scratch scratch;
        rows = (const char*)memcpy(scratch.get<char>(LANES * row_bytes), out, LANES * row_bytes);
    }

    // Writes the bytes from `first` to `stop` of all the rows, transposed in units of `Unit`.
    template <class Unit> INLINE void gather(void* to, int64_t first, int64_t stop) const {
        const int64_t stride = row_bytes;
        for (const char *from = rows + first, *end = rows + stop; from < end; from += sizeof(Unit))
            FOR_UNROLLED (int lane = 0; lane < LANES; lane++, to = (Unit*)to + 1)
                write(to, read<Unit>(from + lane * stride));
    }
    template <class Unit> INLINE void append(int64_t first, int64_t stop) {
        gather<Unit>(out, first, stop);
        out += (stop - first) * LANES;
    }
    INLINE void append(Words vector) {
        write(out, vector);
        out += sizeof vector;
    }
};

template <class Unit> void transpose_panels(const void* data, int64_t panels, int64_t units) {
    const int64_t bytes = units * sizeof(Unit);
    parallel(panels, true, [&](int64_t panel) { PanelRows(data, panel, bytes).append<Unit>(0, bytes); });
}

void pack_int4(const Matrix& matrix, int64_t panel) {
    PanelRows rows(matrix.data, panel, matrix.columns / 2);
    char* at = rows.out;
    rows.append<uint32_t>(0, rows.row_bytes);
    // Nibbles 0 1 2 3 4 5 6 7 become 0 4 1 5 2 6 3 7.
    for (; at < rows.out; at += sizeof(Words)) {
        Words codes = read<Words>(at), swap = (codes ^ codes >> 8) & 0x0000FF00;
        codes ^= swap | swap << 8;
        swap = (codes ^ codes >> 4) & 0x00F000F0;
        write(at, codes ^ (swap | swap << 4));
    }
}

void pack_blocks(const Matrix& matrix, int64_t panel) {
    const BlockLayout& layout = *matrix.layout;
    PanelRows rows(matrix.data, panel, layout.row_bytes);
    if (layout.subscales == E4M3_SUBSCALES)
        rows.append<float>(layout.scales_at, layout.row_bytes);
    else
        rows.append<Float16>(layout.scales_at, layout.row_bytes);
    rows.append<uint8_t>(layout.subscales_at, layout.scales_at);
    if (layout.bits == 8) return rows.append<uint32_t>(0, matrix.columns);
    for (int64_t group = 0; group < matrix.groups; group++) {
        // The low nibbles of these four vectors are the first 16 columns.
        Words nibbles[4], high[2] = {};
        rows.gather<uint32_t>(nibbles, group * GROUP / 2, (group + 1) * GROUP / 2);
        const int64_t high_bytes = (layout.bits - 4) * GROUP / 8, high_at = layout.high_bits_at + group * high_bytes;
        rows.gather<uint32_t>(high, high_at, high_at + high_bytes);
        const auto low = [&](int column) { return nibbles[column / 4 % 4] >> column / 16 * 4 & 0x0F0F0F0F; };
        const auto six = [&](int column) {
            return low(column) | (high[column / 16] >> column % 16 / 2 & 0x03030303) << 4;
        };
        if (layout.bits == 6) {
            FOR_UNROLLED (int first = 0; first < GROUP; first += 16)
                FOR_UNROLLED (int i = 0; i < 3; i++)
                    rows.append(six(first + 4 * i) | (six(first + 12) >> 2 * i & 0x03030303) << 6);
            continue;
        }
        if (layout.bits == 5) rows.append(high[0]);
        FOR_UNROLLED (int column = 0; column < GROUP; column += 8) rows.append(low(column) | low(column + 4) << 4);
    }
}

// Returns the code of column `i` of a group. `codes` points to the row's first word in the group's first vector.
INLINE int code_at(const uint8_t* codes, int bits, int i) {
    const auto byte = [&](int vector) { return codes[vector * sizeof(Words) + i % 4]; };
    if (bits == 8) return byte(i / 4);
    if (bits == 6) return i < 12 ? byte(i / 4) & 63 : byte(0) >> 6 | byte(1) >> 6 << 2 | byte(2) >> 6 << 4;
    if (bits == 5) return (byte(1 + i / 8) >> (i & 4) & 15) | (byte(0) >> i / 4 & 1) << 4;
    return byte(i / 8) >> (i & 4) & 15;
}

void read_integer_row(const Matrix& matrix, int64_t panel, int64_t lane, float* out) {
    static thread_local Scratch scratch;
    const int64_t columns = matrix.scaled_columns(), count = matrix.columns / columns;
    Floats *scales = scratch.get<Floats>(2 * count), *mins = scales + count;
    read_scales(matrix, panel, 0, {scales, mins, 1});
    const int bits = matrix.bits();
    const int8_t* table = matrix.layout ? matrix.layout->table : nullptr;
    const uint8_t* codes =
        (const uint8_t*)matrix.data + panel * matrix.panel_bytes() + matrix.header_bytes() + 4 * lane;
    for (int64_t index = 0; index < count; index++, codes += columns * bits / 8 * LANES) {
        const float scale = scales[index][lane], min = matrix.has_mins() ? mins[index][lane] : 0;
        for (int i = 0; i < columns; i++) {
            const int code = code_at(codes, bits, i);
            *out++ = (table ? table[code] : code - (1 << (bits - 1))) * scale - min;
        }
    }
}

float float_weight(const Matrix& matrix, int64_t panel, int64_t lane, int64_t column) {
    const int64_t unit = matrix.unit_bytes(), byte = column * matrix.bits() / 8;
    const char* vector = matrix.data + panel * matrix.panel_bytes() + (byte & -unit) * LANES;
    const char* item = vector + lane * unit + (byte & (unit - 1));
    if (matrix.format == FLOAT32) return read<float>(item);
    if (matrix.format == FLOAT16) return load((const Float16*)vector)[lane];
    if (matrix.format == BFLOAT16) return ((Floats)(Words{read<uint16_t>(item)} << 16))[0];
    const float code = from_e4m3(SignedShorts{int16_t((int8_t)*item * 128)})[0] * E4M3_FACTOR;
    return code * matrix.fp8_scales(panel, column * matrix.scale_count / matrix.columns)[lane];
}

void read_row(const Matrix& matrix, int64_t row, float* out) {
    if (matrix.integer()) return read_integer_row(matrix, row / LANES, row % LANES, out);
    for (int64_t column = 0; column < matrix.columns; column++)
        out[column] = float_weight(matrix, row / LANES, row % LANES, column);
}

}  // namespace

EXPORT int64_t panel_rows() { return LANES; }

EXPORT void pack(const Matrix& matrix) {
    const int64_t panels = matrix.panels(), units = matrix.panel_bytes() / LANES / matrix.unit_bytes();
    if (matrix.format == BLOCKS)
        parallel(panels, true, [&](int64_t panel) { pack_blocks(matrix, panel); });
    else if (matrix.format == INT4)
        parallel(panels, true, [&](int64_t panel) { pack_int4(matrix, panel); });
    else
        (matrix.unit_bytes() == 2 ? transpose_panels<uint16_t> : transpose_panels<uint32_t>)(matrix.data, panels,
                                                                                             units);
    const auto transpose_scales = matrix.format == FP8 ? transpose_panels<uint32_t> : transpose_panels<uint16_t>;
    if (matrix.scales && matrix.block_rows == 1) transpose_scales(matrix.scales, panels, matrix.scale_count);
    if (matrix.zeros) transpose_panels<uint8_t>(matrix.zeros, panels, matrix.scale_count);
}

// Returns false, and writes nothing, if a token is outside the matrix.
EXPORT int64_t embed(const Matrix& matrix, const int32_t* tokens, int64_t count, float* out) {
    for (int64_t i = 0; i < count; i++)
        if (tokens[i] < 0 || tokens[i] >= matrix.rows) return false;
    parallel(count, true, [&](int64_t i) { read_row(matrix, tokens[i], out + i * matrix.columns); });
    return true;
}

// Groups the tokens by id modulo `classes`, and recomputes each group's first largest logit from `head`.
EXPORT void rescore(const Matrix& head, const float* x, int64_t samples, int64_t classes, float* logits) {
    for (int64_t sample = 0; sample < samples; sample++, x += head.columns, logits += head.rows) {
        static thread_local Scratch peaks, tokens;
        float* peak = peaks.get<float>(classes);
        int32_t* best = tokens.get<int32_t>(classes);
        for (int i = 0; i < classes; i++) peak[i] = -__builtin_inff(), best[i] = i;
        for (int64_t first = 0; first < head.rows; first += classes)
            for (int64_t i = 0, count = lesser(classes, head.rows - first); i < count; i++)
                if (logits[first + i] > peak[i]) peak[i] = logits[first + i], best[i] = first + i;
        parallel(lesser(classes, head.rows), true, [&](int64_t i) {
            static thread_local Scratch scratch;
            float *weights = scratch.get<float>(head.columns), total = 0;
            read_row(head, best[i], weights);
            for (int64_t column = 0; column < head.columns; column++) total += weights[column] * x[column];
            logits[best[i]] = total;
        });
    }
}
