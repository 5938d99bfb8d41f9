// out = x @ weight.T, on weights as torch stores them, so that an update needs no repacking.
// Each output is one dot product, summed in an order that depends on its length alone. A row's
// result is therefore the same bits in any batch and on any number of threads.
#pragma once
#include "vector.h"

#define TILE_ROWS (REGISTERS == 32 ? 4 : 3)
#define TILE_COLUMNS (REGISTERS == 32 ? 6 : 4)
#define ROW_BLOCK_BYTES (256 << 10)  // Of x: it stays in L2 while the weights stream by.
#define TASK_PANELS 4
#define NEIGHBOURS 3                 // The other threads that one thread may help.

#if defined(BFLOAT16) && defined(__AVX512BF16__)
#define DEPTH (2 * LANES)
INLINE Vec operand(const Element *p, int64_t count) {
    return (Vec)_mm512_maskz_loadu_epi16(count >= DEPTH ? ~0u : (1u << count) - 1, p);
}
INLINE Vec multiply_add(Vec sum, Vec a, Vec b) { return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b); }
#else
#define DEPTH LANES
INLINE Vec operand(const Element *p, int64_t count) { return load(p, count); }
INLINE Vec multiply_add(Vec sum, Vec a, Vec b) { return sum + a * b; }
#endif

typedef struct {
    const Element *weight, *bias;  // [outputs][inputs], and [outputs] or NULL.
    int64_t outputs, inputs;
} Linear;

INLINE void multiply_tile(Vec *sums, const int rows, const Element *x, const Element *const *w,
                          int64_t inputs, int64_t k, int64_t count) {
    Vec row[TILE_ROWS];
    UNROLL for (int i = 0; i < rows; i++) {
        row[i] = operand(x + i * inputs + k, count);
        KEEP_IN_REGISTER(row[i]);
    }
    UNROLL for (int j = 0; j < TILE_COLUMNS; j++) {
        Vec column = operand(w[j] + k, count);
        KEEP_IN_REGISTER(column);
        UNROLL for (int i = 0; i < rows; i++)
            sums[i * TILE_COLUMNS + j] = multiply_add(sums[i * TILE_COLUMNS + j], row[i], column);
    }
}

// Each vector's total, summed as a binary tree over its lanes.
INLINE void add_lanes(Vec *sums, int vectors, float *totals) {
#if LANES == 8  // Shuffles between the halves of an AVX vector are slow, so they come last.
#define FOLD_HALVES(a, b) (_mm256_shuffle_ps(a, b, 0x88) + _mm256_shuffle_ps(a, b, 0xdd))
    UNROLL for (int i = 0; i < vectors; i += 4) {
        const Vec low = FOLD_HALVES(sums[i], sums[i + 1]), high = FOLD_HALVES(sums[i + 2], sums[i + 3]);
        const Vec four = FOLD_HALVES(low, high);
        _mm_storeu_ps(totals + i, _mm256_castps256_ps128(four) + _mm256_extractf128_ps(four, 1));
    }
#else
    UNROLL for (int width = LANES; width > 1; width /= 2) {
        UNROLL for (int i = 0; i < vectors; i += 2) sums[i / 2] = fold(sums[i], sums[MIN(i + 1, vectors - 1)]);
        vectors = CEIL_DIV(vectors, 2);
    }
    UNROLL for (int i = 0; i < vectors; i++) *(LooseVec *)(totals + i * LANES) = sums[i];
#endif
}

