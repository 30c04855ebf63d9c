// The GEMM, fused with the norm before it and with the bias, SwiGLU or residual addition after it.
#include "tiling.h"

namespace {

// Tokens are multiplied this many at a time, so that their activations stay in the cache.
constexpr int64_t SLAB_TOKENS = 256;

template <class P> void run_slab(const Gemm& gemm) {
    static thread_local Scratch scratch;
    const Matrix& matrix = gemm.matrix;
    const Tiling<P> tiling{gemm};
    auto* inputs = scratch.get<typename P::Input>(tiling.passes * tiling.pass_inputs);
    parallel(tiling.passes, gemm.tokens * matrix.columns >= SHARED_ITEMS, [&](int64_t pass) {
        for (int64_t token = pass * P::TOKENS; token < lesser(gemm.tokens, (pass + 1) * P::TOKENS); token++)
            prepare_token<P>(gemm, token, inputs + tiling.first_input(token), P::TOKENS);
    });
    parallel(tiling.tasks, matrix.rows * matrix.columns >= SHARED_ITEMS,
             [&](int64_t task) { tiling.run(task, inputs); });
}

template <class P> void run(const Gemm& whole) {
    int64_t size = ceil_div(whole.tokens, ceil_div(whole.tokens, SLAB_TOKENS) * P::TOKENS) * P::TOKENS;
    for (int64_t first = 0; first < whole.tokens; first += size) {
        Gemm slab = whole;
        slab.x += first * whole.matrix.columns;
        slab.out += first * whole.stride;
        slab.tokens = lesser(size, whole.tokens - first);
        run_slab<P>(slab);
    }
}

}  // namespace

// With SWIGLU, the matrix is the gate if it has a tail. Otherwise each half of it must be whole panels.
EXPORT void linear(const Matrix& matrix, const float* x, int64_t tokens, const float* norm, float eps,
                   Epilogue epilogue, float* out) {
    const int64_t stride = epilogue == SWIGLU ? matrix.outputs() / 2 : matrix.outputs();
    const auto multiply_by = [&](const Matrix& part, Epilogue own) {
        with_gemm(part, [&](auto kind) { run<decltype(kind)>({part, x, tokens, norm, eps, own, out, stride}); });
    };
    if (!tokens) return;
    if (epilogue == SWIGLU && matrix.tail) {
        multiply_by(matrix, PLAIN);
        multiply_by(*matrix.tail, GATED);
        return;
    }
    for (const Matrix* part = &matrix; part; out += part->rows, part = part->tail) multiply_by(*part, epilogue);
}

EXPORT void norm(const float* x, int64_t tokens, int64_t width, const float* weight, float eps, float* out) {
    parallel(tokens, tokens * width >= SHARED_ITEMS,
             [&](int64_t token) { rms_norm(out + token * width, x + token * width, weight, eps, width); });
}
