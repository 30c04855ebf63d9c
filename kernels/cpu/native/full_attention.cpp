// The vision tower's attention, in which every query sees every key.
//
// Both of its GEMMs use the tiles of a linear layer: a block of keys, and its values transposed, are packed as two
// small matrices. Blocks lie at fixed positions, so a query's result is bitwise independent of the other queries.
#include "gemm_float.h"
#include "threads.h"

namespace {

// Keys are processed in blocks of this many.
constexpr int64_t KEY_BLOCK = 256;

// Computes attention for a range of one head's queries.
template <class T> struct FullSpan {
    using P = FloatGemm<T>;
    using Input = typename P::Input;
    static constexpr int M = P::TOKENS;

    const int64_t dim, count;
    const int64_t groups = ceil_div(dim, GROUP), wide = groups * GROUP, passes = ceil_div(count, M);
    Input* queries;  // [passes, groups, M]
    // [passes * M]: each query's sum of softmax weights, kept separately for each lane.
    Floats* totals;
    // [passes * M] and [passes * M, wide]: each query's maximum score, and its weighted sum of values.
    float *tops, *means;
    // These hold the current block, packed.
    T *keys, *values;

    FullSpan(const T* from, int64_t count, int64_t dim) : dim(dim), count(count) {
        static thread_local Scratch for_queries, for_sums, for_key_block;
        const int64_t lines = passes * M;
        queries = for_queries.get<Input>(lines * groups);
        means = for_sums.get<float>(lines * (wide + LANES + 1));
        totals = (Floats*)(means + lines * wide), tops = (float*)(totals + lines);
        keys = for_key_block.get<T>(2 * KEY_BLOCK * wide), values = keys + KEY_BLOCK * wide;
        memset(means, 0, lines * (wide + LANES) * sizeof(float));
        for (int64_t line = 0; line < lines; line++) {
            tops[line] = -1e30f;
            for (int64_t group = 0; group < groups; group++) {
                T part[GROUP] = {};
                const int64_t first = group * GROUP;
                if (line < count)
                    memcpy(part, from + line * dim + first, lesser<int64_t>(GROUP, dim - first) * sizeof(T));
                Input& input = queries[(line / M * groups + group) * M + line % M];
                for (int i = 0; i < GROUP; i += LANES) store(input + i, load(part + i));
            }
        }
    }

    // Returns an item's index in the packed layout of matrix.h, for a matrix with `columns` columns.
    static int64_t place(uint64_t row, uint64_t column, int64_t columns) {
        return (row / LANES * columns + column - column % P::STEP) * LANES + row % LANES * P::STEP + column % P::STEP;
    }

    void pack(const T* key, const T* value, int64_t real) {
        if (real < KEY_BLOCK || dim < wide) memset(keys, 0, 2 * KEY_BLOCK * wide * sizeof(T));
        for (int64_t index = 0; index < real; index++, key += dim, value += dim) {
            for (int64_t d = 0; d < dim; d += P::STEP)
                memcpy(keys + place(index, d, wide), key + d, P::STEP * sizeof(T));
            for (int64_t d = 0; d < dim; d++) values[place(d, index, KEY_BLOCK)] = value[d];
        }
    }

    // Multiplies M lines of inputs by the matrix, and calls `take(line, vector, results)` for each vector of outputs.
    template <class Take>
    static INLINE void multiply(const T* data, int64_t rows, int64_t columns, const Input* x, Take take) {
        Matrix matrix{};
        // The tile reads only the item size from the format.
        matrix.format = std::is_same_v<T, float> ? FLOAT32 : BFLOAT16;
        matrix.groups = columns / GROUP, matrix.data = (const char*)data;
        for (int64_t panel = 0; panel < rows / LANES; panel += 2) {
            Floats out[2 * M];
            P::template multiply<M, 2>(Tile{matrix, {panel, panel + 1}, x, 0, 0, out});
            FOR_UNROLLED (int i = 0; i < 2 * M; i++) take(i / 2, panel + i % 2, out[i]);
        }
    }

    // Runs one step of the online softmax, over the first `real` keys of the packed block.
    void add_key_block(int64_t pass, int32_t real) {
        Floats scores[M][KEY_BLOCK / LANES];
        alignas(CACHE_LINE) Input weights[KEY_BLOCK / GROUP][M];
        float rescales[M];
        const float scale = 1 / sqrtf(dim);
        multiply(keys, KEY_BLOCK, wide, queries + pass * groups * M,
                 [&](int m, int64_t v, Floats results) { scores[m][v] = results * scale; });
        for (int m = 0; m < M; m++) {
            const int64_t line = pass * M + m;
            for (int32_t v = real / LANES; v < KEY_BLOCK / LANES; v++)
                scores[m][v] = lane_numbers() + v * LANES < real ? scores[m][v] : splat(-INFINITY);
            Floats most = splat(tops[line]);
            for (const Floats& score : scores[m]) most = greater(most, score);
            const float top = largest(most);
            rescales[m] = exp(splat(tops[line] - top))[0];
            Floats total = totals[line] * rescales[m];
            for (int key = 0; key < KEY_BLOCK; key += LANES) {
                const Floats weight = exp(scores[m][key / LANES] - top);
                total += weight;
                store(weights[key / GROUP][m] + key % GROUP, weight);
            }
            tops[line] = top, totals[line] = total;
        }
        multiply(values, wide, KEY_BLOCK, weights[0], [&](int m, int64_t v, Floats results) {
            float* mean = means + (pass * M + m) * wide + v * LANES;
            store(mean, fma(load(mean), splat(rescales[m]), results));
        });
    }

    void finish(float* out, int64_t stride) const {
        for (int64_t line = 0; line < count; line++)
            for (int64_t d = 0; d < dim; d += LANES)
                store(out + line * stride + d, load(means + line * wide + d) / sum(totals[line]), dim - d);
    }
};

}  // namespace

// qkv [3, heads, length, dim] -> out [count, heads * dim], for the queries from `first` on. Each task computes `span`
// queries.
EXPORT void full_attention(Format format, const void* qkv, int64_t heads, int64_t length, int64_t dim, int64_t first,
                           int64_t count, int64_t span, float* out) {
    const int64_t spans = ceil_div(count, span), part = heads * length * dim;
    parallel(heads * spans, true, [&](int64_t task) {
        const int64_t head = task / spans, at = task % spans * span;
        with_float_type(format, [&](auto item) {
            const auto* queries = (const decltype(item)*)qkv + head * length * dim;
            FullSpan<decltype(item)> work(queries + (first + at) * dim, lesser(span, count - at), dim);
            for (int64_t key = 0; key < length; key += KEY_BLOCK) {
                const int64_t real = lesser(KEY_BLOCK, length - key);
                work.pack(queries + part + key * dim, queries + 2 * part + key * dim, real);
                for (int64_t pass = 0; pass < work.passes; pass++) work.add_key_block(pass, real);
            }
            work.finish(out + (at * heads + head) * dim, heads * dim);
        });
    });
}
