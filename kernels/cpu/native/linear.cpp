// The matrix product, with the norm before it and the bias, SwiGLU or residual sum after it.
#include "tiling.h"

namespace {

constexpr int64_t SLAB_TOKENS = 256;  // are multiplied at a time, so that their activations stay in the cache

template <class P> void run_slab(const Product& product) {
    static thread_local Scratch scratch;
    const Matrix& matrix = product.matrix;
    const Tiling<P> tiling{product};
    auto* inputs = scratch.get<typename P::Input>(tiling.passes * tiling.pass_inputs);
    parallel(tiling.passes, product.tokens * matrix.columns >= SHARED_ITEMS, [&](int64_t pass) {
        for (int64_t token = pass * P::TOKENS; token < lesser(product.tokens, (pass + 1) * P::TOKENS); token++)
            prepare_token<P>(product, token, inputs + tiling.first_input(token), P::TOKENS);
    });
    parallel(tiling.tasks, matrix.rows * matrix.columns >= SHARED_ITEMS,
             [&](int64_t task) { tiling.run(task, inputs); });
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
