// Sums of products of bytes: four of a weight's codes in each lane, times four signed activations.
#pragma once

#include "simd.h"

// `codes` readies a vector of unsigned BITS-bit codes, after which they count as `code - BIAS`.
// A sum starts with `begin(start)`, takes the eight steps of one group with `add`, and is read with `end(sum, start)`.
template <int BITS> struct ByteDot {
#if defined(PATH_AVX512)
    static constexpr int BIAS = 0;
    static INLINE Words codes(Words w) { return w; }
    static INLINE Ints begin(Ints start) { return start; }
    static INLINE Ints add(Ints total, Words w, Words x) {
        return (Ints)_mm512_dpbusd_epi32((__m512i)total, (__m512i)w, (__m512i)x);
    }
    static INLINE Ints end(Ints total, Ints) { return total; }
#elif defined(PATH_AVX2)
    // Two products are added in 16 bits. A whole group of int4 fits there; two of int8 fit only if both sides are
    // at most 128, so those codes are centred and hand their signs to the activations.
    static constexpr int BIAS = BITS == 8 ? 128 : 0;
    static INLINE Words codes(Words w) { return BITS == 8 ? w ^ 0x80808080 : w; }
    static INLINE Ints begin(Ints start) { return BITS == 8 ? start : Ints{}; }
    static INLINE Ints widened(__m256i pairs) { return (Ints)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)); }
    static INLINE Ints add(Ints total, Words codes, Words activations) {
        __m256i w = (__m256i)codes, x = (__m256i)activations;
        if (BITS == 8) return total + widened(_mm256_maddubs_epi16(_mm256_abs_epi8(w), _mm256_sign_epi8(x, w)));
        return (Ints)_mm256_add_epi16((__m256i)total, _mm256_maddubs_epi16(w, x));
    }
    static INLINE Ints end(Ints total, Ints start) { return BITS == 8 ? total : widened((__m256i)total) + start; }
#else
    // One product fits in 16 bits, and so does a whole group of int4.
    typedef int16_t Halves __attribute__((vector_size(4 * LANES)));
    static constexpr int BIAS = 0;
    static INLINE Words codes(Words w) { return w; }
    static INLINE Ints begin(Ints start) { return BITS == 8 ? start : Ints{}; }
    static INLINE Ints widened(Halves pairs) { return ((Ints)((Words)pairs << 16) >> 16) + ((Ints)pairs >> 16); }
    static INLINE Ints add(Ints total, Words w, Words x) {
        Halves even = (Halves)(w & 0x00FF00FF) * ((Halves)(x << 8) >> 8);
        Halves odd = (Halves)(w >> 8 & 0x00FF00FF) * ((Halves)x >> 8);
        return BITS == 8 ? total + widened(even) + widened(odd) : (Ints)((Halves)total + even + odd);
    }
    static INLINE Ints end(Ints total, Ints start) { return BITS == 8 ? total : widened((Halves)total) + start; }
#endif
};
