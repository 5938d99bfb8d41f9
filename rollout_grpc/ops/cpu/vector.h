// The machine's widest vector, and the element type that this build stores.
// All arithmetic is float32. Build with -DBFLOAT16 for bfloat16 storage.
#pragma once
#include <math.h>
#include <omp.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#if defined(__AVX512F__)
#include <immintrin.h>
#define LANES 16
#define EVERY_OTHER(i) i, i + 2, i + 4, i + 6, i + 8, i + 10, i + 12, i + 14, \
    i + 16, i + 18, i + 20, i + 22, i + 24, i + 26, i + 28, i + 30
#elif defined(__AVX__)
#include <immintrin.h>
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
#if defined(__x86_64__)  // Or the compiler loads the vector again for each use.
#define KEEP_IN_REGISTER(v) __asm__("" : "+v"(v))
#else
#define KEEP_IN_REGISTER(v)
#endif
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

// load(p, count) and store(p, v, count) move the first `count` lanes. The rest load as zero.
#ifdef BFLOAT16
typedef uint16_t Element;
typedef uint16_t Halves __attribute__((vector_size(2 * LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));

// To nearest, ties to even. The NaN that arithmetic produces stays a NaN.
#define ROUNDED(bits) (((bits) + 0x7fff + ((bits) >> 16 & 1)) >> 16)

INLINE float widen(Element x) { return (union { uint32_t u; float f; }){(uint32_t)x << 16}.f; }
INLINE Element narrow(float x) { return ROUNDED((union { float f; uint32_t u; }){x}.u); }
INLINE Vec load_all(const Element *p) {
    Halves halves;
    memcpy(&halves, p, sizeof halves);
    return (Vec)(__builtin_convertvector(halves, Words) << 16);
}
INLINE void store_all(Element *p, Vec v) {
    Halves halves = __builtin_convertvector(ROUNDED((Words)v), Halves);
    memcpy(p, &halves, sizeof halves);
}
#else
typedef float Element;

INLINE float widen(Element x) { return x; }
INLINE Element narrow(float x) { return x; }
INLINE Vec load_all(const Element *p) { return *(const LooseVec *)p; }
INLINE void store_all(Element *p, Vec v) { *(LooseVec *)p = v; }
#endif

INLINE Vec load(const Element *p, int64_t count) {
    if (count >= LANES) return load_all(p);
    Element padded[LANES] = {0};
    memcpy(padded, p, count * sizeof *p);
    return load_all(padded);
}

INLINE void store(Element *p, Vec v, int64_t count) {
    Element padded[LANES];
    store_all(count >= LANES ? p : padded, v);
    if (count < LANES) memcpy(p, padded, count * sizeof *p);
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