// Meanwhile it fetches `stride` bytes per turn from `ahead`, so memory and arithmetic overlap.
INLINE void linear_tile(const Linear *layer, const int rows, const Element *x, Element *out,
                        int64_t first, int accumulate, const char *ahead, int64_t stride) {
    const int64_t inputs = layer->inputs, columns = MIN(TILE_COLUMNS, layer->outputs - first);
    const Element *w[TILE_COLUMNS];
    UNROLL for (int j = 0; j < TILE_COLUMNS; j++)
        w[j] = layer->weight + (first + MIN(j, columns - 1)) * inputs;
    Vec sums[TILE_ROWS * TILE_COLUMNS];
    UNROLL for (int i = 0; i < rows * TILE_COLUMNS; i++) sums[i] = (Vec){0};

    int64_t k = 0;
    for (; k + DEPTH <= inputs; k += DEPTH, ahead += stride) {
        __builtin_prefetch(ahead);
        if (stride > CACHE_LINE) {
            UNROLL for (int line = 1; line < TILE_COLUMNS; line++)
                if (line * CACHE_LINE < stride) __builtin_prefetch(ahead + line * CACHE_LINE);
        }
        multiply_tile(sums, rows, x, w, inputs, k, DEPTH);
    }
    if (k < inputs) multiply_tile(sums, rows, x, w, inputs, k, inputs - k);

    float totals[TILE_ROWS * TILE_COLUMNS + LANES];
    add_lanes(sums, rows * TILE_COLUMNS, totals);
    UNROLL for (int i = 0; i < rows; i++) {
        Element *target = out + i * layer->outputs + first;
        const float *total = totals + i * TILE_COLUMNS;
        if (columns == TILE_COLUMNS && !layer->bias && !accumulate) {
            UNROLL for (int j = 0; j < TILE_COLUMNS; j++) target[j] = narrow(total[j]);
            continue;
        }
        UNROLL for (int j = 0; j < TILE_COLUMNS; j++) {
            if (j == columns) break;
            float value = layer->bias ? total[j] + widen(layer->bias[first + j]) : total[j];
            target[j] = narrow(accumulate ? value + widen(target[j]) : value);
        }
    }
}

// How many of one thread's tasks have been taken. A product needs one per thread, set to zero.
typedef struct { _Alignas(CACHE_LINE) int64_t taken; } Share;

INLINE void linear_panel(const Linear *layer, const Element *x, Element *out, int64_t rows, int64_t panel,
                         int accumulate) {
    const int64_t panel_bytes = TILE_COLUMNS * layer->inputs * sizeof(Element), turns = CEIL_DIV(layer->inputs, DEPTH);
    const int64_t stride = CEIL_DIV(panel_bytes, turns * CEIL_DIV(rows, TILE_ROWS));
    const char *ahead = (const char *)layer->weight + (panel + 1) * panel_bytes;
    // The short tile goes first, so that the last fetches have a whole tile's time to arrive.
    int64_t height = (rows - 1) % TILE_ROWS + 1;
    for (int64_t row = 0; row < rows; row += height, height = TILE_ROWS, ahead += stride * turns) {
#define TILE(height) linear_tile(layer, height, x + row * layer->inputs, out + row * layer->outputs, \
                                 panel * TILE_COLUMNS, accumulate, ahead, stride)
        if (height == TILE_ROWS) TILE(TILE_ROWS);
        else if (height == 3) TILE(3);
        else if (height == 2) TILE(2);
        else TILE(1);
#undef TILE
    }
}

// A thread works through its own run of columns, then helps the others with theirs, because cores
// that are shared do not run equally fast. It does not wait for the other threads.
static void linear(const Linear *layer, const Element *x, Element *out, int64_t rows, int accumulate, Share *shares) {
    const int64_t threads = omp_get_num_threads(), panels = CEIL_DIV(layer->outputs, TILE_COLUMNS);
    const int64_t blocks = CEIL_DIV(rows, MAX(ROW_BLOCK_BYTES / (layer->inputs * (int64_t)sizeof(Element)), 16 * TILE_ROWS));
    const int64_t block = CEIL_DIV(rows, blocks * TILE_ROWS) * TILE_ROWS;

    for (int64_t helped = 0; helped < MIN(threads, 1 + NEIGHBOURS); helped++) {
        const int64_t owner = (omp_get_thread_num() + helped) % threads;
        const int64_t from = panels * owner / threads, to = panels * (owner + 1) / threads;
        const int64_t runs = CEIL_DIV(to - from, TASK_PANELS), tasks = runs * CEIL_DIV(rows, block);
        for (int64_t task; (task = __atomic_fetch_add(&shares[owner].taken, 1, __ATOMIC_RELAXED)) < tasks;) {
            const int64_t top = task / runs * block, first = from + task % runs * TASK_PANELS;
            for (int64_t panel = first; panel < MIN(to, first + TASK_PANELS); panel++)
                linear_panel(layer, x + top * layer->inputs, out + top * layer->outputs, MIN(block, rows - top),
                             panel, accumulate);
        }
    }
}
