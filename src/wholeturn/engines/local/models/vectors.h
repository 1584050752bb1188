/* Vectors as wide as the CPU's, and the few operations that the compiler does not find by itself. */
#include <math.h>
#include <stdint.h>
#include <string.h>
#ifdef __SSE2__
#include <immintrin.h>
#endif

#ifndef LANES
#if defined(__AVX512BW__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif
#endif
#define PANEL (2 * LANES) /* outputs that are computed together, and tokens in a cache block */
#define ROWS 6            /* inputs that are computed together: 12 sums fill AVX2's 16 registers */

#define INLINE static inline __attribute__((always_inline))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
/* Run a statement with the constant R equal to `rows`, so that its sums can live in registers. */
#define ROW_CASE(n, statement) case n: { enum { R = n }; statement; break; }
#define WITH_ROWS(rows, s) \
    switch (rows) { ROW_CASE(1, s) ROW_CASE(2, s) ROW_CASE(3, s) ROW_CASE(4, s) ROW_CASE(5, s) ROW_CASE(6, s) }

#define EACH_ROW(r, rows) _Pragma("GCC unroll 6") for (int r = 0; r < rows; r++)

#define VECTOR __attribute__((vector_size(4 * LANES), aligned(4), may_alias))
typedef float vec VECTOR;
typedef int32_t ivec VECTOR;
typedef int16_t svec VECTOR;
typedef int32_t word __attribute__((may_alias));

INLINE vec pick(ivec where, vec yes, vec no) { return (vec)((where & (ivec)yes) | (~where & (ivec)no)); }
INLINE vec all(float value) { return (vec){0} + value; }

INLINE float total(vec v) {
    float sum = 0;
    for (int i = 0; i < LANES; i++) sum += v[i];
    return sum;
}

INLINE ivec spread(int32_t value) { return (ivec){0} + value; }
INLINE vec floats(ivec v) { return __builtin_convertvector(v, vec); }
INLINE ivec nearest(vec v) { return (ivec)(v + 0x1.8p23f) - (ivec)all(0x1.8p23f); }

/* As integers, magnitudes keep their order and a NaN is the greatest, so it is not lost. */
INLINE vec larger_magnitude(vec magnitude, vec v) {
    ivec other = (ivec)v & 0x7fffffff;
    return pick(other > (ivec)magnitude, (vec)other, magnitude);
}

/* The listed numbers of two vectors laid end to end. Clang has no such built-in. */
INLINE ivec shuffled(ivec a, ivec b, ivec places) {
#ifdef __clang__
    ivec result;
    for (int i = 0; i < LANES; i++) result[i] = places[i] < LANES ? a[places[i]] : b[places[i] - LANES];
    return result;
#else
    return __builtin_shuffle(a, b, places);
#endif
}

/* Swap the rows and columns of LANES vectors, by zipping the first half with the second, log2(LANES) times. */
INLINE void transpose(ivec rows[LANES]) {
    ivec first, zipped[LANES];
    for (int i = 0; i < LANES; i++) first[i] = i / 2 + i % 2 * LANES;
#pragma GCC unroll 4
    for (int width = 1; width < LANES; width *= 2) {
#pragma GCC unroll 8
        for (int i = 0; i < LANES / 2; i++) {
            zipped[2 * i] = shuffled(rows[i], rows[LANES / 2 + i], first);
            zipped[2 * i + 1] = shuffled(rows[i], rows[LANES / 2 + i], first + LANES / 2);
        }
        memcpy(rows, zipped, sizeof zipped);
    }
}

#if LANES == 16 && defined(__AVX512BW__)
#define X86(name, ...) _mm512_##name(__VA_ARGS__)
typedef __m512i x86_vec;
#elif LANES == 8 && defined(__AVX2__)
#define X86(name, ...) _mm256_##name(__VA_ARGS__)
typedef __m256i x86_vec;
#elif LANES == 4 && defined(__SSSE3__)
#define X86(name, ...) _mm_##name(__VA_ARGS__)
typedef __m128i x86_vec;
#endif

#if LANES == 16 && defined(X86) && defined(__AVX512VNNI__)
#define VNNI /* multiplies, and adds into 32 bits, in one instruction */
#endif

#ifdef X86
/* Otherwise GCC puts off the additions of a loop, and runs out of registers. */
INLINE ivec settled(ivec sums) {
    __asm__ volatile("" : "+v"(sums));
    return sums;
}
#endif

/* To each 32-bit sum, add the two products of the 16-bit numbers in its place. */
INLINE ivec add_short_products(ivec sums, ivec a, ivec b) {
#ifdef VNNI
    return (ivec)X86(dpwssd_epi32, (x86_vec)sums, (x86_vec)a, (x86_vec)b);
#elif defined(X86)
    return settled(sums + (ivec)X86(madd_epi16, (x86_vec)a, (x86_vec)b));
#else
    return sums + (a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16);
#endif
}

/* To each word's sum, add the four products of the bytes in its place. Those of `small` are unsigned.
 * Without VNNI they must be below 16, and such a sum is two halves of 16 bits, from `byte_sum_of` until `whole_byte_sums`. */
INLINE ivec add_byte_products(ivec sums, ivec small, ivec b) {
#ifdef VNNI
    return (ivec)X86(dpbusd_epi32, (x86_vec)sums, (x86_vec)small, (x86_vec)b);
#elif defined(X86)
    return settled((ivec)X86(add_epi16, (x86_vec)sums, X86(maddubs_epi16, (x86_vec)small, (x86_vec)b)));
#else
    return (ivec)((svec)sums + ((svec)small & 15) * ((svec)b << 8 >> 8) + ((svec)small >> 8) * ((svec)b >> 8));
#endif
}

#ifdef VNNI
INLINE int32_t byte_sum_of(int32_t even) { return even; }
INLINE ivec whole_byte_sums(ivec sums) { return sums; }
#else
INLINE int32_t byte_sum_of(int32_t even) { return (uint16_t)(even / 2) * 0x10001u; }
INLINE ivec whole_byte_sums(ivec sums) { return add_short_products(spread(0), sums, spread(0x10001)); }
#endif

/* e^x as 2^n * e^r with |r| <= ln(2) / 2, good to about one part in five million; 0 below e^-60. */
INLINE vec exponential(vec x) {
    ivec vanishes = x < -60.0f; /* products of anything smaller could be subnormal, and those are slow */
    x = pick(x > 60.0f, all(60.0f), pick(vanishes, all(0), x));
    const float rounder = 0x1.8p23f; /* adding it leaves the nearest integer in the low bits */
    vec shifted = x * 1.44269504f + rounder, n = shifted - rounder;
    vec r = x - n * 0.693359375f + n * 2.12194440e-4f;
    vec series = 1 + r * (1 + r * (1 / 2.f + r * (1 / 6.f + r * (1 / 24.f + r * (1 / 120.f + r * (1 / 720.f))))));
    return pick(vanishes, all(0), series * (vec)(((ivec)shifted + 127) << 23));
}
