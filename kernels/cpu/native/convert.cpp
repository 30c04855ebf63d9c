// Faster versions of two conversions that the loader defines in torch. Each call runs on the caller's thread.
#include "matrix.h"

namespace {

// Quantises LANES groups, one in each lane, as engine/weights/rounding.py does. It overwrites `weights` with the codes.
INLINE void quantize_groups(Floats* weights, int bits, const float* margins, int64_t candidates, Float16* scales) {
    const float half = 1 << (bits - 1);
    Floats high = weights[0], low = weights[0], nan_flag{};
    for (int i = 0; i < GROUP; i++)
        high = greater(high, weights[i]), low = lesser(low, weights[i]), nan_flag += weights[i] * 0;
    const auto inverse_of = [](Floats scale) { return magnitude(1 / scale) < INFINITY ? 1 / scale : Floats{}; };
    const auto encode = [&](Floats x) { return lesser(greater(x, splat(-half)), splat(half - 1)) + ROUNDER - ROUNDER; };
    const Floats peak = high > -low ? -high : -low;
    Floats best_fit = peak * 0, best_score{};
    for (int64_t candidate = 0; candidate < candidates; candidate++) {
        const Floats inverse = inverse_of(peak / (half - margins[candidate]));
        Floats along{}, squares{};
        for (int i = 0; i < GROUP; i++) {
            const Floats code = encode(weights[i] * inverse);
            along += weights[i] * code;
            squares = fma(code, code, squares);
        }
        const Floats fit = along / squares, score = along * fit;
        best_fit = score > best_score ? fit : best_fit;
        best_score = greater(score, best_score);
    }
    store(scales, nan_flag == 0 ? lesser(greater(best_fit, splat(-65504)), splat(65504)) : nan_flag);
    const Floats inverse = inverse_of(load(scales));
    for (int i = 0; i < GROUP; i++) weights[i] = encode(weights[i] * inverse) + half;
}

// `in` holds LANES groups, of which the first `count` are written.
template <class T, int BITS> void quantize_some(const T* in, int64_t count, const float* margins, int64_t candidates,
                                                uint8_t* codes, Float16* scales) {
    Floats weights[GROUP];
    for (int part = 0; part < GROUP; part += LANES) {
        FOR_UNROLLED (int lane = 0; lane < LANES; lane++) weights[part + lane] = load(in + lane * GROUP + part);
        transpose(weights + part);
    }
    Float16 found[LANES];
    quantize_groups(weights, BITS, margins, candidates, found);
    memcpy(scales, found, count * sizeof(Float16));
    for (int word = 0; word < BITS; word++) {
        Words packed{};
        FOR_UNROLLED (int i = 0; i < GROUP / BITS; i++)
            packed |= (Words) __builtin_convertvector(weights[word * GROUP / BITS + i], Ints) << BITS * i;
        for (int lane = 0; lane < count; lane++) write<uint32_t>(codes + 4 * (lane * BITS + word), packed[lane]);
    }
}

// These are the codes of 16 columns, a byte each.
typedef uint32_t Codes __attribute__((vector_size(16)));

INLINE Codes field(const uint8_t* bytes, int index, int bits) {
    return read<Codes>(bytes) >> index * bits & ((1 << bits) - 1) * 0x01010101u;
}

// Each of GGUF's block types gives the codes of columns 16k to 16k + 15, and copies its scales and subscales.
struct Q4_0 {
    static constexpr int BYTES = 18, WEIGHTS = 32, BITS = 4, SCALES_AT = 0, SCALE_BYTES = 2, SUBSCALE_BYTES = 0;
    static INLINE Codes codes(const uint8_t* block, int k) { return field(block + 2, k, 4); }
    static INLINE void subscales(const uint8_t*, uint8_t*) {}
};

struct Q8_0 : Q4_0 {
    static constexpr int BYTES = 34, BITS = 8;
    static INLINE Codes codes(const uint8_t* block, int k) { return read<Codes>(block + 2 + 16 * k) ^ 0x80808080; }
};

struct Q4_K {
    static constexpr int BYTES = 144, WEIGHTS = 256, BITS = 4, SCALES_AT = 0, SCALE_BYTES = 4, SUBSCALE_BYTES = 16;
    static INLINE Codes codes(const uint8_t* block, int k) {
        return field(block + 16 + k / 4 * 32 + k % 2 * 16, k / 2 % 2, 4);
    }
    static INLINE void subscales(const uint8_t* block, uint8_t* out) {
        for (int group = 0; group < 4; group++) {
            for (int entry = 0; entry < 2; entry++) {
                const uint8_t early = block[4 + 4 * entry + group], late = block[12 + group] >> 4 * entry & 15;
                out[2 * group + entry] = early & 63;
                out[8 + 2 * group + entry] = late | early >> 6 << 4;
            }
        }
    }
};

struct Q5_K : Q4_K {
    static constexpr int BYTES = 176, BITS = 5;
    static INLINE Codes codes(const uint8_t* block, int k) {
        return Q4_K::codes(block + 32, k) | field(block + 16 + k % 2 * 16, k / 2, 1) << 4;
    }
};

struct Q6_K {
    static constexpr int BYTES = 210, WEIGHTS = 256, BITS = 6, SCALES_AT = 208, SCALE_BYTES = 2, SUBSCALE_BYTES = 16;
    static INLINE Codes codes(const uint8_t* block, int k) {
        const Codes high = field(block + 128 + k / 8 * 32 + k % 2 * 16, k / 2 % 4, 2);
        return field(block + k / 8 * 64 + k % 4 * 16, k / 4 % 2, 4) | high << 4;
    }
    static INLINE void subscales(const uint8_t* block, uint8_t* out) { memcpy(out, block + 192, 16); }
};

struct IQ4_XS {
    static constexpr int BYTES = 136, WEIGHTS = 256, BITS = 4, SCALES_AT = 0, SCALE_BYTES = 2, SUBSCALE_BYTES = 8;
    static INLINE Codes codes(const uint8_t* block, int k) { return field(block + 8 + k / 2 * 16, k % 2, 4); }
    static INLINE void subscales(const uint8_t* block, uint8_t* out) {
        for (int group = 0; group < 8; group++) {
            const int low = block[4 + group / 2] >> group % 2 * 4 & 15,
                      high = read<uint16_t>(block + 2) >> 2 * group & 3;
            out[group] = low + 16 * high - 32;
        }
    }
};

// Gathers the bits above the nibbles of 16 codes into the lowest four fields of each byte of a word.
INLINE uint32_t high_fields(Codes codes, int bits) {
    const Codes high = codes >> 4 & 0x03030303;
    return high[0] | high[1] << bits | high[2] << 2 * bits | high[3] << 3 * bits;
}

template <class Type> void convert_row(const uint8_t* block, int64_t columns, BlockLayout layout, uint8_t* out) {
    for (int64_t index = 0; index < columns / Type::WEIGHTS; index++, block += Type::BYTES) {
        memcpy(out + layout.scales_at + index * Type::SCALE_BYTES, block + Type::SCALES_AT, Type::SCALE_BYTES);
        Type::subscales(block, out + layout.subscales_at + index * Type::SUBSCALE_BYTES);
        FOR_UNROLLED (int k = 0; k < Type::WEIGHTS / 16; k += 2) {
            const int64_t column = index * Type::WEIGHTS + 16 * k;
            const Codes first = Type::codes(block, k), second = Type::codes(block, k + 1);
            uint8_t* high = out + layout.high_bits_at + column * (Type::BITS % 4) / 8;
            if (Type::BITS == 8) write(out + column, first), write(out + column + 16, second);
            if (Type::BITS < 8) write(out + column / 2, (first & 0x0F0F0F0F) | (second & 0x0F0F0F0F) << 4);
            if (Type::BITS == 5) write(high, high_fields(first, 1) | high_fields(second, 1) << 4);
            if (Type::BITS == 6) write(high, high_fields(first, 2)), write(high + 4, high_fields(second, 2));
        }
    }
}

}  // namespace

