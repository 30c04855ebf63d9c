// Normalises queries and keys, applies RoPE to them, and writes keys and values to the pool.
#include "attention.h"
#include "threads.h"

namespace {

// angles: [2 (cos, sin), pairs]
void norm_and_rotate(float* out, const float* x, int64_t dim, const float* norm, float eps, const float* angles,
                     int64_t pairs) {
    if (norm)
        rms_norm(out, x, norm, eps, dim);
    else
        memcpy(out, x, dim * sizeof(float));
    for (int64_t i = 0; i < pairs; i += LANES) {
        Floats cos = load(angles + i, pairs - i), sin = load(angles + pairs + i, pairs - i);
        Floats first = load(out + i, pairs - i), second = load(out + pairs + i, pairs - i);
        store(out + i, first * cos - second * sin, pairs - i);
        store(out + pairs + i, second * cos + first * sin, pairs - i);
    }
}

}  // namespace

EXPORT void attention_prologue(const Batch& batch, const Slots& slots, const Layout& layout, const Attention& layer,
                               const float* qkv, float* queries) {
    const Step step{batch, slots, layout};
    const int64_t dim = layout.head_dim, kv_heads = layout.kv_heads;
    parallel(batch.tokens, true, [&](int64_t token) {
        static thread_local Scratch scratch;
        const int64_t row = batch.row[token];
        if (row < 0) return;
        const int64_t position = batch.position[token], slot = batch.slot[row];
        // A chunk that is longer than the ring writes only its last tokens.
        if (layer.window && position < batch.start[row] + batch.count[row] - layer.ring_pages * BLOCK_TOKENS) return;
        const float* x = qkv + token * layer.row_heads(layout) * dim;
        const float* angles =
            batch.angles ? batch.angles + token * 2 * layer.pairs : layer.rotary + position * 2 * layer.pairs;
        for (int64_t head = 0; head < layer.heads; head++) {
            float* query = queries + (token * layer.heads + head) * dim;
            norm_and_rotate(query, x + layer.query_at(head) * dim, dim, layer.query_norm, layer.query_eps, angles,
                            layer.pairs);
        }
        x += layer.query_at(layer.heads) * dim;
        float* key = scratch.get<float>(dim);
        for (int64_t head = 0; head < kv_heads; head++, x += dim) {
            norm_and_rotate(key, x, dim, layer.key_norm, layer.key_eps, angles, layer.pairs);
            layout.with_kv_type([&](auto item) {
                auto* target = layer.keys<decltype(item)>(step, slot, head, position) + position % BLOCK_TOKENS * dim;
                for (int64_t i = 0; i < dim; i += LANES) {
                    store(target + i, load(key + i));
                    store(target + step.values_at() + i, load(x + kv_heads * dim + i));
                }
            });
        }
    });
}
