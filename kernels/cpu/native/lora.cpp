// LoRA updates. Tokens with the same adapter are processed in small groups, which does not change a token's order of
// summation.
#include "threads.h"

struct Lora {
    Format format;
    int64_t slots, rank, columns, rows, parts, edges[5];  // Part p has the rows from edges[p] to edges[p + 1].
    const void *a, *b;
    const int32_t* ranks;
};

namespace {

// A group has at most this many tokens.
constexpr int GROUP_TOKENS = LANES == 16 ? 4 : 2;
// Registers hold this many rows of A, or vectors of B, at a time.
constexpr int LINES = 4;
// One task computes this many outputs of B.
constexpr int64_t SPAN = 1024;

struct TokenGroup {
    int32_t slot, count, tokens[GROUP_TOKENS];
};

template <class Weight> INLINE Floats load_some(const Weight* from, int64_t count) {
    if (count >= LANES) return load(from);
    Weight copy[LANES] = {};
    if (count > 0) memcpy(copy, from, count * sizeof(Weight));
    return load(copy);
}

template <int M, class Weight>
void shrink(const Lora& lora, const TokenGroup& group, const float* x, int64_t first, float* shrunk) {
    const int64_t columns = lora.columns, lines = lora.parts * lora.rank;
    const Weight* a = static_cast<const Weight*>(lora.a) + (group.slot * lines + first) * columns;
    Floats totals[M][LINES] = {};
    for (int64_t i = 0; i < columns; i += LANES) {
        Floats w[LINES];
        FOR_UNROLLED (int v = 0; v < LINES; v++) {
            prefetch(a + (v + LINES) * columns + i);
            w[v] = load_some(a + v * columns + i, columns - i);
        }
        FOR_UNROLLED (int m = 0; m < M; m++) {
            Floats input = load(x + group.tokens[m] * columns + i, columns - i);
            FOR_UNROLLED (int v = 0; v < LINES; v++) totals[m][v] = fma(w[v], input, totals[m][v]);
        }
    }
    for (int m = 0; m < group.count; m++)
        for (int v = 0; v < LINES; v++) shrunk[group.tokens[m] * lines + first + v] = sum(totals[m][v]);
}

template <int M, class Weight>
void expand(const Lora& lora, const TokenGroup& group, const float* shrunk, int64_t first, int64_t end, float* y) {
    const Weight* b = static_cast<const Weight*>(lora.b) + group.slot * lora.rank * lora.rows;
    for (int64_t row = first; row < end; row += LINES * LANES) {
        Floats totals[M][LINES] = {};
        for (int64_t r = 0, rank = lora.ranks[group.slot]; r < rank; r++)
            FOR_UNROLLED (int v = 0; v < LINES; v++) {
                const Weight* from = b + r * lora.rows + row + v * LANES;
                prefetch(from + 4 * LINES * LANES);
                Floats w = load_some(from, end - row - v * LANES);
                FOR_UNROLLED (int m = 0; m < M; m++)
                    totals[m][v] = fma(w, splat(shrunk[group.tokens[m] * lora.parts * lora.rank + r]), totals[m][v]);
            }
        for (int m = 0; m < group.count; m++)
            for (int64_t v = 0, at = row; v < LINES; v++, at += LANES) {
                float* out = y + group.tokens[m] * lora.rows + at;
                store(out, load(out, end - at) + totals[m][v], end - at);
            }
    }
}

// Groups the tokens by adapter. A group that is not full is padded with its first token, whose extra results are
// dropped.
int64_t group_tokens(const Lora& lora, const int32_t* slots, int64_t tokens, TokenGroup* groups) {
    int64_t count = 0;
    for (int32_t slot = 0; slot < lora.slots; slot++)
        for (int32_t token = 0; lora.ranks[slot] && token < tokens; token++) {
            if (slots[token] != slot) continue;
            if (!count || groups[count - 1].slot != slot || groups[count - 1].count == GROUP_TOKENS) {
                groups[count++] = {slot, 0, {}};
                for (int32_t& each : groups[count - 1].tokens) each = token;
            }
            groups[count - 1].tokens[groups[count - 1].count++] = token;
        }
    return count;
}

template <class Weight> void adapt(const Lora& lora, const float* x, const int32_t* slots, int64_t tokens, float* y) {
    static thread_local Scratch for_groups, sums;
    TokenGroup* groups = for_groups.get<TokenGroup>(tokens);
    const int64_t count = group_tokens(lora, slots, tokens, groups), tiles = lora.parts * lora.rank / LINES;
    float* shrunk = sums.get<float>(tokens * lora.parts * lora.rank);
    parallel(count * tiles, true, [&](int64_t task) {
        const TokenGroup& group = groups[task / tiles];
        if (const int64_t first = task % tiles * LINES; first < lora.parts * lora.ranks[group.slot])
            (group.count == 1 ? shrink<1, Weight> : shrink<GROUP_TOKENS, Weight>)(lora, group, x, first, shrunk);
    });
    const int64_t spans = ceil_div(lora.rows, SPAN);
    parallel(count * spans, true, [&](int64_t task) {
        const TokenGroup& group = groups[task / spans];
        for (int64_t part = 0, span = task % spans * SPAN; part < lora.parts; part++)
            (group.count == 1 ? expand<1, Weight>
                              : expand<GROUP_TOKENS, Weight>)(lora, group, shrunk + part * lora.ranks[group.slot],
                                                              greater(span, lora.edges[part]),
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
