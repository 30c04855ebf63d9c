// Packs a matrix into panels (see matrix.h), and reads single rows back out, for embedding lookups and for rescoring
// drafts.
#include "matrix.h"
#include "threads.h"

namespace {

template <class Unit> void transpose_panels(void* data, int64_t panels, int64_t units) {
    parallel(panels, true, [&](int64_t index) {
        static thread_local Scratch scratch;
        Unit *panel = static_cast<Unit*>(data) + index * LANES * units, *rows = scratch.get<Unit>(LANES * units);
        memcpy(rows, panel, LANES * units * sizeof(Unit));
        for (int64_t unit = 0; unit < units; unit++)
            FOR_UNROLLED (int lane = 0; lane < LANES; lane++) panel[unit * LANES + lane] = rows[lane * units + unit];
    });
}

float weight_at(const Matrix& matrix, int64_t row, int64_t column) {
    int64_t panel = row / LANES, lane = row % LANES, unit = matrix.unit_bytes(), byte = column * matrix.bits() / 8;
    const char* vector = matrix.data + panel * matrix.panel_bytes() + (byte & -unit) * LANES;
    const char* item = vector + lane * unit + (byte & (unit - 1));
    if (matrix.format == FLOAT32) return read<float>(item);
    if (matrix.format == FLOAT16) return load((const Float16*)vector)[lane];
    if (matrix.format == BFLOAT16) return ((Floats)(Words{read<uint16_t>(item)} << 16))[0];
    const int64_t scale = column * matrix.scale_count / matrix.columns;
    if (matrix.format == FP8) {
        const float code = from_e4m3(SignedShorts{int16_t((int8_t)*item * 128)})[0] * E4M3_FACTOR;
        return code * matrix.fp8_scales(panel, scale)[lane];
    }
    int code = matrix.format == INT8 ? (uint8_t)*item : *item >> column % 2 * 4 & 15;
    int64_t at = (panel * matrix.scale_count + scale) * LANES;
    int zero = matrix.zeros ? matrix.zeros[at + lane] : 1 << (matrix.bits() - 1);
    return (code - zero) * load(matrix.scales + at)[lane];
}

}  // namespace

EXPORT int64_t panel_rows() { return LANES; }

EXPORT void pack(const Matrix& matrix) {
    int64_t panels = matrix.panels(), units = matrix.panel_bytes() / LANES / matrix.unit_bytes();
    const auto transpose = matrix.unit_bytes() == 2 ? transpose_panels<uint16_t> : transpose_panels<uint32_t>;
    transpose((void*)matrix.data, panels, units);
    const auto transpose_scales = matrix.format == FP8 ? transpose_panels<uint32_t> : transpose_panels<uint16_t>;
    if (matrix.scales && matrix.block_rows == 1) transpose_scales((void*)matrix.scales, panels, matrix.scale_count);
    if (matrix.zeros) transpose_panels<uint8_t>((void*)matrix.zeros, panels, matrix.scale_count);
}

// Returns false, and writes nothing, if a token is outside the matrix.
EXPORT int64_t embed(const Matrix& matrix, const int32_t* tokens, int64_t count, float* out) {
    for (int64_t i = 0; i < count; i++)
        if (tokens[i] < 0 || tokens[i] >= matrix.rows) return false;
    parallel(count, true, [&](int64_t i) {
        for (int64_t column = 0; column < matrix.columns; column++)
            out[i * matrix.columns + column] = weight_at(matrix, tokens[i], column);
    });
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
            float total = 0;
            for (int64_t column = 0; column < head.columns; column++)
                total += weight_at(head, best[i], column) * x[column];
            logits[best[i]] = total;
        });
    }
}
