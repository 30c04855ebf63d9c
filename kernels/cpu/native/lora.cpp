// Adapters' updates. Tokens that share an adapter go through it a few at a time, and each keeps its own order of summing.
#include "threads.h"

struct Lora {
    Format format;
    int64_t slots, rank, columns, rows, parts, edges[5];  // part p has the rows from edges[p] to edges[p + 1]
    const void *a, *b;
    const int32_t* ranks;
};

namespace {

constexpr int TEAM = LANES == 16 ? 4 : 2;  // tokens
constexpr int LINES = 4;                   // rows of A, or vectors of B's, in registers at a time
constexpr int64_t SPAN = 1024;             // of B's rows in a task

struct Sharers {
    int32_t slot, count, tokens[TEAM];
};

template <class Weight> INLINE Floats load_some(const Weight* from, int64_t count) {
    if (count >= LANES) return load(from);
    Weight copy[LANES] = {};
    if (count > 0) memcpy(copy, from, count * sizeof(Weight));
    return load(copy);
}

template <int M, class Weight>
void shrink(const Lora& lora, const Sharers& who, const float* x, int64_t first, float* shrunk) {
    const int64_t columns = lora.columns, lines = lora.parts * lora.rank;
    const Weight* a = static_cast<const Weight*>(lora.a) + (who.slot * lines + first) * columns;
    Floats totals[M][LINES] = {};
    for (int64_t i = 0; i < columns; i += LANES) {
        Floats w[LINES];
        FOR_UNROLLED (int v = 0; v < LINES; v++) {
            prefetch(a + (v + LINES) * columns + i);
            w[v] = load_some(a + v * columns + i, columns - i);
        }
        FOR_UNROLLED (int m = 0; m < M; m++) {
            Floats input = load(x + who.tokens[m] * columns + i, columns - i);
            FOR_UNROLLED (int v = 0; v < LINES; v++) totals[m][v] = fma(w[v], input, totals[m][v]);
        }
    }
    for (int m = 0; m < who.count; m++)
        for (int v = 0; v < LINES; v++) shrunk[who.tokens[m] * lines + first + v] = sum(totals[m][v]);
}

template <int M, class Weight>
void expand(const Lora& lora, const Sharers& who, const float* shrunk, int64_t first, int64_t end, float* y) {
    const Weight* b = static_cast<const Weight*>(lora.b) + who.slot * lora.rank * lora.rows;
    for (int64_t row = first; row < end; row += LINES * LANES) {
        Floats totals[M][LINES] = {};
        for (int64_t r = 0, rank = lora.ranks[who.slot]; r < rank; r++)
            FOR_UNROLLED (int v = 0; v < LINES; v++) {
                const Weight* from = b + r * lora.rows + row + v * LANES;
                prefetch(from + 4 * LINES * LANES);
                Floats w = load_some(from, end - row - v * LANES);
                FOR_UNROLLED (int m = 0; m < M; m++)
                    totals[m][v] = fma(w, splat(shrunk[who.tokens[m] * lora.parts * lora.rank + r]), totals[m][v]);
            }
        for (int m = 0; m < who.count; m++)
            for (int64_t v = 0, at = row; v < LINES; v++, at += LANES) {
                float* out = y + who.tokens[m] * lora.rows + at;
                store(out, load(out, end - at) + totals[m][v], end - at);
            }
    }
}

// A team that is not full repeats its first token, and drops those results.
int64_t gather_sharers(const Lora& lora, const int32_t* slots, int64_t tokens, Sharers* teams) {
    int64_t count = 0;
    for (int32_t slot = 0; slot < lora.slots; slot++)
        for (int32_t token = 0; lora.ranks[slot] && token < tokens; token++) {
            if (slots[token] != slot) continue;
            if (!count || teams[count - 1].slot != slot || teams[count - 1].count == TEAM) {
                teams[count++] = {slot, 0, {}};
                for (int32_t& each : teams[count - 1].tokens) each = token;
            }
            teams[count - 1].tokens[teams[count - 1].count++] = token;
        }
    return count;
}

template <class Weight> void adapt(const Lora& lora, const float* x, const int32_t* slots, int64_t tokens, float* y) {
    static thread_local Scratch sharers, sums;
    Sharers* teams = sharers.get<Sharers>(tokens);
    const int64_t count = gather_sharers(lora, slots, tokens, teams), tiles = lora.parts * lora.rank / LINES;
    float* shrunk = sums.get<float>(tokens * lora.parts * lora.rank);
    parallel(count * tiles, true, [&](int64_t task) {
        const Sharers& who = teams[task / tiles];
        if (const int64_t first = task % tiles * LINES; first < lora.parts * lora.ranks[who.slot])
            (who.count == 1 ? shrink<1, Weight> : shrink<TEAM, Weight>)(lora, who, x, first, shrunk);
    });
    const int64_t spans = ceil_div(lora.rows, SPAN);
    parallel(count * spans, true, [&](int64_t task) {
        const Sharers& who = teams[task / spans];
        for (int64_t part = 0, span = task % spans * SPAN; part < lora.parts; part++)
            (who.count == 1 ? expand<1, Weight> : expand<TEAM, Weight>)(
                lora, who, shrunk + part * lora.ranks[who.slot], greater(span, lora.edges[part]),
                lesser(span + SPAN, lora.edges[part + 1]), y);
    });
}

}  // namespace

// `gated` is null, or receives the SwiGLU of `y`.
EXPORT void lora(const Lora& lora, const float* x, const int32_t* slots, int64_t tokens, float* y, float* gated) {
    with_float_type(lora.format, [&](auto weight) { adapt<decltype(weight)>(lora, x, slots, tokens, y); });
    const int64_t width = lora.rows / 2;
    parallel(gated ? tokens : 0, true, [&](int64_t token) {
        const float* gate = y + token * lora.rows;
        for (int64_t i = 0; i < width; i += LANES)
            store(gated + token * width + i, silu(load(gate + i, width - i)) * load(gate + width + i, width - i),
                  width - i);
    });
}
