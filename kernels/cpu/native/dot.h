// Integer dot products: each lane multiplies four quantised weights by four signed int8 activations.
#pragma once

#include "simd.h"

typedef uint16_t Pairs __attribute__((vector_size(4 * LANES)));
typedef int8_t ByteVector __attribute__((vector_size(4 * LANES)));

// `ByteDot<BITS>` sums `(code - middle) * activation` over a group. The weights are unsigned codes of BITS bits.
//
//     operand(codes)      converts codes for `add`, which then treats each as `code - middle + EXCESS`
//     add(sum, w, x)      adds four columns to a `Sum`, which must start at -EXCESS times the sum of the activations
//     end(sum)            returns the result
//
// Without a dot product instruction, narrow codes are summed in pairs of 16-bit integers. Those may wrap around on the
// way, but the result fits: a group has at most 32 columns of 5 bits, or 16 columns of 6 bits.
#if defined(PATH_AVX512)
template <int BITS> struct ByteDot {
    using Sum = Words;
    static constexpr int EXCESS = 1 << (BITS - 1);
    static INLINE Words operand(Words codes) { return codes; }
    static INLINE Sum add(Sum sum, Words w, Words x) {
        return (Sum)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)w, (__m512i)x);
    }
    static INLINE Ints end(Sum sum) { return (Ints)sum; }
};
#elif defined(PATH_AVX2)
// The instruction multiplies unsigned by signed bytes, and adds pairs with saturation. A pair of int8 fits only if both
// factors are at most 128, so those codes are centred on zero and their signs move to the activations.
template <int BITS> struct ByteDot {
    using Sum = std::conditional_t<BITS == 8, Words, Pairs>;
    static constexpr int EXCESS = BITS == 8 ? 0 : 1 << (BITS - 1);
    static INLINE Words operand(Words codes) { return BITS == 8 ? codes ^ 0x80808080 : codes; }
    static INLINE Ints add_pairs(__m256i pairs) { return (Ints)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)); }
    static INLINE Sum add(Sum sum, Words weights, Words activations) {
        const __m256i w = (__m256i)weights, x = (__m256i)activations;
        if (BITS < 8) return sum + (Sum)_mm256_maddubs_epi16(w, x);
        return sum + (Sum)add_pairs(_mm256_maddubs_epi16(_mm256_abs_epi8(w), _mm256_sign_epi8(x, w)));
    }
    static INLINE Ints end(Sum sum) { return BITS == 8 ? (Ints)sum : add_pairs((__m256i)sum); }
};
#elif defined(PATH_ARM_DOTPROD)
// The instruction multiplies signed bytes, so 8-bit codes are centred on zero.
template <int BITS> struct ByteDot {
    using Sum = Words;
    static constexpr int EXCESS = BITS == 8 ? 0 : 1 << (BITS - 1);
    static INLINE Words operand(Words codes) { return BITS == 8 ? codes ^ 0x80808080 : codes; }
    static INLINE Sum add(Sum sum, Words w, Words x) {
        return (Sum)vdotq_s32((int32x4_t)sum, (int8x16_t)w, (int8x16_t)x);
    }
    static INLINE Ints end(Sum sum) { return (Ints)sum; }
};
#else
template <int BITS> struct ByteDot {
    typedef int16_t SignedPairs __attribute__((vector_size(4 * LANES)));
    using Sum = std::conditional_t<BITS == 8, Words, Pairs>;
    static constexpr int EXCESS = 1 << (BITS - 1);
    static INLINE Words operand(Words codes) { return codes; }
    static INLINE Ints add_pairs(Words pairs) { return ((Ints)(pairs << 16) >> 16) + ((Ints)pairs >> 16); }
    static INLINE Sum add(Sum sum, Words w, Words x) {
        const SignedPairs even = (SignedPairs)(w & 0x00FF00FF) * ((SignedPairs)(x << 8) >> 8);
        const SignedPairs odd = (SignedPairs)(w >> 8 & 0x00FF00FF) * ((SignedPairs)x >> 8);
        if (BITS < 8) return sum + (Sum)even + (Sum)odd;
        return sum + (Sum)(add_pairs((Words)even) + add_pairs((Words)odd));
    }
    static INLINE Ints end(Sum sum) { return BITS == 8 ? (Ints)sum : add_pairs((Words)sum); }
};
#endif

