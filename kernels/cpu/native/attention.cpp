// Attention over the pool, with an online softmax from block to block.
//
// The queries of a row that share a KV head are numbered token by token, and processed four at a time, as a quad. In a
// vector of scores, lane i belongs to query i % 4 and key i / 4. Blocks and splits lie at fixed positions, and a masked
// key adds exactly 0, so a query's result is bitwise independent of the other queries.
#include "attention.h"

#include <vector>

#include "threads.h"

namespace {

constexpr int QUAD = 4, KEYS = LANES / QUAD;
// This many vectors of values fit in the registers for each query.
constexpr int VALUE_VECTORS = LANES == 16 ? 4 : 2;
// Up to this many queries share one read of the keys and values.
constexpr int64_t SPAN_QUERIES = 64;
// A decode row's context is split into parts of this length, so that one row can use many cores.
constexpr int64_t SPLIT_TOKENS = 512;

// Values are processed RUN rows at a time, and both keys and values are prefetched RUN rows ahead. RUN is a whole block
// if several quads share the block. One quad is memory-bound, so it takes short runs, which fit the L1 cache.
constexpr int SHORT_RUN = 16;

// The online softmax's maximum and sum for a quad. Its weighted values [QUAD, head_dim] follow it in memory.
struct Partial {
    Floats top, total;
    float* values() { return (float*)(this + 1); }
};

// This is a range of the queries of one row and KV head.
struct Span {
    int64_t row, kv_head, first, count;
    // With several splits, `partials_at` is the byte offset of the span's [splits, quads] partial results.
    int64_t splits, partials_at;
    int64_t skipped;  // The splits start at this position, which is 0 unless a window leaves out whole blocks.
    int64_t quads() const { return ceil_div(count, QUAD); }
};

// Prefetches the items of `VECTORS` vectors.
template <int RUN, int VECTORS, class T> INLINE void fetch(const T* items) {
    FOR_UNROLLED (size_t at = 0; at < VECTORS * LANES * sizeof(T); at += CACHE_LINE)
        RUN == SHORT_RUN ? prefetch_near((const char*)items + at) : prefetch((const char*)items + at);
}

template <int RUN, class T>
INLINE Floats scores(const float* const* queries, const T* keys, int64_t dim, const T* ahead) {
    Floats parts[LANES] = {};
    for (int64_t i = 0; i < dim; i += LANES) {
        Floats key[KEYS];
        FOR_UNROLLED (int k = 0; k < KEYS; k++) key[k] = load(keys + k * dim + i);
        fetch<RUN, KEYS>(ahead + i * KEYS);
        FOR_UNROLLED (int q = 0; q < QUAD; q++) {
            Floats query = load(queries[q] + i);
            FOR_UNROLLED (int k = 0; k < KEYS; k++) parts[k * QUAD + q] = fma(query, key[k], parts[k * QUAD + q]);
        }
    }
    return sums(parts);
}

// out [QUAD, dim] = out * rescale + weights [count, QUAD]' values [count, dim], for the first V vectors of each row.
template <int RUN, int V, class T> INLINE void add_values(float* out, Floats rescale, const float* weights,
                                                          const T* values, int64_t count, int64_t dim, const T* ahead) {
    Floats totals[QUAD][V];
    FOR_UNROLLED (int q = 0; q < QUAD; q++)
        FOR_UNROLLED (int v = 0; v < V; v++) totals[q][v] = load(out + q * dim + v * LANES) * rescale[q];
    for (int64_t key = 0; key < count; key++) {
        fetch<RUN, V>(ahead + key * V * LANES);
        FOR_UNROLLED (int v = 0; v < V; v++) {
            Floats value = load(values + key * dim + v * LANES);
            FOR_UNROLLED (int q = 0; q < QUAD; q++)
                totals[q][v] = fma(splat(weights[key * QUAD + q]), value, totals[q][v]);
        }
    }
    FOR_UNROLLED (int q = 0; q < QUAD; q++)
        FOR_UNROLLED (int v = 0; v < V; v++) store(out + q * dim + v * LANES, totals[q][v]);
}

struct Attend {
    const Step& step;
    const Attention& layer;
    const float *queries, *qkv;
    float* out;
    const int64_t dim = step.layout.head_dim, group = layer.heads / step.layout.kv_heads;
    const int64_t partial_bytes = sizeof(Partial) + QUAD * dim * sizeof(float);

