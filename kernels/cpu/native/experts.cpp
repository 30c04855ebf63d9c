// A mixture of experts. Tokens are sorted by expert, so that each chosen expert is read once, by one GEMM.
#include "tiling.h"

struct Experts {
    int64_t first, count;
    const Matrix *gate_up, *down;
};

namespace {

// Tokens are sorted this many at a time, which bounds the memory for their experts' results.
constexpr int64_t SORTED_TOKENS = 1024;
// This is a multiple of every format's tile height, and the inputs of this many tokens fit in a core's private cache.
constexpr int64_t RUN_TOKENS = 48;
// An expert's tokens are split until there are about this many tasks, which balances the load over many cores.
constexpr int64_t LEAST_TASKS = 256;

// A pair is a token and one of its experts. A run is a range of sorted pairs that have the same expert.
struct Run {
    int64_t expert, first, count;
};

struct Sorted {
    int64_t pairs = 0, run_count = 0;
    Run* runs;
    // This holds the token of each (token, expert) pair, in sorted order.
    int32_t* token;
    // [tokens, experts per token]: each (token, expert) pair's index in sorted order, or -1 if its expert is in another
    // stack.
    int32_t* place;
};

Sorted sort_by_expert(const Experts& stack, const int32_t* ids, int64_t tokens, int64_t slots) {
    static thread_local Scratch counts, runs, places;
    int32_t* next = counts.get<int32_t>(stack.count);
    Sorted sorted;
    sorted.runs = runs.get<Run>(stack.count + tokens * slots / RUN_TOKENS);
    sorted.token = places.get<int32_t>(2 * tokens * slots), sorted.place = sorted.token + tokens * slots;
    const auto owns = [&](int32_t id) { return stack.first <= id && id < stack.first + stack.count; };
    memset(next, 0, stack.count * sizeof *next);
    for (int64_t pair = 0; pair < tokens * slots; pair++)
        if (owns(ids[pair])) next[ids[pair] - stack.first]++;
    for (int64_t expert = 0; expert < stack.count; expert++) {
        const int64_t count = next[expert];
        for (int64_t done = 0; done < count; done += RUN_TOKENS)
            sorted.runs[sorted.run_count++] = {expert, sorted.pairs + done, lesser(RUN_TOKENS, count - done)};
        next[expert] = sorted.pairs, sorted.pairs += count;
    }
    for (int64_t pair = 0; pair < tokens * slots; pair++) {
        sorted.place[pair] = owns(ids[pair]) ? next[ids[pair] - stack.first]++ : -1;
        if (sorted.place[pair] >= 0) sorted.token[sorted.place[pair]] = pair / slots;
    }
    return sorted;
}

// `whole.out` has a row for each sorted (token, expert) pair. So has `whole.x`, unless `by_token` is true.
template <class P> void multiply_runs(const Gemm& whole, bool by_token, int64_t experts, const Sorted& sorted) {
    using Input = typename P::Input;
    static thread_local Scratch shared;
    const int64_t groups = whole.matrix.groups, rows = whole.matrix.rows / experts;
    Input* prepared = shared.get<Input>(whole.tokens * groups);
    parallel(whole.tokens, whole.tokens * whole.matrix.columns >= SHARED_ITEMS,
             [&](int64_t row) { prepare_token<P>(whole, row, prepared + row * groups, 1); });

    const int64_t parts = lesser(ceil_div(LEAST_TASKS, sorted.run_count), ceil_div(rows, MAX_PANELS * LANES));
    parallel(sorted.run_count * parts, whole.matrix.rows * whole.matrix.columns >= SHARED_ITEMS, [&](int64_t task) {
        static thread_local Scratch own;
        const Run& run = sorted.runs[task / parts];
        const Matrix matrix = whole.matrix.slice(run.expert * rows, rows);
        float* out = whole.out + run.first * whole.stride;
        const Gemm gemm{matrix, nullptr, run.count, nullptr, 0, whole.epilogue, out, whole.stride};
        const Tiling<P> tiling{gemm};
        Input* inputs = own.get<Input>(tiling.passes * tiling.pass_inputs);
        for (int64_t i = 0; i < run.count; i++) {
            const int64_t pair = run.first + i, row = by_token ? sorted.token[pair] : pair;
            Input* to = inputs + tiling.first_input(i);
            for (int64_t group = 0; group < groups; group++)
                memcpy(to + group * P::TOKENS, prepared + row * groups + group, sizeof(Input));
        }
        const int64_t part = task % parts, stop = tiling.tasks * (part + 1) / parts;
        for (int64_t tile = tiling.tasks * part / parts; tile < stop; tile++) tiling.run(tile, inputs);
    });
}

void mix(const Experts& stack, const float* x, const int32_t* ids, const float* weights, int64_t tokens, int64_t slots,
         float* out) {
    static thread_local Scratch scratch;
    const Sorted sorted = sort_by_expert(stack, ids, tokens, slots);
    if (!sorted.pairs) return;
    const int64_t hidden_size = stack.gate_up->columns, intermediate_size = stack.down->columns;
    float *results = scratch.get<float>(sorted.pairs * (hidden_size + intermediate_size)),
          *gated = results + sorted.pairs * hidden_size;
    const auto multiply_by = [&](const Gemm& gemm) {
        with_gemm(gemm.matrix,
                  [&](auto kind) { multiply_runs<decltype(kind)>(gemm, gemm.x == x, stack.count, sorted); });
    };
    const Matrix* up = stack.gate_up->tail;
    multiply_by({*stack.gate_up, x, tokens, nullptr, 0, up ? PLAIN : SWIGLU, gated, intermediate_size});
    if (up) multiply_by({*up, x, tokens, nullptr, 0, GATED, gated, intermediate_size});
    multiply_by({*stack.down, gated, sorted.pairs, nullptr, 0, PLAIN, results, hidden_size});
    parallel(tokens, tokens * hidden_size >= SHARED_ITEMS, [&](int64_t token) {
        float* total = out + token * hidden_size;
        for (int64_t pair = token * slots; pair < (token + 1) * slots; pair++) {
            if (sorted.place[pair] < 0) continue;
            const float* result = results + sorted.place[pair] * hidden_size;
            for (int64_t i = 0; i < hidden_size; i += LANES)
                store(total + i, fma(splat(weights[pair]), load(result + i), load(total + i)));
        }
    });
}

}  // namespace

