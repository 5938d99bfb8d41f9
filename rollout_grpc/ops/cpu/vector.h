// The machine's widest vector, and the element type that this build stores.
// All arithmetic is float32. Build with -DBFLOAT16 or -DFLOAT16 for 16-bit storage.
#pragma once
#include <math.h>
#include <omp.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#ifdef __SSE2__
#include <immintrin.h>
#endif

#if defined(__AVX512F__)
#define LANES 16
#define EVERY_OTHER(i) i, i + 2, i + 4, i + 6, i + 8, i + 10, i + 12, i + 14, \
    i + 16, i + 18, i + 20, i + 22, i + 24, i + 26, i + 28, i + 30
#elif defined(__AVX__)
#define LANES 8
#define EVERY_OTHER(i) i, i + 2, i + 4, i + 6, i + 8, i + 10, i + 12, i + 14
#else
#define LANES 4
#define EVERY_OTHER(i) i, i + 2, i + 4, i + 6
#endif

#if defined(__AVX512F__) || defined(__aarch64__)
#define REGISTERS 32
#else
#define REGISTERS 16
#endif

#define CACHE_LINE 64
#define INLINE static inline __attribute__((always_inline))
#define OUTLINE static __attribute__((noinline))  // Compiled once, however many call it.
#if defined(__x86_64__)  // Or the compiler loads the vector again for each use.
#define KEEP_IN_REGISTER(v) __asm__("" : "+v"(v))
#else
#define KEEP_IN_REGISTER(v)
#endif
// Into the second level of the cache, which can wait for many more lines at once than the first.
#define PREFETCH(p) __builtin_prefetch(p, 0, 2)
#define UNROLL _Pragma("GCC unroll 32")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))

typedef float Vec __attribute__((vector_size(4 * LANES)));
typedef float LooseVec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));

#ifdef __clang__
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (Ints){__VA_ARGS__})
#endif

typedef float Quad __attribute__((vector_size(16)));

// A Half is a float16 in a float16 build, and a bfloat16 in the others.
typedef uint16_t Half;
typedef Half Halves __attribute__((vector_size(2 * LANES), aligned(2), may_alias));
typedef Half HalfQuad __attribute__((vector_size(8), aligned(2), may_alias));

#ifdef FLOAT16
#ifndef __F16C__
#error "float16 needs the F16C instructions"
#endif
INLINE float widen_half(Half x) { return _cvtsh_ss(x); }
INLINE Half narrow_half(float x) { return _cvtss_sh(x, 0); }
INLINE Quad widen_quad(const Half *p) { return _mm_cvtph_ps(_mm_loadl_epi64((const __m128i *)p)); }
INLINE void narrow_quad(Half *p, Quad q) { _mm_storel_epi64((__m128i *)p, _mm_cvtps_ph(q, 0)); }
#if LANES == 16
INLINE Vec widen_all(const Half *p) { return _mm512_cvtph_ps((__m256i) * (const Halves *)p); }
INLINE void narrow_all(Half *p, Vec v) { *(Halves *)p = (Halves)_mm512_cvtps_ph(v, 0); }
#else
INLINE Vec widen_all(const Half *p) { return _mm256_cvtph_ps((__m128i) * (const Halves *)p); }
INLINE void narrow_all(Half *p, Vec v) { *(Halves *)p = (Halves)_mm256_cvtps_ph(v, 0); }
#endif
#else
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));
typedef uint32_t WordQuad __attribute__((vector_size(16)));

// To nearest, ties to even. The NaN that arithmetic produces stays a NaN.
#define ROUNDED(bits) (((bits) + 0x7fff + ((bits) >> 16 & 1)) >> 16)