    Partial& partial(char* partials, int64_t index) const { return *(Partial*)(partials + index * partial_bytes); }
    int64_t token(const Span& span, int64_t query) const {
        return step.batch.offset[span.row] + (span.first + query) / group;
    }
    int64_t head(const Span& span, int64_t query) const { return span.kv_head * group + (span.first + query) % group; }
    // Returns the last position that a token of the span's row sees.
    int64_t highest(const Span& span, int64_t token) const {
        return layer.causal ? step.batch.position[token] : step.batch.start[span.row] + step.batch.count[span.row] - 1;
    }

    // Accumulates one block, whose first key is at position `at`. `next` holds the keys of the next block.
    template <int RUN, class T>
    void add_block(Partial& result, const Span& span, int64_t quad, const T* keys, int64_t at, const T* next) const {
        const float* query[QUAD];
        Ints lowest{}, last{};
        for (int q = 0; q < QUAD; q++) {
            int64_t index = lesser(quad * QUAD + q, span.count - 1), owner = token(span, index);
            query[q] = queries + (owner * layer.heads + head(span, index)) * dim;
            for (int k = 0; k < KEYS; k++) {
                lowest[k * QUAD + q] = layer.lowest(step.batch.position[owner]) - at;
                last[k * QUAD + q] = highest(span, owner) - at;
            }
        }
        const int32_t first = greater(lowest[0], 0);
        const int32_t end = lesser(last[QUAD - 1] + 1, BLOCK_TOKENS);
        if (first >= end) return;

        const T* values = keys + step.values_at();
        // Returns the row that is read RUN after row `key` of `own`.
        const auto ahead = [&](const T* own, const T* following, int32_t key) {
            return (key + RUN < BLOCK_TOKENS ? own : following) + (key + RUN) % BLOCK_TOKENS * dim;
        };
        Floats weights[BLOCK_TOKENS / KEYS], top = result.top;
        const float scale = 1 / sqrtf(dim);
        for (int32_t key = 0; key < end; key += KEYS) {
            Ints keys_here = key + lane_numbers() / QUAD;
            Floats score = scores<RUN>(query, keys + key * dim, dim, ahead(keys, values, key)) * scale;
            weights[key / KEYS] = score = (keys_here >= lowest) & (keys_here <= last) ? score : splat(-INFINITY);
            top = greater(top, score);
        }
        if constexpr (KEYS > 1) top = greater(top, swap_lanes<QUAD>(top));
        if constexpr (KEYS > 2) top = greater(top, swap_lanes<2 * QUAD>(top));
        Floats rescale = exp(result.top - top);
        result.top = top;
        result.total *= rescale;
        for (int32_t i = 0; i * KEYS < end; i++) result.total += weights[i] = exp(weights[i] - top);

        for (int32_t key = first; key < end; key += RUN, rescale = splat(1)) {
            const float* weight = (const float*)weights + key * QUAD;
            const T *run = values + key * dim, *later = ahead(values, next, key);
            const int64_t count = lesser(RUN, end - key);
            int64_t i = 0;
            for (; i + VALUE_VECTORS * LANES <= dim; i += VALUE_VECTORS * LANES)
                add_values<RUN, VALUE_VECTORS>(result.values() + i, rescale, weight, run + i, count, dim,
                                               later + i * RUN);
            for (; i < dim; i += LANES)
                add_values<RUN, 1>(result.values() + i, rescale, weight, run + i, count, dim, later);
        }
    }