EXPORT void quantize(Format format, const void* weights, int64_t groups, int64_t bits, const float* margins,
                     int64_t candidates, uint8_t* codes, Float16* scales) {
    with_float_type(format, [&](auto item) {
        using T = decltype(item);
        const auto run = bits == 4 ? quantize_some<T, 4> : quantize_some<T, 8>;
        T padded[LANES * GROUP] = {};
        for (int64_t first = 0; first < groups; first += LANES) {
            const int64_t count = lesser<int64_t>(LANES, groups - first);
            const T* in = (const T*)weights + first * GROUP;
            if (count < LANES) in = (const T*)memcpy(padded, in, count * GROUP * sizeof(T));
            run(in, count, margins, candidates, codes + first * 4 * bits, scales + first);
        }
    });
}

// Converts whole GGUF blocks to the block format. `type` is an index into `GGUF_TYPES` in conversions.py.
EXPORT void convert_blocks(int64_t type, const uint8_t* raw, int64_t stride, int64_t rows, int64_t columns,
                           const BlockLayout& layout, uint8_t* out) {
    constexpr decltype(&convert_row<Q4_0>) TYPES[] = {convert_row<Q4_0>, convert_row<Q8_0>, convert_row<Q4_K>,
                                                      convert_row<Q5_K>, convert_row<Q6_K>, convert_row<IQ4_XS>};
    for (int64_t row = 0; row < rows; row++)
        TYPES[type](raw + row * stride, columns, layout, out + row * layout.row_bytes);
}