INLINE float widen_half(Half x) { return (union { uint32_t u; float f; }){(uint32_t)x << 16}.f; }
INLINE Half narrow_half(float x) { return ROUNDED((union { float f; uint32_t u; }){x}.u); }
INLINE void narrow_quad(Half *p, Quad q) { *(HalfQuad *)p = __builtin_convertvector(ROUNDED((WordQuad)q), HalfQuad); }
INLINE void narrow_all(Half *p, Vec v) { *(Halves *)p = __builtin_convertvector(ROUNDED((Words)v), Halves); }
// gcc widens a vector in two parts, where x86 has one instruction for it.
#ifdef __SSE2__
INLINE Quad widen_quad(const Half *p) { return (Quad)_mm_unpacklo_epi16((__m128i){0}, _mm_loadl_epi64((const __m128i *)p)); }
#else
INLINE Quad widen_quad(const Half *p) { return (Quad)(__builtin_convertvector(*(const HalfQuad *)p, WordQuad) << 16); }
#endif
#if LANES == 16
INLINE Vec widen_all(const Half *p) { return (Vec)((Words)_mm512_cvtepu16_epi32((__m256i) * (const Halves *)p) << 16); }
#elif defined(__AVX2__)
INLINE Vec widen_all(const Half *p) { return (Vec)((Words)_mm256_cvtepu16_epi32((__m128i) * (const Halves *)p) << 16); }
#elif LANES == 8
INLINE Vec widen_all(const Half *p) { return _mm256_set_m128(widen_quad(p + 4), widen_quad(p)); }
#else
INLINE Vec widen_all(const Half *p) { return widen_quad(p); }
#endif
#endif

#ifdef FLOAT32
typedef float Element;

INLINE float widen(Element x) { return x; }
INLINE Element narrow(float x) { return x; }
INLINE Quad load_quad(const Element *p) { Quad q; memcpy(&q, p, sizeof q); return q; }
INLINE void store_quad(Element *p, Quad q) { memcpy(p, &q, sizeof q); }
INLINE Vec load_all(const Element *p) { return *(const LooseVec *)p; }
INLINE void store_all(Element *p, Vec v) { *(LooseVec *)p = v; }
#else
typedef Half Element;

INLINE float widen(Element x) { return widen_half(x); }
INLINE Element narrow(float x) { return narrow_half(x); }
INLINE Quad load_quad(const Element *p) { return widen_quad(p); }
INLINE void store_quad(Element *p, Quad q) { narrow_quad(p, q); }
INLINE Vec load_all(const Element *p) { return widen_all(p); }
INLINE void store_all(Element *p, Vec v) { narrow_all(p, v); }
#endif

// These move the first `count` lanes. The rest load as zero.
INLINE Vec load(const Element *p, int64_t count) {
    if (count >= LANES) return load_all(p);
    Element padded[LANES] = {0};
    memcpy(padded, p, count * sizeof *p);
    return load_all(padded);
}

INLINE Vec load_floats(const float *p, int64_t count) {
    if (count >= LANES) return *(const LooseVec *)p;
    Vec padded = {0};
    memcpy(&padded, p, count * sizeof *p);
    return padded;
}

INLINE void store(Element *p, Vec v, int64_t count) {
    Element padded[LANES];
    store_all(count >= LANES ? p : padded, v);
    if (count < LANES) memcpy(p, padded, count * sizeof *p);
}

INLINE void widen_many(const Half *p, int64_t count, float *to) {
    int64_t i = 0;
    for (; i + LANES <= count; i += LANES) *(LooseVec *)(to + i) = widen_all(p + i);
    for (; i < count; i++) to[i] = widen_half(p[i]);
}

INLINE Vec splat(float x) { return x - (Vec){0}; }
INLINE Vec where(Ints mask, Vec yes, Vec no) { return (Vec)((mask & (Ints)yes) | (~mask & (Ints)no)); }

INLINE float add_lanes(Vec v) {
    UNROLL for (int width = LANES; width > 1; width /= 2) v = SHUFFLE(v, v, EVERY_OTHER(0)) + SHUFFLE(v, v, EVERY_OTHER(1));
    return v[0];
}

// Within two units in the last place. Exactly 0 below -87, and NaN for NaN.
INLINE Vec exponential(Vec x) {
    const float shifter = 0x1.8p23f;  // Adding it leaves the nearest integer in the low bits.
    x = where(x > 88.0f, splat(88.0f), x);
    Vec shifted = x * (float)M_LOG2E + shifter, n = shifted - shifter;
    Vec r = x - n * 0x1.62e4p-1f - n * 0x1.7f7d1cp-20f;
    Vec series = r * (1.0f / 5040) + 1.0f / 720;
    series = ((((series * r + 1.0f / 120) * r + 1.0f / 24) * r + 1.0f / 6) * r + 0.5f) * r + 1.0f;
    Vec power = (Vec)(((Ints)shifted + 127) << 23);
    return where(x < -87.0f, splat(0), (series * r + 1.0f) * power);
}
