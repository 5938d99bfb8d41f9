// out = x @ weight.T, on weights as torch stores them, so that an update needs no repacking.
//
// Each four lanes of a vector hold four partial sums of one row. The rows are interleaved to match,
// and four weights at a time are repeated across the vector. The order of a sum depends on its
// length alone, so a row's result is the same bits in any batch and on any number of threads.
#pragma once
#include "vector.h"

#define GROUP (LANES / 4)            // The rows in one vector.
#define TILE_GROUPS (REGISTERS == 32 ? 4 : 3)
#define TILE_COLUMNS (REGISTERS == 32 ? 6 : 4)
#define ROW_BLOCK_BYTES (256 << 10)  // Of x: it stays in L2 while the weights stream by.
#define TASK_PANELS 4
#define NEIGHBOURS 3                 // The other threads that one thread may help.

typedef float Quad __attribute__((vector_size(16)));

// A quad holds DEPTH inputs.
#if defined(BFLOAT16) && defined(__AVX512BF16__)
#define DEPTH 8
INLINE Vec multiply_add(Vec sum, Vec a, Vec b) { return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b); }
#else
#define DEPTH 4
INLINE Vec multiply_add(Vec sum, Vec a, Vec b) { return sum + a * b; }
#endif

// The first `count` inputs, and then zeros.
INLINE Quad operand(const Element *p, int64_t count) {
    Element __attribute__((vector_size(DEPTH * sizeof(Element)))) given = {0};
    if (count >= DEPTH) memcpy(&given, p, sizeof given);
    else memcpy(&given, p, count * sizeof *p);
#if defined(BFLOAT16) && DEPTH == 4
    return (Quad)(__builtin_convertvector(given, uint32_t __attribute__((vector_size(16)))) << 16);
#else
    return (Quad)given;
#endif
}

// PAIRS(i) picks lanes i and i + 2 of each quad of one vector, and then those of another.
#define PAIRS_AT(i) i, i + 2, i + LANES, i + LANES + 2
#if LANES == 16
INLINE Vec repeat(Quad q) { return _mm512_broadcast_f32x4(q); }
#define PAIRS(i) PAIRS_AT(i), PAIRS_AT(i + 4), PAIRS_AT(i + 8), PAIRS_AT(i + 12)
#elif LANES == 8
INLINE Vec repeat(Quad q) { return _mm256_set_m128(q, q); }
#define PAIRS(i) PAIRS_AT(i), PAIRS_AT(i + 4)
#else
INLINE Vec repeat(Quad q) { return q; }
#define PAIRS(i) PAIRS_AT(i)
#endif

INLINE Vec add_pairs(Vec a, Vec b) { return SHUFFLE(a, b, PAIRS(0)) + SHUFFLE(a, b, PAIRS(1)); }

typedef struct {
    const Element *weight, *bias;  // [outputs][inputs], and [outputs] or NULL.
    int64_t outputs, inputs;
} Linear;

static int64_t interleaved_bytes(int64_t rows, int64_t inputs) {
    return CEIL_DIV(rows, GROUP) * CEIL_DIV(inputs, DEPTH) * sizeof(Vec);
}

// Run by every thread. Lays out x as `linear` takes it: [groups][turns][GROUP] quads.
static void interleave(const Element *x, int64_t rows, int64_t inputs, Vec *to) {
    const int64_t turns = CEIL_DIV(inputs, DEPTH);
#pragma omp for
    for (int64_t group = 0; group < CEIL_DIV(rows, GROUP); group++)
        for (int64_t turn = 0; turn < turns; turn++)
            UNROLL for (int i = 0; i < GROUP; i++) {
                const int64_t row = MIN(group * GROUP + i, rows - 1), k = turn * DEPTH;
                const Quad quad = operand(x + row * inputs + k, inputs - k);
                memcpy((Quad *)(to + group * turns + turn) + i, &quad, sizeof quad);
            }
}

INLINE void multiply_tile(Vec sums[][TILE_COLUMNS], const int groups, const Vec *x, int64_t turns,
                          const Element *const *w, int64_t k, int64_t count) {
    Vec rows[TILE_GROUPS];
    UNROLL for (int i = 0; i < groups; i++) {
        rows[i] = x[i * turns];
        KEEP_IN_REGISTER(rows[i]);
    }
    UNROLL for (int j = 0; j < TILE_COLUMNS; j++) {
        Vec column = repeat(operand(w[j] + k, count));
        KEEP_IN_REGISTER(column);
        UNROLL for (int i = 0; i < groups; i++) sums[i][j] = multiply_add(sums[i][j], rows[i], column);
    }
}

// `totals` has a vector for each group and each four columns, with a quad for each row.
INLINE void store_tile(const Linear *layer, const Vec totals[][2], Element *out, int64_t rows, int64_t first,
                       const int columns, int accumulate) {
    for (int64_t row = 0; row < rows; row++) {
        Element *target = out + row * layer->outputs + first;
        float line[TILE_COLUMNS];
        UNROLL for (int j = 0; j < columns; j++) line[j] = ((const float *)&totals[row / GROUP][j / 4])[row % GROUP * 4 + j % 4];
        if (layer->bias) UNROLL for (int j = 0; j < columns; j++) line[j] += widen(layer->bias[first + j]);
        if (accumulate) UNROLL for (int j = 0; j < columns; j++) line[j] += widen(target[j]);
        UNROLL for (int j = 0; j < columns; j++) target[j] = narrow(line[j]);
    }
}

