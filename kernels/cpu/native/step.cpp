// What carries a sequence from one step to the next.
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
                      pick = batch.pick[row];
        if (!count) continue;
        int32_t kept = count, fresh = pick >= 0, logged = 0;
        if (row < batch.decode_rows) {
            for (kept = 1; kept < count && sampled[pick + kept - 1] == batch.token[offset + kept];) kept++;
            for (int32_t i = kept; i < count; i++) sampled[pick + i] = REJECTED;
            fresh *= kept;
            logged = slots.logged[slot] + count <= layout.log ? slots.logged[slot] + kept : kept - 1;
        }
        slots.length[slot] = batch.start[row] + kept;
        slots.logged[slot] = logged;
        int16_t* seen = slots.seen + slot * slots.vocabulary;
        for (int32_t i = 0; i < fresh; i++) {
            int32_t token = sampled[pick + i];
            slots.token[slot] = greater(token, 0);
            if (token >= 0 && slots.sampling_params[slot].penalised() && seen[token] >> 1 < MAX_COUNT) seen[token] += 2;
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
