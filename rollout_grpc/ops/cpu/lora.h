// out += scale * (x @ a.T) @ b.T, for the rows that have an adapter.
//
// The order of a sum depends on its length alone, so a row's result is the same bits in any batch.
#pragma once
#include "linear.h"

#define LORA_ROWS 4
#define LORA_WIDTH (REGISTERS / 8)

typedef struct {
    const Element *a, *b;   // [rank][inputs], and transposed: [rank][outputs].
    int64_t rank, outputs;  // A rank of 0: the adapter leaves this module alone.
    float scale;
} Factors;

typedef struct {
    const Factors *factors;   // One adapter's, by module.
    int64_t rows[LORA_ROWS];  // Where there are fewer, the last is repeated.
} LoraTile;

typedef struct {
    const LoraTile *tiles;
    int64_t count;
} Adapters;

INLINE void shrink_turn(Vec sums[][LORA_WIDTH], const Element *const *x, const Element *const *a, int64_t k,
                        int64_t count) {
    Vec factor[LORA_WIDTH];
    UNROLL for (int j = 0; j < LORA_WIDTH; j++) factor[j] = load(a[j] + k, count);
    UNROLL for (int i = 0; i < LORA_ROWS; i++) {
        Vec row = load(x[i] + k, count);
        KEEP_IN_REGISTER(row);
        UNROLL for (int j = 0; j < LORA_WIDTH; j++) sums[i][j] += row * factor[j];
    }
}

// low = scale * x @ a.T. Meanwhile it fetches the next rows of a.
static void shrink(const Factors *f, const Element *const *x, int64_t inputs, float low[][LORA_ROWS]) {
    for (int64_t r = 0; r < f->rank; r += LORA_WIDTH) {
        const Element *a[LORA_WIDTH];
        UNROLL for (int j = 0; j < LORA_WIDTH; j++) a[j] = f->a + MIN(r + j, f->rank - 1) * inputs;
        Vec sums[LORA_ROWS][LORA_WIDTH] = {0};
        int64_t k = 0;
        for (; k + LANES <= inputs; k += LANES) {
            UNROLL for (int j = 0; j < LORA_WIDTH; j++) PREFETCH(a[j] + LORA_WIDTH * inputs + k);
            shrink_turn(sums, x, a, k, LANES);
        }
        if (k < inputs) shrink_turn(sums, x, a, k, inputs - k);
        UNROLL for (int j = 0; j < LORA_WIDTH; j++)
            UNROLL for (int i = 0; i < LORA_ROWS; i++) low[r + j][i] = add_lanes(sums[i][j]) * f->scale;
    }
}

// Adds low @ b to `width` vectors of the tile's rows. Only a lone vector may be short.
INLINE void expand(const Factors *f, const Element *b, const float low[][LORA_ROWS], Element *const *out, int rows,
                   int64_t at, const int width, int64_t count) {
    Vec sums[LORA_ROWS][LORA_WIDTH] = {0}, factor[LORA_WIDTH];
    b += at;
    for (int64_t r = 0; r < f->rank; r++, b += f->outputs) {
        UNROLL for (int j = 0; j < width; j++) {
            PREFETCH(b + (j + 2 * width) * LANES);
            factor[j] = load(b + j * LANES, count);
        }
        UNROLL for (int i = 0; i < LORA_ROWS; i++) UNROLL for (int j = 0; j < width; j++) sums[i][j] += low[r][i] * factor[j];
    }
    UNROLL for (int i = 0; i < LORA_ROWS; i++)
        UNROLL for (int j = 0; j < width; j++) {
            Element *target = out[i] + at + j * LANES;
            if (i < rows) store(target, load(target, count) + sums[i][j], count);
        }
}

OUTLINE void adapt_tile(const Linear *layer, const LoraTile *tile, const Element *x, Element *out) {
    const Factors f = tile->factors[layer->module];
    if (!f.rank) return;
    const Element *inputs[LORA_ROWS];
    Element *outputs[LORA_ROWS];
    int rows = 0;
    for (int i = 0; i < LORA_ROWS; i++) {
        inputs[i] = x + tile->rows[i] * layer->inputs, outputs[i] = out + tile->rows[i] * layer->outputs;
        rows += !i || tile->rows[i] != tile->rows[i - 1];
    }
    float low[f.rank + LORA_WIDTH][LORA_ROWS];
    shrink(&f, inputs, layer->inputs, low);
    int64_t at = 0;
    for (; at + LORA_WIDTH * LANES <= layer->outputs; at += LORA_WIDTH * LANES)
        expand(&f, f.b + layer->first, low, outputs, rows, at, LORA_WIDTH, LANES);
    for (; at < layer->outputs; at += LANES) expand(&f, f.b + layer->first, low, outputs, rows, at, 1, layer->outputs - at);
}

// Run by every thread, once the products of `count` layers with one input are complete.
OUTLINE void adapt(const Adapters *adapters, const Linear *layers, int64_t count, const Element *x, Element *const *out) {
    if (!adapters) return;
#pragma omp for schedule(guided)
    for (int64_t task = 0; task < count * adapters->count; task++) {
        const int64_t i = task / adapters->count;
        adapt_tile(layers + i, adapters->tiles + task % adapters->count, x, out[i]);
    }
}
