// The SIMD layer, which holds all processor-specific code except the GEMMs' inner loops. The compiler never fuses or
// reorders arithmetic here, so a formula gives bitwise the same result wherever it appears.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

// This path differs from AVX-512 only in the GEMM for bfloat16 weights.
#if defined(PATH_AVX512_BF16)
#define PATH_AVX512
#endif
// This path differs from the one with `sdot` only in the integer GEMMs for two or more tokens.
#if defined(PATH_ARM_I8MM)
#define PATH_ARM_DOTPROD
#endif

#if defined(PATH_AVX512) || defined(PATH_AVX2)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define EXPORT extern "C" __attribute__((visibility("default")))
#define INLINE inline __attribute__((always_inline))
#define FOR_UNROLLED _Pragma("GCC unroll 16") for
#define FOR_ROLLED _Pragma("GCC unroll 1") for

#if defined(PATH_AVX512)
constexpr int LANES = 16;
#elif defined(PATH_AVX2)
constexpr int LANES = 8;
#else
constexpr int LANES = 4;
#endif
constexpr int CACHE_LINE = 64;

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));
typedef uint16_t Shorts __attribute__((vector_size(2 * LANES)));
typedef int16_t SignedShorts __attribute__((vector_size(2 * LANES)));
typedef int8_t SignedBytes __attribute__((vector_size(LANES)));

enum class BFloat16 : uint16_t {};
enum class Float16 : uint16_t {};
enum class E4M3 : uint8_t {};
enum Format : int64_t { FLOAT32, BFLOAT16, FLOAT16, INT8, INT4, FP8, BLOCKS };

// Calls `body` with a value of the type that `format` names.
template <class Body> INLINE void with_float_type(Format format, Body body) {
    format == FLOAT32 ? body(float{}) : format == BFLOAT16 ? body(BFloat16{}) : body(Float16{});
}

template <class T> INLINE T lesser(T a, T b) { return a < b ? a : b; }
template <class T> INLINE T greater(T a, T b) { return a > b ? a : b; }
INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

template <class T> INLINE T read(const void* from) {
    T value;
    memcpy(&value, from, sizeof value);
    return value;
}
template <class T> INLINE void write(void* to, T value) { memcpy(to, &value, sizeof value); }
// This fetches into the L2 cache.
INLINE void prefetch(const void* address) { __builtin_prefetch(address, 0, 2); }
// This is for data that is read once, and soon. Zen 3 and Zen 5 are faster if it goes straight to the L1 cache.
#if defined(PATH_AVX512_BF16) || defined(PATH_AVX2)
INLINE void prefetch_near(const void* address) { __builtin_prefetch(address, 0, 3); }
#else
INLINE void prefetch_near(const void* address) { prefetch(address); }
#endif

INLINE Floats splat(float x) { return x - Floats{}; }
INLINE Words splat_word(const void* from) { return read<uint32_t>(from) + Words{}; }
INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }
INLINE Floats magnitude(Floats x) { return (Floats)((Words)x & 0x7FFFFFFF); }
INLINE Ints lane_numbers() {
    Ints numbers{};
    FOR_UNROLLED (int lane = 0; lane < LANES; lane++) numbers[lane] = lane;
    return numbers;
}

