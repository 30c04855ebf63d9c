// The matrix product, with the norm before it and the bias, SwiGLU or residual sum after it.
#include "products.h"
#include "threads.h"

namespace {

constexpr int64_t SLAB_TOKENS = 256;     // are multiplied at a time, so that their activations stay in the cache
constexpr int64_t FETCH_AHEAD = 4096;    // bytes, when the weights are read only once
constexpr int64_t SHARED_ITEMS = 16384;  // fewer are not worth sharing among threads

// For one token of 8-bit or wider weights, where the core only waits for memory: a Zen 4 is faster with this distance.
#if defined(PATH_AVX512_BF16)
constexpr int64_t FETCH_NEAR = 1024;
#else
constexpr int64_t FETCH_NEAR = FETCH_AHEAD;
#endif

enum Ending : int64_t { PLAIN, SWIGLU, ADD };

struct Product {
    const Matrix& matrix;
    const float* x;  // [tokens, columns]
    int64_t tokens;
    const float* norm;  // or null
    float eps;
    Ending ending;
    float* out;  // [tokens, stride], of which this matrix makes the first `width`
    int64_t stride;

    int64_t width() const { return ending == SWIGLU ? matrix.rows / 2 : matrix.rows; }
};

// A pass is one tile's worth of tokens. inputs: [passes, groups, TOKENS]
template <class P> void prepare_token(const Product& product, int64_t token, typename P::Input* inputs) {
    static thread_local Scratch scratch;
    const Matrix& matrix = product.matrix;
    const float* x = product.x + token * matrix.columns;
    if (product.norm || matrix.columns % GROUP) {
        float* copy = scratch.get<float>(matrix.groups * GROUP);
        memset(copy + matrix.columns, 0, (matrix.groups * GROUP - matrix.columns) * sizeof(float));
        if (product.norm)
            rms_norm(copy, x, product.norm, product.eps, matrix.columns);
        else
            memcpy(copy, x, matrix.columns * sizeof(float));
        x = copy;
    }
    inputs += token / P::TOKENS * matrix.groups * P::TOKENS + token % P::TOKENS;
    for (int64_t group = 0; group < matrix.groups; group++)
        P::prepare(inputs[group * P::TOKENS], x + group * GROUP, matrix);
}

// Tiles of 4 panels are compiled for each count of tokens, and those of 2 for even counts: an idle token costs less
// than the time to compile them all.
template <class P, int V, int M> INLINE void multiply(const Tile& tile, int64_t tokens) {
    constexpr int SMALLER = V == MAX_PANELS ? M - 1 : M - 2;
    if constexpr (SMALLER > 0)
        if (tokens <= SMALLER) return multiply<P, V, SMALLER>(tile, tokens);
    P::template multiply<M, V>(tile);
}

// Writes the results of a tile's first `owned` panels; any others only fill it up. With SwiGLU they come in pairs, one
// from each half of the matrix.
void finish(const Product& product, const Tile& tile, int panels, int64_t owned, int64_t first_token, int64_t tokens) {
    const Matrix& matrix = product.matrix;
    const int64_t width = product.width();
    for (int v = 0; matrix.bias && v < panels; v++) {
        Floats bias = load(matrix.bias + tile.panel[v] * LANES, matrix.rows - tile.panel[v] * LANES);
        for (int64_t m = 0; m < tokens; m++) tile.out[m * panels + v] += bias;
    }
    for (int v = 0; v < owned; v += product.ending == SWIGLU ? 2 : 1) {
        int64_t row = tile.panel[v] * LANES;
        for (int64_t m = 0; m < tokens; m++) {
            float* out = product.out + (first_token + m) * product.stride + row;
            Floats y = tile.out[m * panels + v];
            if (product.ending == SWIGLU) y = silu(y) * tile.out[m * panels + v + 1];
            if (product.ending == ADD) y += load(out, width - row);
            store(out, y, width - row);
        }
    }
}

template <class P> void run_slab(const Product& product) {
    static thread_local Scratch scratch;
    const Matrix& matrix = product.matrix;
    const int64_t tokens = product.tokens, passes = ceil_div(tokens, P::TOKENS);
    const int64_t pass_inputs = matrix.groups * P::TOKENS;
    auto* inputs = scratch.get<typename P::Input>(passes * pass_inputs);
    parallel(passes, tokens * matrix.columns >= SHARED_ITEMS, [&](int64_t pass) {
        for (int64_t token = pass * P::TOKENS; token < lesser(tokens, (pass + 1) * P::TOKENS); token++)
            prepare_token<P>(product, token, inputs);
    });

    const int panels = tokens <= P::FEW ? MAX_PANELS : 2, halves = product.ending == SWIGLU ? 2 : 1;
    const int64_t half = matrix.panels() / halves, tasks = ceil_div(half, panels / halves);
    const int64_t bytes = matrix.panel_bytes();
    const int64_t pace = ceil_div(matrix.unit_bytes() * LANES, passes);
    const int64_t distance = tokens == 1 && matrix.bits() >= 8 ? FETCH_NEAR : FETCH_AHEAD;
    parallel(tasks, matrix.rows * matrix.columns >= SHARED_ITEMS, [&](int64_t task) {
        Floats out[P::TOKENS * MAX_PANELS];
        Tile tile{matrix, {}, nullptr, 0, pace, out};
        // A tile's panels lie far apart, and the next task's follow them, so memory is read as a few long streams.
        int64_t owned = 0;
        for (int v = 0; v < panels; v++) {
            const int64_t index = task + v / halves * tasks;
            tile.panel[v] = lesser(index, half - 1) + v % halves * half;
            owned += index < half;
        }
        for (int64_t pass = 0; pass < passes; pass++) {
            // Each pass fetches its part of the next task's weights, so that memory and arithmetic overlap.
            tile.inputs = inputs + pass * pass_inputs;
            tile.ahead = passes == 1 ? distance : bytes + bytes * pass / passes;
            int64_t first = pass * P::TOKENS, count = lesser<int64_t>(P::TOKENS, tokens - first);
            for (int64_t m = first; m < first + count; m++)
                for (int v = 0; v < panels; v += halves)
                    prefetch(product.out + m * product.stride + tile.panel[v] * LANES);
            panels == MAX_PANELS ? multiply<P, MAX_PANELS, P::FEW>(tile, count)
                                 : multiply<P, 2, P::TOKENS>(tile, count);
            finish(product, tile, panels, owned, first, count);
        }
    });
}

template <class P> void run(const Product& whole) {
    int64_t size = ceil_div(whole.tokens, ceil_div(whole.tokens, SLAB_TOKENS) * P::TOKENS) * P::TOKENS;
    for (int64_t first = 0; first < whole.tokens; first += size) {
        Product slab = whole;
        slab.x += first * whole.matrix.columns;
        slab.out += first * whole.stride;
        slab.tokens = lesser(size, whole.tokens - first);
        run_slab<P>(slab);
    }
}

}  // namespace

// With SWIGLU, each half of the matrix must be whole panels.
EXPORT void linear(const Matrix& matrix, const float* x, int64_t tokens, const float* norm, float eps, Ending ending,
                   float* out) {
    const int64_t stride = ending == SWIGLU ? matrix.rows / 2 : matrix.rows + (matrix.tail ? matrix.tail->rows : 0);
    for (const Matrix* part = &matrix; part && tokens; out += part->rows, part = part->tail) {
        const Product product{*part, x, tokens, norm, eps, ending, out, stride};
        with_product(part->format, [&](auto kind) { run<decltype(kind)>(product); });
    }
}

EXPORT void norm(const float* x, int64_t tokens, int64_t width, const float* weight, float eps, float* out) {
    parallel(tokens, tokens * width >= SHARED_ITEMS,
             [&](int64_t token) { rms_norm(out + token * width, x + token * width, weight, eps, width); });
}