// Meanwhile it fetches `stride` bytes per turn from `ahead`, so memory and arithmetic overlap.
INLINE void linear_tile(const Linear *layer, const int groups, const Vec *x, int64_t first, Vec totals[][2],
                        const char *ahead, int64_t stride) {
    const int64_t inputs = layer->inputs, turns = CEIL_DIV(inputs, DEPTH);
    const Element *w[TILE_COLUMNS];
    UNROLL for (int j = 0; j < TILE_COLUMNS; j++) w[j] = layer->weight + MIN(first + j, layer->outputs - 1) * inputs;
    Vec sums[TILE_GROUPS][TILE_COLUMNS];
    UNROLL for (int i = 0; i < groups; i++) UNROLL for (int j = 0; j < TILE_COLUMNS; j++) sums[i][j] = (Vec){0};

    int64_t k = 0;
    for (; k + DEPTH <= inputs; k += DEPTH, x++, ahead += stride) {
        __builtin_prefetch(ahead);
        if (TILE_COLUMNS * DEPTH * sizeof(Element) > CACHE_LINE) __builtin_prefetch(ahead + CACHE_LINE);
        multiply_tile(sums, groups, x, turns, w, k, DEPTH);
    }
    if (k < inputs) multiply_tile(sums, groups, x, turns, w, k, inputs - k);

    UNROLL for (int i = 0; i < groups; i++)
        UNROLL for (int j = 0; j < TILE_COLUMNS; j += 4) {
            const Vec low = add_pairs(sums[i][j], sums[i][j + 1]);
            totals[i][j / 4] = add_pairs(low, j + 2 < TILE_COLUMNS ? add_pairs(sums[i][j + 2], sums[i][j + 3]) : low);
        }
}

INLINE void linear_panel(const Linear *layer, const Vec *x, Element *out, int64_t rows, int64_t panel, int accumulate) {
    const int64_t panel_bytes = TILE_COLUMNS * layer->inputs * sizeof(Element), turns = CEIL_DIV(layer->inputs, DEPTH);
    const int64_t first = panel * TILE_COLUMNS, columns = MIN(TILE_COLUMNS, layer->outputs - first);
    int64_t tiles = CEIL_DIV(rows, GROUP * TILE_GROUPS);
    const int64_t stride = CEIL_DIV(panel_bytes, turns * tiles);
    const char *ahead = (const char *)layer->weight + (panel + 1) * panel_bytes;
    // The tiles are about equally high, since a low one cannot keep the processor busy.
    for (; tiles; tiles--, ahead += stride * turns) {
        const int64_t groups = CEIL_DIV(rows, GROUP) / tiles, height = MIN(rows, groups * GROUP);
        Vec totals[TILE_GROUPS][2];
        UNROLL for (int known = 1; known <= TILE_GROUPS; known++)
            if (groups == known) linear_tile(layer, known, x, first, totals, ahead, stride);
        if (columns == TILE_COLUMNS) store_tile(layer, totals, out, height, first, TILE_COLUMNS, accumulate);
        else store_tile(layer, totals, out, height, first, columns, accumulate);
        x += groups * turns, out += height * layer->outputs, rows -= height;
    }
}

// How many of one thread's tasks have been taken. A product needs one per thread, set to zero.
typedef struct { _Alignas(CACHE_LINE) int64_t taken; } Share;

// A thread works through its own run of columns, then helps the others with theirs, because cores
// that are shared do not run equally fast. It does not wait for the other threads.
static void linear(const Linear *layer, const Vec *x, Element *out, int64_t rows, int accumulate, Share *shares) {
    const int64_t threads = omp_get_num_threads(), panels = CEIL_DIV(layer->outputs, TILE_COLUMNS);
    const int64_t turns = CEIL_DIV(layer->inputs, DEPTH), tile_rows = GROUP * TILE_GROUPS;
    const int64_t blocks = CEIL_DIV(rows, MAX(ROW_BLOCK_BYTES / (turns * (int64_t)sizeof(Quad)), 64));
    const int64_t block = CEIL_DIV(rows, blocks * tile_rows) * tile_rows;

    for (int64_t helped = 0; helped < MIN(threads, 1 + NEIGHBOURS); helped++) {
        const int64_t owner = (omp_get_thread_num() + helped) % threads;
        const int64_t from = panels * owner / threads, to = panels * (owner + 1) / threads;
        const int64_t runs = CEIL_DIV(to - from, TASK_PANELS), tasks = runs * CEIL_DIV(rows, block);
        for (int64_t task; (task = __atomic_fetch_add(&shares[owner].taken, 1, __ATOMIC_RELAXED)) < tasks;) {
            const int64_t top = task / runs * block, first = from + task % runs * TASK_PANELS;
            for (int64_t panel = first; panel < MIN(to, first + TASK_PANELS); panel++)
                linear_panel(layer, x + top / GROUP * turns, out + top * layer->outputs, MIN(block, rows - top),
                             panel, accumulate);
        }
    }
}