    template <class T> void accumulate(const Span& span, int64_t split, char* partials) const {
        memset(partials, 0, span.quads() * partial_bytes);
        for (int64_t quad = 0; quad < span.quads(); quad++) partial(partials, quad).top = splat(-1e30f);
        const int64_t begin = span.skipped + split * SPLIT_TOKENS;
        const int64_t last = highest(span, token(span, span.count - 1));
        const int64_t end = split + 1 < span.splits ? lesser(last + 1, begin + SPLIT_TOKENS) : last + 1;
        auto keys = [&](int64_t at) { return layer.keys<T>(step, step.batch.slot[span.row], span.kv_head, at); };
        for (int64_t at = begin; at < end; at += BLOCK_TOKENS) {
            const T *here = keys(at), *next = keys(lesser(at + BLOCK_TOKENS, last));
            if (span.quads() == 1) {
                add_block<SHORT_RUN>(partial(partials, 0), span, 0, here, at, next);
                continue;
            }
            for (int64_t quad = 0; quad < span.quads(); quad++)
                add_block<BLOCK_TOKENS>(partial(partials, quad), span, quad, here, at, next);
        }
    }

    // Joins a span's splits, divides by the sum of the weights, and applies the gate.
    void finish(const Span& span, char* partials) const {
        for (int64_t query = 0; query < span.count; query++) {
            auto part = [&](int64_t split) -> Partial& {
                return partial(partials, split * span.quads() + query / QUAD);
            };
            const int64_t q = query % QUAD, owner = token(span, query);
            float top = -INFINITY, total = 0, *y = out + (owner * layer.heads + head(span, query)) * dim;
            for (int64_t split = 0; split < span.splits; split++) top = greater(top, part(split).top[q]);
            memset(y, 0, dim * sizeof(float));
            for (int64_t split = 0; split < span.splits; split++) {
                const Floats weight = exp(splat(part(split).top[q] - top));
                for (int k = 0; k < KEYS; k++) total += weight[0] * part(split).total[k * QUAD + q];
                for (int64_t i = 0; i < dim; i += LANES)
                    store(y + i, fma(weight, load(part(split).values() + q * dim + i), load(y + i)));
            }
            const float* gate =
                qkv + (owner * layer.row_heads(step.layout) + layer.query_at(head(span, query)) + 1) * dim;
            const float inverse = total == 0 ? 0 : 1 / total;
            for (int64_t i = 0; i < dim; i += LANES)
                store(y + i, load(y + i) * inverse * (layer.gated ? sigmoid(load(gate + i)) : splat(1)));
        }
    }
};

}  // namespace

EXPORT void attention(const Batch& batch, const Slots& slots, const Layout& layout, const Attention& layer,
                      const float* queries, const float* qkv, float* out) {
    static thread_local Scratch split_scratch;
    struct Task {
        Span span;
        int64_t split;
    };
    const Step step{batch, slots, layout};
    const Attend attend{step, layer, queries, qkv, out};
    std::vector<Task> tasks;
    int64_t bytes = 0;
    for (int64_t row = 0; row < batch.rows; row++) {
        const int64_t count = batch.count[row] * attend.group;
        const int64_t skipped = layer.lowest(batch.start[row]) / BLOCK_TOKENS * BLOCK_TOKENS;
        const int64_t splits =
            row < batch.decode_rows ? ceil_div(batch.start[row] + batch.count[row] - skipped, SPLIT_TOKENS) : 1;
        for (int64_t head = 0; head < step.layout.kv_heads; head++)
            for (int64_t first = 0; first < count; first += SPAN_QUERIES) {
                Span span{row, head, first, lesser(SPAN_QUERIES, count - first), splits, bytes, skipped};
                for (int64_t split = 0; split < splits; split++) tasks.push_back({span, split});
                if (splits > 1) bytes += splits * span.quads() * attend.partial_bytes;
            }
    }
    char* const split_partials = split_scratch.get<char>(bytes);
    parallel(tasks.size(), true, [&](int64_t task) {
        static thread_local Scratch scratch;
        const Span& span = tasks[task].span;
        const int64_t split = tasks[task].split, size = span.quads() * attend.partial_bytes;
        char* partials = span.splits > 1 ? split_partials + span.partials_at + split * size : scratch.get<char>(size);
        layout.with_kv_type([&](auto item) { attend.accumulate<decltype(item)>(span, split, partials); });
        if (span.splits == 1) attend.finish(span, partials);
    });
    parallel(bytes ? tasks.size() : 0, true, [&](int64_t task) {
        if (tasks[task].split == 1) attend.finish(tasks[task].span, split_partials + tasks[task].span.partials_at);
    });
}
