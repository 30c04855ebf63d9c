// Gated DeltaNet: convolution, gates, recurrence and gated norm, with one task for each row and value head.
//
// Prefill uses the plain recurrence too. In float32 it takes four operations for each token and element of the state,
// while the chunked form takes three plus a triangular solve. It also gives bitwise the same result wherever a sequence
// is split. The state's columns are independent, so they are processed in strips that fit the L1 cache. A float16 strip
// is upcast to float32. It is rounded after each decode token, and after each prefill chunk.
#include "step.h"
#include "threads.h"

// The parameters of a DeltaNet layer, as in kernels/weights.py. The head size is a multiple of 32.
struct DeltaNet {
    int64_t layer;
    const float *conv, *rate, *dt_bias, *norm;
    float eps;
};

namespace {

constexpr int STRIP_VECTORS = LANES == 16 ? 2 : 4, STRIP = STRIP_VECTORS * LANES;
// This exceeds the tokens of any decode row, so a decode row is always one chunk.
constexpr int CHUNK_TOKENS = 32;
constexpr float L2_EPS = 1e-6f;

// Stores a float16 state with saturation at the largest finite value. NaN stays NaN.
INLINE void store_state(Float16* to, Floats x) {
    constexpr float MOST = 65504;
    store(to, greater(splat(-MOST), lesser(splat(MOST), x)));
}
INLINE void store_state(float* to, Floats x) { store(to, x); }

// Rounds `x` to the precision of `Item`.
template <class Item> INLINE Floats rounded(Floats x) {
    Item items[LANES];
    store_state(items, x);
    return load(items);
}

template <class To, class From> INLINE void convert(To* to, const From* from, int64_t count) {
    for (int64_t i = 0; i < count; i += LANES) store_state(to + i, load(from + i));
}

// state = state * decay + key' correction
struct Update {
    const float *key, *correction;
    float decay;
};

struct Token {
    float *query, *key, *value, *correction;
    // `query_dot_key` is the dot product of the query and the key.
    float decay, beta, query_dot_key;
};

// A [dim, STRIP] slice of a state matrix, in the pool or in scratch memory.
struct Strip {
    float* data;
    int64_t stride;
};

// Makes passes over one strip. A pass can apply an update (UPDATE), and then multiply a token's key and query by the
// strip (RECALL). An updated state is rounded to the precision of `Kept`.
template <class Kept> struct Sweeper {
    int64_t dim, column;
    Strip now;
    // The next task's state is prefetched from here on, at `pace` bytes for each row.
    const char* ahead;
    int64_t pace;
    // These hold the token's key and query times the strip, from the last pass with RECALL.
    Floats for_key[STRIP_VECTORS], for_query[STRIP_VECTORS];

    template <bool UPDATE, bool RECALL> void sweep(const Update* update, Strip to, const Token* token) {
        Floats correction[STRIP_VECTORS], keyed[STRIP_VECTORS] = {}, queried[STRIP_VECTORS] = {};
        FOR_UNROLLED (int v = 0; v < STRIP_VECTORS; v++)
            correction[v] = UPDATE ? load(update->correction + column + v * LANES) : Floats{};
        // These are copied to locals, because the compiler must assume that the stores below can alias any memory.
        const Update u = UPDATE ? *update : Update{};
        const Token t = RECALL ? *token : Token{};
        const int64_t rows = dim, step = pace;
        const char* fetch = ahead;
        Strip from = now;
        if (UPDATE) now = to;
        for (int64_t i = 0; i < rows; i++, from.data += from.stride, to.data += to.stride, fetch += step) {
            const Floats old_key = splat(UPDATE ? u.key[i] : 0);
            const Floats key = splat(RECALL ? t.key[i] : 0), query = splat(RECALL ? t.query[i] : 0);
            FOR_UNROLLED (int v = 0; v < STRIP_VECTORS; v++) {
                if (v * sizeof(Floats) % CACHE_LINE == 0) prefetch(fetch + v * sizeof(Floats));
                Floats state = load(from.data + v * LANES);
                if (UPDATE) state = rounded<Kept>(fma(old_key, correction[v], state * u.decay));
                if (UPDATE) store(to.data + v * LANES, state);
                if (RECALL) keyed[v] = fma(key, state, keyed[v]), queried[v] = fma(query, state, queried[v]);
            }
        }
        ahead = fetch;
        FOR_UNROLLED (int v = 0; v < STRIP_VECTORS; v++) for_key[v] = keyed[v], for_query[v] = queried[v];
    }
};

// Computes one value head of one row. `Item` is the type of its state matrix and update buffer.
template <class Item> struct Head {
    static constexpr bool IS_HALF = !std::is_same_v<Item, float>;
    const Step& step;
    const DeltaNet& layer;
    const int64_t row, head;
    const Layout& layout = step.layout;
    const int64_t dim = layout.state_dim, slot = step.batch.slot[row];
    const int64_t channels = (2 * layout.key_heads + layout.value_heads) * dim;
    // This is the length of one token's input projection.
    const int64_t width = channels + layout.value_heads * (dim + 2);
    Item* const matrix = (Item*)piece(0);
    float* const aux = piece(1);

    float* piece(int64_t kind) const {
        const int64_t index = (kind * layout.state_layers + layer.layer) * layout.value_heads + head;
        return step.state(slot, step.slots.pieces[index]);
    }
    Item* update_at(int64_t entry) const { return (Item*)(aux + layout.updates_at) + 2 * entry * dim; }

    // Prefetches the entries that the row will touch, which are few of them if the layout has room for many drafts.
    void prefetch_aux() const {
        auto fetch = [](const float* from, int64_t words) {
            for (int64_t i = 0; i < words; i += CACHE_LINE / sizeof(float)) prefetch(from + i);
        };
        const int64_t count = step.batch.count[row], conv_words = layout.updates_at / layout.conv_len;
        const int64_t oldest = step.batch.start[row] + layout.conv_len - (CONV_WIDTH - 1);
        for (int64_t i = 0; i < lesser<int64_t>(CONV_WIDTH - 1 + count, layout.conv_len); i++)
            fetch(aux + (oldest + i) % layout.conv_len * conv_words, conv_words);
        if (row >= step.batch.decode_rows) return;
        const int64_t used = (step.slots.num_updates[slot] + count) * 2 * dim * sizeof(Item) / sizeof(float);
        fetch(aux + layout.updates_at, lesser(used, layout.decays_at - layout.updates_at));
        prefetch(aux + layout.decays_at);
    }

    // Returns the update buffer as float32 [entries, 2 (key, correction), dim]. A float16 one is upcast into `memory`.
    const float* read_updates(int64_t entries, float* memory) const {
        if (!IS_HALF) return aux + layout.updates_at;
        for (int64_t entry = 0; entry < entries; entry++) {
            float* key = memory + 2 * entry * dim;
            for (int64_t i = 0; i < dim; i += LANES) {
                const Floats a = load(update_at(entry) + 2 * i), b = load(update_at(entry) + 2 * i + LANES);
                store(key + i, shuffle(a, b, [](int lane) { return 2 * lane; }));
                store(key + dim + i, shuffle(a, b, [](int lane) { return 2 * lane + 1; }));
            }
        }
        return memory;
    }

    // Every input passes through the conv state, so it is rounded in the same way whether or not a step ends after it.
    template <class T> void convolve(const Token& token, const float* x, int64_t position) const {
        const int64_t key_head = head / (layout.value_heads / layout.key_heads), size = dim, taps = channels;
        const int64_t heads[] = {key_head, layout.key_heads + key_head, 2 * layout.key_heads + head};
        T* conv_inputs[CONV_WIDTH];
        for (int back = 0; back < CONV_WIDTH; back++)
            conv_inputs[back] = (T*)aux + (position + layout.conv_len - back) % layout.conv_len * 3 * dim;
        for (int part = 0; part < 3; part++) {
            const float *input = x + heads[part] * size, *conv = layer.conv + heads[part] * size;
            for (int64_t i = 0, at = part * size; i < size; i += LANES, at += LANES) {
                prefetch(input + 2 * width + i);
                Floats total{};
                FOR_UNROLLED (int back = CONV_WIDTH - 1; back >= 0; back--) {
                    if (!back) store(conv_inputs[0] + at, load(input + i));
                    if (back <= position)
                        total =
                            fma(load(conv_inputs[back] + at), load(conv + (CONV_WIDTH - 1 - back) * taps + i), total);
                }
                store(token.query + at, silu(total));
            }
        }
    }

    // memory: [4 (query, key, value, correction), dim]
    template <class Kept> Token prepare(float* memory, const float* x, int64_t position) const {
        Token token{memory, memory + dim, memory + 2 * dim, memory + 3 * dim, 0, 0, 0};
        with_float_type(layout.format, [&](auto item) { convolve<decltype(item)>(token, x, position); });
        const float query_scale = 1 / sqrtf((sum_of_squares(token.query, dim) + L2_EPS) * dim);
        const float key_scale = 1 / sqrtf(sum_of_squares(token.key, dim) + L2_EPS);
        Floats query_dot_key{};
        for (int64_t i = 0; i < dim; i += LANES) {
            Floats query = load(token.query + i) * query_scale, key = rounded<Kept>(load(token.key + i) * key_scale);
            store(token.query + i, query);
            store(token.key + i, key);
            query_dot_key = fma(query, key, query_dot_key);
            prefetch(x + channels + head * dim + i);
        }
        const float* gates = x + channels + layout.value_heads * dim + head;
        prefetch(gates + 2 * width);
        prefetch(gates + 2 * width + layout.value_heads);
        const float a = gates[0] + layer.dt_bias[head];
        token.decay = expf(layer.rate[head] * (a > 20 ? a : log1pf(expf(a))));
        token.beta = 1 / (1 + expf(-gates[layout.value_heads]));
        token.query_dot_key = sum(query_dot_key);
        return token;
    }

    // Applies `entries` buffered updates and then the tokens. Each token's output overwrites its value. The state is
    // written back as it is after `settled` tokens, unless that is 0.
    template <class Kept> void recur(const Token* tokens, int64_t count, const float* updates, int64_t entries,
                                     int64_t settled, float* scratch, const Item* next) const {
        const int64_t sweeps = greater<int64_t>(entries - 1, 0) + count + (settled == count);
        const int64_t pace = ceil_div(STRIP * sizeof(Item), sweeps);
        for (int64_t column = 0; column < dim; column += STRIP) {
            const Strip spare{scratch, STRIP}, home = IS_HALF ? spare : Strip{(float*)matrix + column, dim};
            auto write_back = [&] {
                for (int64_t i = 0; IS_HALF && i < dim; i++)
                    convert(matrix + i * dim + column, scratch + i * STRIP, STRIP);
            };
            for (int64_t i = 0; IS_HALF && i < dim; i++) convert(scratch + i * STRIP, matrix + i * dim + column, STRIP);
            Sweeper<Kept> strip{dim, column, home, (const char*)(next + column * dim), pace, {}, {}};
            Update pending{};
            for (int64_t entry = 0; entry < entries; entry++) {
                if (entry) strip.template sweep<true, false>(&pending, spare, nullptr);
                pending = {updates + 2 * entry * dim, updates + (2 * entry + 1) * dim, aux[layout.decays_at + entry]};
            }
            for (int64_t t = 0; t < count; t++) {
                const Token& token = tokens[t];
                if (pending.key)
                    strip.template sweep<true, true>(&pending, t && t == settled ? home : spare, &token);
                else
                    strip.template sweep<false, true>(nullptr, spare, &token);
                if (t && t == settled) write_back();
                FOR_UNROLLED (int v = 0; v < STRIP_VECTORS; v++) {
                    const int64_t at = column + v * LANES;
                    Floats missing = load(token.value + at) - strip.for_key[v] * token.decay;
                    Floats correction = rounded<Kept>(missing * token.beta);
                    store(token.correction + at, correction);
                    // This equals the query times the updated state, and needs no further pass over that state.
                    store(token.value + at,
                          fma(correction, splat(token.query_dot_key), strip.for_query[v] * token.decay));
                }
                pending = {token.key, token.correction, token.decay};
            }
            if (settled == count) {
                strip.template sweep<true, false>(&pending, home, nullptr);
                write_back();
            }
        }
    }

    void append(int64_t entry, const Token& token) const {
        Item* const to = update_at(entry);
        for (int64_t i = 0; i < dim; i += LANES) {
            const Floats key = load(token.key + i), correction = load(token.correction + i);
            if (IS_HALF) {
                store(to + 2 * i, shuffle(key, correction, [](int lane) { return lane / 2 + lane % 2 * LANES; }));
                store(to + 2 * i + LANES,
                      shuffle(key, correction, [](int lane) { return (LANES + lane) / 2 + lane % 2 * LANES; }));
            } else {
                store(to + i, key);
                store(to + dim + i, correction);
            }
        }
        aux[layout.decays_at + entry] = token.decay;
    }

    template <class Kept> void run(const float* mixed, float* out, const Item* next) const {
        static thread_local Scratch scratch;
        const Batch& batch = step.batch;
        const bool decoding = row < batch.decode_rows;
        const int64_t entries = decoding ? step.slots.num_updates[slot] : 0;
        float* const memory = scratch.get<float>((STRIP + 4 * CHUNK_TOKENS + 2 * entries) * dim);
        const float* updates = read_updates(entries, memory + (STRIP + 4 * CHUNK_TOKENS) * dim);
        if (!batch.start[row]) memset(matrix, 0, dim * dim * sizeof(Item));
        for (int64_t done = 0; done < batch.count[row]; done += CHUNK_TOKENS) {
            const int64_t count = lesser<int64_t>(CHUNK_TOKENS, batch.count[row] - done);
            const int64_t first = batch.offset[row] + done;
            Token tokens[CHUNK_TOKENS];
            for (int64_t t = 0; t < count; t++)
                tokens[t] = prepare<Kept>(memory + (STRIP + 4 * t) * dim, mixed + (first + t) * width,
                                          batch.start[row] + done + t);
            const int64_t settled = decoding ? entries + count > layout.max_updates : count;
            recur<Kept>(tokens, count, updates, entries, settled, memory, next);
            for (int64_t t = settled; t < count; t++) append(settled ? t - settled : entries + t, tokens[t]);
            for (int64_t t = 0; t < count; t++) {
                float* y = out + ((first + t) * layout.value_heads + head) * dim;
                const float* z = mixed + (first + t) * width + channels + head * dim;
                rms_norm(y, tokens[t].value, layer.norm, layer.eps, dim);
                for (int64_t i = 0; i < dim; i += LANES) store(y + i, load(y + i) * silu(load(z + i)));
            }
        }
    }
};

template <class Item> void run_heads(const Step& step, const DeltaNet& layer, const float* mixed, float* out) {
    const int64_t heads = step.layout.value_heads, tasks = step.batch.rows * heads;
    auto head = [&](int64_t task) { return Head<Item>{step, layer, task / heads, task % heads}; };
    parallel(tasks, true, [&](int64_t task) {
        if (!step.batch.count[task / heads]) return;
        const Head<Item> next = head(lesser(task + 1, tasks - 1));
        next.prefetch_aux();
        if (task / heads < step.batch.decode_rows)
            head(task).template run<Item>(mixed, out, next.matrix);
        else
            head(task).template run<float>(mixed, out, next.matrix);
    });
}

}  // namespace

EXPORT void deltanet(const Batch& batch, const Slots& slots, const Layout& layout, const DeltaNet& layer,
                     const float* mixed, float* out) {
    const Step step{batch, slots, layout};
    (layout.state_item_bytes == 2 ? run_heads<Float16> : run_heads<float>)(step, layer, mixed, out);
}
