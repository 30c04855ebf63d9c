// Reads and updates the per-slot tables that carry a sequence from one step to the next.
#include "step.h"

#include "threads.h"

EXPORT void begin_step(const Batch& batch, const Slots& slots) {
    for (int64_t row = 0; row < batch.rows; row++)
        if (batch.start[row] == FROM_SLOT) batch.start[row] = slots.length[batch.slot[row]];
    for (int64_t i = 0; i < batch.tokens; i++) {
        int32_t row = batch.row[i];
        batch.position[i] = row < 0 ? 0 : batch.start[row] + i - batch.offset[row];
        if (batch.token[i] == FROM_SLOT) batch.token[i] = slots.token[batch.slot[row]];
    }
}

EXPORT void end_step(const Batch& batch, const Slots& slots, const Layout& layout, int32_t* sampled,
                     const float* hidden) {
    const Step step{batch, slots, layout};
    for (int64_t row = 0; row < batch.rows; row++) {
        const int32_t count = batch.count[row], slot = batch.slot[row], offset = batch.offset[row],
                      first_sample = batch.first_sample[row];
        if (!count) continue;
        int32_t kept = count, sampled_count = first_sample >= 0, num_updates = 0;
        if (row < batch.decode_rows) {
            for (kept = 1; kept < count && sampled[first_sample + kept - 1] == batch.token[offset + kept];) kept++;
            for (int32_t i = kept; i < count; i++) sampled[first_sample + i] = REJECTED;
            sampled_count *= kept;
            num_updates =
                slots.num_updates[slot] + count <= layout.max_updates ? slots.num_updates[slot] + kept : kept - 1;
        }
        slots.length[slot] = batch.start[row] + kept;
        slots.num_updates[slot] = num_updates;
        int16_t* token_counts = slots.token_counts + slot * slots.vocabulary;
        for (int32_t i = 0; i < sampled_count; i++) {
            int32_t token = sampled[first_sample + i];
            slots.token[slot] = greater(token, 0);
            if (token >= 0 && slots.sampling_params[slot].penalised() && token_counts[token] >> 1 < MAX_COUNT)
                token_counts[token] += 2;
        }
        if (layout.hidden)
            memcpy(step.state(slot, layout.hidden_at), hidden + (offset + kept - 1) * layout.hidden,
                   layout.hidden * sizeof(float));
    }
}

EXPORT void copy_blocks(const Layout& layout, const int32_t* pairs, int64_t count) {
    parallel(count, true, [&](int64_t i) {
        const int64_t words = layout.block_words;
        memmove(layout.pool + pairs[2 * i + 1] * words, layout.pool + pairs[2 * i] * words, words * sizeof(float));
    });
}