#if defined(PATH_AVX512)
INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Words upcast(const uint8_t* from) { return (Words)_mm512_cvtepu8_epi32(read<__m128i>(from)); }
INLINE Words upcast(Shorts x) { return (Words)_mm512_cvtepu16_epi32((__m256i)x); }
INLINE SignedShorts upcast(SignedBytes x) { return (SignedShorts)_mm256_cvtepi8_epi16((__m128i)x); }
INLINE Floats load(const int8_t* from) { return to_floats((Ints)_mm512_cvtepi8_epi32(read<__m128i>(from))); }
INLINE Floats load(const Float16* from) { return _mm512_cvtph_ps(read<__m256i>(from)); }
INLINE void store(Float16* to, Floats x) { write(to, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
#elif defined(PATH_AVX2)
INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Words upcast(const uint8_t* from) { return (Words)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i*)from)); }
INLINE Words upcast(Shorts x) { return (Words)_mm256_cvtepu16_epi32((__m128i)x); }
INLINE SignedShorts upcast(SignedBytes x) { return (SignedShorts)_mm_cvtepi8_epi16(_mm_cvtsi64_si128((int64_t)x)); }
INLINE Floats load(const int8_t* from) {
    return to_floats((Ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i*)from)));
}
INLINE Floats load(const Float16* from) { return _mm256_cvtph_ps(read<__m128i>(from)); }
INLINE void store(Float16* to, Floats x) { write(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
#else
INLINE Words upcast(const uint8_t* from) { return Words{from[0], from[1], from[2], from[3]}; }
INLINE Words upcast(Shorts x) { return __builtin_convertvector(x, Words); }
INLINE SignedShorts upcast(SignedBytes x) { return __builtin_convertvector(x, SignedShorts); }
INLINE Floats load(const int8_t* from) {
    return to_floats(__builtin_convertvector(upcast(read<SignedBytes>(from)), Ints));
}
#if defined(__aarch64__)
// Every 64-bit Arm processor has these instructions.
INLINE Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
INLINE Floats load(const Float16* from) { return vcvt_f32_f16(read<float16x4_t>(from)); }
INLINE void store(Float16* to, Floats x) { write(to, vcvt_f16_f32(x)); }
#else
INLINE Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }
INLINE Floats load(const Float16* from) {
    Words half = upcast(read<Shorts>(from)), size = half & 0x7FFF;
    Words normal = (size << 13) + (112 << 23), subnormal = (Words)(to_floats((Ints)size) * 0x1p-24f);
    return (Floats)((size < 0x400 ? subnormal : size < 0x7C00 ? normal : normal | 0x7F800000) | (half ^ size) << 16);
}
INLINE void store(Float16* to, Floats x) {
    Words size = (Words)magnitude(x), sign = ((Words)x ^ size) >> 16;
    Words normal = (size - (112 << 23) + 0xFFF + (size >> 13 & 1)) >> 13;
    // Adding 0.5 rounds to a multiple of 2**-24, the spacing of float16 subnormals.
    Words subnormal = (Words)(magnitude(x) + 0.5f) & 0xFFFF;
    Words huge = size > 0x7F800000 ? Words{} + 0x7E00 : Words{} + 0x7C00;
    Words half = size < (113 << 23) ? subnormal : size < (143 << 23) ? normal : huge;
    write(to, __builtin_convertvector(half | sign, Shorts));
}
#endif
#endif

INLINE Floats load(const float* from) { return read<Floats>(from); }
INLINE void store(float* to, Floats x) { write(to, x); }
INLINE Floats load(const BFloat16* from) { return (Floats)(upcast(read<Shorts>(from)) << 16); }
INLINE void store(BFloat16* to, Floats x) {
    Words bits = (Words)x, nearest = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
    write(to, __builtin_convertvector(x == x ? nearest : Words{} + 0x7FC0, Shorts));
}

// `from_e4m3` takes E4M3 codes that are sign-extended and shifted left by 7. With one bit cleared, that is the float16
// of the code's value divided by E4M3_FACTOR, subnormals included, which the processor upcasts at full speed. The two
// codes for NaN are read as numbers.
constexpr float E4M3_FACTOR = 256;
INLINE Floats from_e4m3(SignedShorts shifted) {
    const Shorts halves = (Shorts)shifted & 0xBF80;
    return load((const Float16*)&halves);
}
INLINE Floats load(const E4M3* from) { return from_e4m3(upcast(read<SignedBytes>(from)) << 7) * E4M3_FACTOR; }
// Rounds to the nearest E4M3 code, with ties to even, and saturates at the largest.
INLINE void store(E4M3* to, Floats x) {
    Floats size = lesser(magnitude(x), splat(448));
    Words normal = ((Words)size - (120 << 23) + 0x7FFFF + ((Words)size >> 20 & 1)) >> 20;
    // Adding 2**14 rounds to a multiple of 2**-9, the spacing of E4M3 subnormals.
    Words subnormal = (Words)(size + 0x1p14f) & 15;
    Words code = x == x ? (size < 0x1p-6f ? subnormal : normal) : Words{} + 127;
    write(to, __builtin_convertvector(code | ((Words)x >> 24 & 128), SignedBytes));
}

// These overloads handle the end of a row. They touch only the first `count` items, and other lanes load as 0.
INLINE Floats load(const float* from, int64_t count) {
    if (count >= LANES) return load(from);
    Floats x{};
    if (count > 0) memcpy(&x, from, count * sizeof(float));
    return x;
}
INLINE void store(float* to, Floats x, int64_t count) {
    if (count >= LANES) return store(to, x);
    if (count > 0) memcpy(to, &x, count * sizeof(float));
}

// Lane i of the result is lane `source(i)` of the concatenation of a and b.
template <class Source> INLINE Floats shuffle(Floats a, Floats b, Source source) {
#if defined(__clang__)
    Floats out{};
    FOR_UNROLLED (int lane = 0; lane < LANES; lane++)
        out[lane] = source(lane) < LANES ? a[source(lane)] : b[source(lane) - LANES];
    return out;
#else
    Ints from{};
    FOR_UNROLLED (int lane = 0; lane < LANES; lane++) from[lane] = source(lane);
    return __builtin_shuffle(a, b, from);
#endif
}

template <int STEP> INLINE Floats swap_lanes(Floats x) {
    return shuffle(x, x, [](int lane) { return lane ^ STEP; });
}

template <int STEP = LANES / 2, class Join> INLINE float reduce(Floats x, Join join) {
    x = join(x, swap_lanes<STEP>(x));
    if constexpr (STEP > 1) return reduce<STEP / 2>(x, join);
    return x[0];
}
INLINE float sum(Floats x) {
    return reduce(x, [](Floats a, Floats b) { return a + b; });
}
INLINE float largest(Floats x) { return reduce(x, greater<Floats>); }

// Lane i is the sum of the lanes of parts[i], added in the same order for every i. Overwrites `parts`.
template <int COUNT = LANES> INLINE Floats sums(Floats* parts) {
    FOR_UNROLLED (int i = 0; i < COUNT / 2; i++) {
        Floats a = parts[2 * i], b = parts[2 * i + 1];
        parts[i] =
            shuffle(a, b, [](int lane) { return 2 * lane; }) + shuffle(a, b, [](int lane) { return 2 * lane + 1; });
    }
    if constexpr (COUNT > 2) return sums<COUNT / 2>(parts);
    return parts[0];
}

// Transposes LANES vectors in place.
template <int ROUNDS = LANES / 2> INLINE void transpose(Floats* rows) {
    Floats zipped[LANES];
    FOR_UNROLLED (int i = 0; i < LANES / 2; i++) {
        const Floats a = rows[i], b = rows[LANES / 2 + i];
        zipped[2 * i] = shuffle(a, b, [](int lane) { return lane / 2 + lane % 2 * LANES; });
        zipped[2 * i + 1] = shuffle(a, b, [](int lane) { return (LANES + lane) / 2 + lane % 2 * LANES; });
    }
    FOR_UNROLLED (int i = 0; i < LANES; i++) rows[i] = zipped[i];
    if constexpr (ROUNDS > 1) transpose<ROUNDS / 2>(rows);
}

// Adding this rounds a small float to a whole number, and leaves that number in the low bits.
constexpr float ROUNDER = 0x1.8p23f;

// The relative error is within 2e-7. The result is exactly 1 at 0, and exactly 0 below -87. NaN stays NaN.
INLINE Floats exp(Floats x) {
    Floats capped = lesser(splat(88), x), rounded = fma(capped, splat(1.44269504f), splat(ROUNDER));
    Floats twos = rounded - ROUNDER;
    Floats rest = fma(twos, splat(2.12194440e-4f), fma(twos, splat(-0.693359375f), capped));
    Floats series = splat(1.f / 720);
    const float terms[] = {1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1, 1};
    FOR_UNROLLED (int i = 0; i < 6; i++) series = fma(series, rest, splat(terms[i]));
    return x < -87 ? Floats{} : series * (Floats)(((Words)rounded + 127) << 23);
}
INLINE Floats sigmoid(Floats x) { return 1 / (1 + exp(-x)); }
INLINE Floats silu(Floats x) { return x / (1 + exp(-x)); }

inline float sum_of_squares(const float* x, int64_t count) {
    Floats total{};
    for (int64_t i = 0; i < count; i += LANES) {
        Floats part = load(x + i, count - i);
        total = fma(part, part, total);
    }
    return sum(total);
}

inline void rms_norm(float* out, const float* x, const float* weight, float eps, int64_t count) {
    float scale = 1 / sqrtf(sum_of_squares(x, count) / count + eps);
    for (int64_t i = 0; i < count; i += LANES)
        store(out + i, load(x + i, count - i) * scale * load(weight + i, count - i), count - i);
}
