// One step's batch, the slots and the pool. kernels/batch.py and kernels/layout.py describe the fields.
#pragma once

#include "simd.h"

constexpr int BLOCK_TOKENS = 64, CONV_WIDTH = 4;
constexpr int32_t FROM_SLOT = -1, INVALID = -1, REJECTED = -2, MAX_COUNT = (1 << 14) - 1;

struct Layout {
    Format format;
    int64_t block_words, kv_heads, head_dim, state_layers, key_heads, value_heads, state_dim;
    int64_t conv_len, max_updates, updates_at, decays_at, aux_words, hidden, hidden_at, state_blocks, state_item_bytes,
        fp8_kv;
    float* pool;

    // Calls `body` with a value of the type that keys and values have.
    template <class Body> INLINE void with_kv_type(Body body) const {
        fp8_kv ? body(E4M3{}) : with_float_type(format, body);
    }
};

struct SamplingParams {
    float temperature, top_p, min_p, presence, frequency, repetition;
    bool penalised() const { return presence != 0 || frequency != 0 || repetition != 1; }
};

struct Slots {
    int64_t most_blocks, vocabulary;
    int32_t *kv_blocks, *state_blocks, *pieces, *length, *token, *num_updates;
    uint32_t* seed;
    int32_t* top_k;
    SamplingParams* sampling_params;
    int16_t* token_counts;
};

struct Batch {
    int64_t decode_rows, tokens, rows;
    int32_t *token, *position, *row, *slot, *offset, *count, *start, *first_sample;
    const float* angles;  // This may be null.
};

struct Step {
    const Batch& batch;
    const Slots& slots;
    const Layout& layout;

    // Returns one head's keys [BLOCK_TOKENS, head_dim] in a block. Its values are `values_at()` items later.
    template <class T> T* keys(int64_t block, int64_t layer, int64_t head) const {
        return (T*)(layout.pool + block * layout.block_words) + 2 * layer * values_at() +
               head * BLOCK_TOKENS * layout.head_dim;
    }
    int64_t values_at() const { return layout.kv_heads * BLOCK_TOKENS * layout.head_dim; }

    // Returns the address of the 4-byte word at offset `at` in a slot's recurrent state.
    float* state(int64_t slot, int64_t at) const {
        int64_t block = slots.state_blocks[slot * layout.state_blocks + at / layout.block_words];
        return layout.pool + block * layout.block_words + at % layout.block_words;
    }
};
