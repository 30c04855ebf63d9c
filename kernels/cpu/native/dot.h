// Integer dot products: each lane multiplies four quantised weights by four signed int8 activations.
#pragma once

#include "simd.h"

// `codes` converts a vector of unsigned BITS-bit codes for `add`, which then treats each as `code - BIAS`. A sum starts
// with `begin(start)`, covers one group in eight calls of `add`, and is read with `end(sum, start)`.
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
    // The instruction adds pairs of 16-bit results. A whole group of int4 fits in 16 bits. A pair of int8 fits only if
    // both factors are at most 128, so those codes are centred on zero and their signs move to the activations.
    static constexpr int BIAS = BITS == 8 ? 128 : 0;
    static INLINE Words codes(Words w) { return BITS == 8 ? w ^ 0x80808080 : w; }
    static INLINE Ints begin(Ints start) { return BITS == 8 ? start : Ints{}; }
    static INLINE Ints add_pairs(__m256i pairs) { return (Ints)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)); }
    static INLINE Ints add(Ints total, Words codes, Words activations) {
        __m256i w = (__m256i)codes, x = (__m256i)activations;
        if (BITS == 8) return total + add_pairs(_mm256_maddubs_epi16(_mm256_abs_epi8(w), _mm256_sign_epi8(x, w)));
        return (Ints)_mm256_add_epi16((__m256i)total, _mm256_maddubs_epi16(w, x));
    }
    static INLINE Ints end(Ints total, Ints start) { return BITS == 8 ? total : add_pairs((__m256i)total) + start; }
#else
    // One weight times one activation fits in 16 bits, and so does the sum over a whole group of int4.
    typedef int16_t Halves __attribute__((vector_size(4 * LANES)));
    static constexpr int BIAS = 0;
    static INLINE Words codes(Words w) { return w; }
    static INLINE Ints begin(Ints start) { return BITS == 8 ? start : Ints{}; }
    static INLINE Ints add_pairs(Halves pairs) { return ((Ints)((Words)pairs << 16) >> 16) + ((Ints)pairs >> 16); }
    static INLINE Ints add(Ints total, Words w, Words x) {
        Halves even = (Halves)(w & 0x00FF00FF) * ((Halves)(x << 8) >> 8);
        Halves odd = (Halves)(w >> 8 & 0x00FF00FF) * ((Halves)x >> 8);
        return BITS == 8 ? total + add_pairs(even) + add_pairs(odd) : (Ints)((Halves)total + even + odd);
    }
    static INLINE Ints end(Ints total, Ints start) { return BITS == 8 ? total : add_pairs((Halves)total) + start; }
#endif
};
