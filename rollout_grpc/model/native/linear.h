// out = x @ weight.T, on weights as torch stores them, so that an update needs no repacking.
// Each output is one dot product, summed in an order that depends on its length alone. A row's
// result is therefore the same bits in any batch and on any number of threads.
#pragma once
#include "vector.h"

#define TILE_ROWS (REGISTERS == 32 ? 4 : 3)
#define TILE_COLUMNS (REGISTERS == 32 ? 6 : 4)
#define ROW_BLOCK_BYTES (256 << 10)  // Of x: it stays in L2 while the weights stream by.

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
    UNROLL for (int i = 0; i < rows; i++) row[i] = operand(x + i * inputs + k, count);
    UNROLL for (int j = 0; j < TILE_COLUMNS; j++) {
        Vec column = operand(w[j] + k, count);
#ifdef __x86_64__
        __asm__("" : "+v"(column));  // Or it is loaded again for every row.
#endif
        UNROLL for (int i = 0; i < rows; i++)
            sums[i * TILE_COLUMNS + j] = multiply_add(sums[i * TILE_COLUMNS + j], row[i], column);
    }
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
        for (int64_t line = 0; line < stride; line += CACHE_LINE) __builtin_prefetch(ahead + line, 0, 2);
        multiply_tile(sums, rows, x, w, inputs, k, DEPTH);
    }
    if (k < inputs) multiply_tile(sums, rows, x, w, inputs, k, inputs - k);

    int vectors = rows * TILE_COLUMNS;
    UNROLL for (int width = LANES; width > 1; width /= 2) {
        UNROLL for (int i = 0; i < vectors; i += 2) sums[i / 2] = fold(sums[i], sums[MIN(i + 1, vectors - 1)]);
        vectors = CEIL_DIV(vectors, 2);
    }
    float totals[TILE_ROWS * TILE_COLUMNS + LANES];
    UNROLL for (int i = 0; i < vectors; i++) memcpy(totals + i * LANES, &sums[i], sizeof(Vec));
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

// This thread's share of the columns. It does not wait for the other threads.
static void linear(const Linear *layer, const Element *x, Element *out, int64_t rows, int accumulate) {
    const int64_t row_bytes = layer->inputs * sizeof(Element), panel_bytes = TILE_COLUMNS * row_bytes;
    const int64_t panels = CEIL_DIV(layer->outputs, TILE_COLUMNS);
    const int64_t from = panels * omp_get_thread_num() / omp_get_num_threads();
    const int64_t to = panels * (omp_get_thread_num() + 1) / omp_get_num_threads();
    const int64_t blocks = CEIL_DIV(rows, MAX(ROW_BLOCK_BYTES / row_bytes, 16 * TILE_ROWS));
    const int64_t block = CEIL_DIV(rows, blocks * TILE_ROWS) * TILE_ROWS;
    const int64_t turns = CEIL_DIV(layer->inputs, DEPTH);

    for (int64_t top = 0; top < rows; top += block) {
        const int64_t bottom = MIN(rows, top + block);
        const int64_t stride = CEIL_DIV(panel_bytes, turns * CEIL_DIV(bottom - top, TILE_ROWS));
        for (int64_t panel = from; panel < to; panel++) {
            const char *ahead = (const char *)layer->weight + (panel + 1) * panel_bytes;
            for (int64_t row = top; row < bottom; row += TILE_ROWS, ahead += stride * turns) {
#define TILE(height) linear_tile(layer, height, x + row * layer->inputs, out + row * layer->outputs, \
                                 panel * TILE_COLUMNS, accumulate, ahead, stride)
                if (bottom - row >= TILE_ROWS) TILE(TILE_ROWS);
                else if (bottom - row == 3) TILE(3);
                else if (bottom - row == 2) TILE(2);
                else TILE(1);
#undef TILE
            }
        }
    }
}