// logits: [tokens, routed + 1]. ids and weights: [tokens, top_k + 1]
EXPORT void choose_experts(const float* logits, const int32_t* token_rows, int64_t tokens, int64_t routed,
                           int64_t top_k, int32_t* ids, float* weights) {
    parallel(tokens, tokens * routed >= SHARED_ITEMS, [&](int64_t token) {
        const float* own = logits + token * (routed + 1);
        int32_t* id = ids + token * (top_k + 1);
        float* weight = weights + token * (top_k + 1);
        // This is an insertion sort. Index `top_k` is scratch for the expert that drops out.
        for (int64_t expert = 0; expert < routed; expert++) {
            int64_t rank = lesser(expert, top_k);
            for (; rank && own[expert] > weight[rank - 1]; rank--)
                id[rank] = id[rank - 1], weight[rank] = weight[rank - 1];
            id[rank] = expert, weight[rank] = own[expert];
        }
        float peak = weight[0], total = 0;
        for (int64_t rank = 0; rank < top_k; rank++) total += weight[rank] = expf(weight[rank] - peak);
        for (int64_t rank = 0; rank < top_k; rank++) weight[rank] /= total;
        id[top_k] = routed, weight[top_k] = 1 / (1 + expf(-own[routed]));
        if (token_rows[token] < 0) memset(id, -1, (top_k + 1) * sizeof *id);
    });
}

// Adds this stack's part of each token's sum to `out`. Each half of an expert's `gate_up` must be whole panels (blocks
// of LANES rows).
EXPORT void experts(const Experts& stack, const float* x, const int32_t* ids, const float* weights, int64_t tokens,
                    int64_t slots, float* out) {
    const int64_t hidden_size = stack.gate_up->columns;
    for (int64_t at = 0; at < tokens; at += SORTED_TOKENS)
        mix(stack, x + at * hidden_size, ids + at * slots, weights + at * slots, lesser(SORTED_TOKENS, tokens - at),
            slots, out + at * hidden_size);
}