// The sums of a tile of M tokens and V panels over one group.
template <int BITS, int M, int V> struct TileSums {
    using Dot = ByteDot<BITS>;
    using Sum = typename Dot::Sum;
    Sum sums[M][V];
#if defined(PATH_ARM_I8MM)
    // `smmla` multiplies two rows by two tokens. So for an even m below this, sums[m] has a panel's first two rows, and
    // sums[m + 1] has its last two. The lanes alternate between token m and token m + 1.
    static constexpr int PAIRED = M / 2 * 2;
#else
    static constexpr int PAIRED = 0;
#endif

    // `start(m)` points to the 4 bytes that token m's sums start at.
    template <class Start> INLINE explicit TileSums(Start start) {
        FOR_UNROLLED (int m = 0; m < M; m++) {
            Words first = splat_word(start(m));
#if defined(PATH_ARM_I8MM)
            if (m < PAIRED) first = vzip1q_u32(splat_word(start(m & ~1)), splat_word(start(m | 1)));
#endif
            FOR_UNROLLED (int v = 0; v < V; v++) sums[m][v] = (Sum)first;
        }
    }

    // Adds eight columns. `weights(v, half)` returns an operand of four, and `values(m)` points to eight activations.
    template <class Weights, class Values> INLINE void add(Weights weights, Values values) {
#if defined(PATH_ARM_I8MM)
        FOR_UNROLLED (int v = 0; v < V; v++) {
            const Words first = weights(v, 0), second = weights(v, 1);
            const Words rows[] = {vzip1q_u32(first, second), vzip2q_u32(first, second)};
            FOR_UNROLLED (int m = 0; m < PAIRED; m++) {
                const int8x16_t tokens = vcombine_s8(vld1_s8(values(m & ~1)), vld1_s8(values(m | 1)));
                sums[m][v] = (Sum)vmmlaq_s32((int32x4_t)sums[m][v], (int8x16_t)rows[m % 2], tokens);
            }
        }
#endif
        FOR_UNROLLED (int half = 0; half < 2; half++) {
            Words w[V];
            FOR_UNROLLED (int v = 0; v < V; v++) w[v] = weights(v, half);
            FOR_UNROLLED (int m = PAIRED; m < M; m++) {
                const Words x = splat_word(values(m) + 4 * half);
                FOR_UNROLLED (int v = 0; v < V; v++) sums[m][v] = Dot::add(sums[m][v], w[v], x);
            }
        }
    }

    INLINE Floats result(int m, int v) const {
#if defined(PATH_ARM_I8MM)
        if (m < PAIRED) {
            const Words first = sums[m & ~1][v], last = sums[m | 1][v];
            return to_floats((Ints)(m % 2 ? vuzp2q_u32(first, last) : vuzp1q_u32(first, last)));
        }
#endif
        return to_floats(Dot::end(sums[m][v]));
    }
};

// Replaces each byte of `indices`, which is below 16, by that byte of `table`. The table repeats every 16 bytes.
INLINE Words look_up(Words table, Words indices) {
#if defined(PATH_AVX512)
    return (Words)_mm512_shuffle_epi8((__m512i)table, (__m512i)indices);
#elif defined(PATH_AVX2)
    return (Words)_mm256_shuffle_epi8((__m256i)table, (__m256i)indices);
#elif defined(__aarch64__)
    return (Words)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)indices);
#else
    ByteVector found{};
    for (int i = 0; i < 16; i++) found[i] = ((ByteVector)table)[((ByteVector)indices)[i]];
    return (Words)found;
#endif
}
