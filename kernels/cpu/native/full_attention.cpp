// The vision tower's attention, in which every query sees every key.
//
// Both of its products go through the tiles of a linear layer: a stretch of keys, and its values transposed, are packed
// as two small matrices. Stretches lie at fixed places, so a query's bits do not depend on the others.
#include "product_float.h"
#include "threads.h"

namespace {

constexpr int64_t STRETCH = 256;  // keys

// Some queries of one head.
template <class T> struct FullSpan {
    using P = FloatProduct<T>;
    using Input = typename P::Input;
    static constexpr int M = P::TOKENS;

    const int64_t dim, count;
    const int64_t groups = ceil_div(dim, GROUP), wide = groups * GROUP, passes = ceil_div(count, M);
    Input* queries;       // [passes, groups, M]
    Floats* totals;       // [passes * M]: each query's sum of weights, lane by lane
    float *tops, *means;  // [passes * M] and [passes * M, wide]: its greatest score, and its weighted values
    T *keys, *values;     // the packed stretch

    FullSpan(const T* from, int64_t count, int64_t dim) : dim(dim), count(count) {
        static thread_local Scratch for_queries, for_sums, for_stretch;
        const int64_t lines = passes * M;
        queries = for_queries.get<Input>(lines * groups);
        means = for_sums.get<float>(lines * (wide + LANES + 1));
        totals = (Floats*)(means + lines * wide), tops = (float*)(totals + lines);
        keys = for_stretch.get<T>(2 * STRETCH * wide), values = keys + STRETCH * wide;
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

    // Where matrix.h puts an item of a matrix with that many columns.
    static int64_t place(uint64_t row, uint64_t column, int64_t columns) {
        return (row / LANES * columns + column - column % P::STEP) * LANES + row % LANES * P::STEP + column % P::STEP;
    }

    void pack(const T* key, const T* value, int64_t real) {
        if (real < STRETCH || dim < wide) memset(keys, 0, 2 * STRETCH * wide * sizeof(T));
        for (int64_t index = 0; index < real; index++, key += dim, value += dim) {
            for (int64_t d = 0; d < dim; d += P::STEP)
                memcpy(keys + place(index, d, wide), key + d, P::STEP * sizeof(T));
            for (int64_t d = 0; d < dim; d++) values[place(d, index, STRETCH)] = value[d];
        }
    }

    // Calls `take(line, vector, products)` for M lines of inputs times each vector of the matrix's rows.
    template <class Take>
    static INLINE void multiply(const T* data, int64_t rows, int64_t columns, const Input* x, Take take) {
        Matrix matrix{};
        matrix.format = std::is_same_v<T, float> ? FLOAT32 : BFLOAT16;  // of which only the size is read
        matrix.groups = columns / GROUP, matrix.data = (const char*)data;
        for (int64_t panel = 0; panel < rows / LANES; panel += 2) {
            Floats out[2 * M];
            P::template multiply<M, 2>(Tile{matrix, {panel, panel + 1}, x, 0, 0, out});
            FOR_UNROLLED (int i = 0; i < 2 * M; i++) take(i / 2, panel + i % 2, out[i]);
        }
    }

    // One step of a running softmax, over the `real` keys of the packed stretch.
    void add_stretch(int64_t pass, int32_t real) {
        Floats scores[M][STRETCH / LANES];
        alignas(CACHE_LINE) Input weights[STRETCH / GROUP][M];
        float fades[M];
        const float scale = 1 / sqrtf(dim);
        multiply(keys, STRETCH, wide, queries + pass * groups * M,
                 [&](int m, int64_t v, Floats products) { scores[m][v] = products * scale; });
        for (int m = 0; m < M; m++) {
            const int64_t line = pass * M + m;
            for (int32_t v = real / LANES; v < STRETCH / LANES; v++)
                scores[m][v] = lane_numbers() + v * LANES < real ? scores[m][v] : splat(-INFINITY);
            Floats most = splat(tops[line]);
            for (const Floats& score : scores[m]) most = greater(most, score);
            const float top = largest(most);
            fades[m] = exp(splat(tops[line] - top))[0];
            Floats total = totals[line] * fades[m];
            for (int key = 0; key < STRETCH; key += LANES) {
                const Floats weight = exp(scores[m][key / LANES] - top);
                total += weight;
                store(weights[key / GROUP][m] + key % GROUP, weight);
            }
            tops[line] = top, totals[line] = total;
        }
        multiply(values, wide, STRETCH, weights[0], [&](int m, int64_t v, Floats products) {
            float* mean = means + (pass * M + m) * wide + v * LANES;
            store(mean, fma(load(mean), splat(fades[m]), products));
        });
    }

    void finish(float* out, int64_t stride) const {
        for (int64_t line = 0; line < count; line++)
            for (int64_t d = 0; d < dim; d += LANES)
                store(out + line * stride + d, load(means + line * wide + d) / sum(totals[line]), dim - d);
    }
};

}  // namespace

// qkv [3, heads, length, dim] -> out [count, heads * dim], for the queries from `first`. A task takes `span` of them.
EXPORT void full_attention(Format format, const void* qkv, int64_t heads, int64_t length, int64_t dim, int64_t first,
                           int64_t count, int64_t span, float* out) {
    const int64_t spans = ceil_div(count, span), part = heads * length * dim;
    parallel(heads * spans, true, [&](int64_t task) {
        const int64_t head = task / spans, at = task % spans * span;
        with_float_type(format, [&](auto item) {
            const auto* queries = (const decltype(item)*)qkv + head * length * dim;
            FullSpan<decltype(item)> work(queries + (first + at) * dim, lesser(span, count - at), dim);
            for (int64_t key = 0; key < length; key += STRETCH) {
                const int64_t real = lesser(STRETCH, length - key);
                work.pack(queries + part + key * dim, queries + 2 * part + key * dim, real);
                for (int64_t pass = 0; pass < work.passes; pass++) work.add_stretch(pass, real);
            }
            work.finish(out + (at * heads + head) * dim, heads * dim);
        });
    });
}
