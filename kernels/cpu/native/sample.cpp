// Gumbel-max sampling without a sort. kernels/reference/sampling.py defines the result.
#include "step.h"
#include "threads.h"

namespace {

template <class T> INLINE T mix(T x) {
    x = (x ^ x >> 16) * 0x85EBCA6B;
    x = (x ^ x >> 13) * 0xC2B2AE35;
    return x ^ x >> 16;
}

INLINE bool any(Ints mask) { return largest(mask ? splat(1) : splat(0)) > 0; }

// These are the tokens that can still be sampled. The arrays are padded to whole vectors, with an infinite gap and zero
// mass.
struct Candidates {
    float* gap;   // (best logit - logit) / temperature
    float* mass;  // exp(-gap)
    uint32_t* token;
    int64_t count;

    struct Measure {
        float count, mass;
    };
    Measure within(float limit) const {
        Floats number{}, total{};
        for (int64_t i = 0; i < count; i += LANES) {
            Ints inside = load(gap + i) <= limit;
            number += inside ? splat(1) : Floats{};
            total += inside ? load(mass + i) : Floats{};
        }
        return {sum(number), sum(total)};
    }

    void keep_within(float limit) {
        int64_t kept = 0;
        for (int64_t i = 0; i < count; i += LANES)
            if (any(load(gap + i) <= limit))
                for (int64_t j = i; j < i + LANES; j++) {
                    gap[kept] = gap[j], mass[kept] = mass[j], token[kept] = token[j];
                    kept += gap[j] <= limit;
                }
        for (count = kept; kept % LANES; kept++) gap[kept] = INFINITY, mass[kept] = 0;
    }

    // Returns the smallest gap, up to `limit`, within which the tokens' count or mass reaches `target`. Gaps are not
    // negative, so their bit patterns sort like their values, and can be bisected.
    float limit_for(float Measure::* measure, float target, float limit) {
        uint32_t low = 0, high = read<uint32_t>(&limit);
        while (low < high) {
            const uint32_t middle = (low + high) / 2;
            const Measure found = within(read<float>(&middle));
            if (found.*measure < target) {
                low = middle + 1;
                continue;
            }
            high = middle;
            if (found.count < count / 8) keep_within(read<float>(&high));
        }
        return read<float>(&high);
    }

    int32_t draw(float limit, const uint32_t* seed, uint32_t position) const {
        const uint32_t first = mix(seed[0] ^ mix(position + 1)), second = mix(seed[1] + first);
        float best = -INFINITY, reach = INFINITY;
        int32_t winner = 0;
        for (int64_t i = 0; i < count; i += LANES) {
            Words bits = mix(mix(read<Words>(token + i) ^ first) + second);
            Floats uniform = (to_floats((Ints)(bits >> 9)) + 0.5f) * 0x1p-23f;
            // The noise is at most -log(1 - uniform). That bound rules out most tokens without computing a logarithm.
            Ints can_win = (load(gap + i) <= limit) & (1 - uniform <= load(mass + i) * reach);
            if (!any(can_win)) continue;
            for (int lane = 0; lane < LANES; lane++) {
                float score = can_win[lane] ? -logf(-logf(uniform[lane])) - gap[i + lane] : -INFINITY;
                if (score > best) best = score, reach = 1.001f * expf(-score), winner = token[i + lane];
            }
        }
        return winner;
    }
};

INLINE Floats penalised(Floats logits, Ints token_counts, const SamplingParams& params) {
    Floats count = to_floats(lesser(token_counts >> 1, Ints{} + MAX_COUNT));
    logits = token_counts > 0 ? (logits > 0 ? logits / params.repetition : logits * params.repetition) : logits;
    return logits - params.frequency * count - (count > 0 ? splat(params.presence) : Floats{});
}

void penalise(float* out, const float* logits, int64_t count, const int16_t* token_counts, const SamplingParams& params,
              const int32_t* drafts, int64_t draft_count) {
    auto one = [&](int64_t token) {
        int32_t times = token_counts[token];
        for (int64_t i = 0; i < draft_count; i++) times += 2 * (drafts[i] == token);
        out[token] = penalised(splat(logits[token]), Ints{} + times, params)[0];
    };
    int64_t i = 0;
    for (; i + LANES <= count; i += LANES)
        store(out + i, penalised(load(logits + i), (Ints)upcast(read<Shorts>(token_counts + i)), params));
    for (; i < count; i++) one(i);
    for (i = 0; i < draft_count; i++)
        if (drafts[i] < count) one(drafts[i]);
}

int32_t sample_one(const float* logits, int64_t count, int64_t logits_index, const Batch& batch, const Slots& slots) {
    static thread_local Scratch scratch;
    const int64_t row = batch.row[logits_index], slot = batch.slot[row], room = ceil_div(count, LANES) * LANES;
    const SamplingParams params = slots.sampling_params[slot];
    float* memory = scratch.get<float>(3 * room);
    if (params.penalised()) {
        // This token follows the drafts before it in its row, which `token_counts` does not include yet.
        const int64_t drafts = row < batch.decode_rows ? logits_index - batch.offset[row] : 0;
        penalise(memory, logits, count, slots.token_counts + slot * slots.vocabulary, params,
                 batch.token + logits_index + 1 - drafts, drafts);
        logits = memory;
    }
    auto logits_at = [&](int64_t i) {
        if (i + LANES <= count) return load(logits + i);
        return lane_numbers() < int32_t(count - i) ? load(logits + i, count - i) : splat(-INFINITY);
    };

    Floats top = splat(-INFINITY);
    Ints top_at{}, faulty{};
    for (int64_t i = 0; i < count; i += LANES) {
        Floats x = logits_at(i);
        faulty |= x != x;
        top_at = x > top ? Ints{} + (int32_t)i : top_at;
        top = greater(x, top);
    }
    const float best = largest(top);
    if (any(faulty) || !std::isfinite(best)) return INVALID;
    if (params.temperature == 0) {
        int32_t first = INT32_MAX;
        for (int lane = 0; lane < LANES; lane++)
            if (top[lane] == best) first = lesser(first, top_at[lane] + lane);
        return first;
    }

    Candidates candidates{memory, memory + room, (uint32_t*)memory + 2 * room, count};
    for (int64_t i = 0; i < count; i += LANES) {
        Floats gap = magnitude((best - logits_at(i)) / params.temperature);
        store(candidates.gap + i, gap);
        store(candidates.mass + i, exp(-gap));
        write(candidates.token + i, lane_numbers() + (int32_t)i);
    }
    // Beyond this gap a token's probability is negligible, and no noise can make it the maximum.
    float limit = 80;
    if (slots.top_k[slot] > 0) limit = candidates.limit_for(&Candidates::Measure::count, slots.top_k[slot], limit);
    if (params.top_p < 1)
        limit = candidates.limit_for(&Candidates::Measure::mass, params.top_p * candidates.within(limit).mass, limit);
    if (params.min_p > 0) limit = lesser(limit, (float)-log((double)params.min_p));
    return candidates.draw(limit, slots.seed + 2 * slot, batch.position[logits_index]);
}

}  // namespace

EXPORT void sample(const Batch& batch, const Slots& slots, const float* logits, int64_t samples, int64_t stride,
                   int64_t count, const int32_t* logits_indices, int32_t* out) {
    parallel(samples, true, [&](int64_t i) {
        out[i] = logits_indices[i] < 0 ? 0 : sample_one(logits + i * stride, count, logits_indices[i], batch, slots);
    });
}
