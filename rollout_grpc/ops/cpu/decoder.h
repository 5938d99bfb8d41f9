// The blocks of a decoder layer: rotary attention or a gated MLP, with the RMS norms around it.
#pragma once
#include "attention.h"
#include "lora.h"

typedef struct {
    const Element *weight;  // NULL: there is no such norm.
    int64_t size;
    float epsilon, offset;  // `offset` is added to the weight.
} Norm;

typedef struct {
    int64_t pairs;          // How many of a head's are turned. 0: none.
    int64_t adjacent;       // A pair is i and i + 1, and not i and i + pairs.
    int64_t width, second;  // Of a row of the tables, and where in it the angles of the pairs' second members begin.
} Rotary;

// What differs from step to step.
typedef struct {
    Element *keys, *values;
    const float *cos, *sin;
} Tables;

typedef enum { ATTENTION, SILU_MLP, GELU_MLP } Kind;

typedef struct {
    int64_t kind, residual;
    Norm before, after;
    Linear inputs[3], output;  // The query, key and value, or the gate and up.
    Norm query_norm, key_norm;
    Rotary rotary;
    Attention attention;
} Block;

#define BUFFERS 5
#define PRODUCTS 4

// One row per token. All but `hidden` are scratch.
typedef struct {
    int64_t rows;
    Element *hidden, *normed, *projected[3], *attended;
    Vec *interleaved;
} Activations;

// `width` is a multiple of the norm's size. With `adds`, the result is added to `out`.
OUTLINE void normalise(const Norm *norm, const Element *x, Element *out, int64_t width, int adds) {
    const int64_t size = norm->size;
    for (; width; width -= size, x += size, out += size) {
        Vec squares = {0};
        for (int64_t i = 0; i < size; i += LANES) squares += load(x + i, size - i) * load(x + i, size - i);
        const float scale = 1 / sqrtf(add_lanes(squares) / size + norm->epsilon);
        for (int64_t i = 0; i < size; i += LANES) {
            const Vec normed = load(x + i, size - i) * scale * (load(norm->weight + i, size - i) + norm->offset);
            store(out + i, adds ? load(out + i, size - i) + normed : normed, size - i);
        }
    }
}

OUTLINE void rotate_heads(const Block *block, const Norm *norm, const Tables *tables, int64_t row, Element *x,
                          int64_t heads) {
    const Rotary rotary = block->rotary;
    const int64_t size = block->attention.key_size, half = rotary.pairs;
    x += row * heads * size;
    if (norm->weight) normalise(norm, x, x, heads * size, 0);
    if (!half) return;
    const float *cos = tables->cos + row * rotary.width, *sin = tables->sin + row * rotary.width;
    for (int64_t head = 0; head < heads; head++, x += size) {
        if (rotary.adjacent)
            for (int64_t i = 0; i < half; i++) {
                const float low = widen(x[2 * i]), high = widen(x[2 * i + 1]);
                x[2 * i] = narrow(low * cos[i] - high * sin[i]), x[2 * i + 1] = narrow(high * cos[i] + low * sin[i]);
            }
        else
            for (int64_t i = 0, j = rotary.second; i < half; i += LANES, j += LANES) {
                const int64_t count = half - i;
                const Vec low = load(x + i, count), high = load(x + half + i, count);
                store(x + i, low * load_floats(cos + i, count) - high * load_floats(sin + i, count), count);
                store(x + half + i, high * load_floats(cos + j, count) + low * load_floats(sin + j, count), count);
            }
    }
}

// GELU's tanh form is, like SiLU, x times a sigmoid.
static void gate(Kind kind, Element *gates, const Element *ups, int64_t size) {
    for (int64_t i = 0; i < size; i += LANES) {
        const Vec x = load(gates + i, size - i);
        const Vec inner = kind == GELU_MLP ? (x * x * 0.044715f + 1) * x * (float)(M_2_SQRTPI * M_SQRT2) : x;
        store(gates + i, x / (1 + exponential(-inner)) * load(ups + i, size - i), size - i);
    }
}

// Run by every thread. It updates `hidden` in place. `shares` serves PRODUCTS products.
static void run_block(const Block *block, const Tables *tables, const Batch *batch, const Adapters *adapters,
                      const Activations *x, char *scratch, Share *shares) {
    const int64_t team = omp_get_num_threads(), rows = x->rows, width = block->output.outputs;
    const int64_t inner = block->output.inputs, projections = block->kind == ATTENTION ? 3 : 2;

    const Element *input = block->before.weight ? x->normed : x->hidden;
    if (block->before.weight) {
#pragma omp for
        for (int64_t r = 0; r < rows; r++) normalise(&block->before, x->hidden + r * width, x->normed + r * width, width, 0);
    }
    interleave(input, rows, width, x->interleaved);
    for (int i = 0; i < projections; i++)
        linear(block->inputs + i, x->interleaved, x->projected[i], rows, STORE, shares + i * team);
#pragma omp barrier
    adapt(adapters, block->inputs, projections, input, x->projected);

    if (block->kind == ATTENTION) {
        Attention a = block->attention;
        a.keys = tables->keys, a.values = tables->values;
#pragma omp for
        for (int64_t r = 0; r < rows; r++) {
            rotate_heads(block, &block->query_norm, tables, r, x->projected[0], a.heads);
            rotate_heads(block, &block->key_norm, tables, r, x->projected[1], a.kv_heads);
            remember(&a, batch, r, x->projected[1], x->projected[2]);
        }
        attend(&a, batch, x->projected[0], x->attended, scratch);
        input = x->attended;
    } else {
#pragma omp for
        for (int64_t r = 0; r < rows; r++) gate(block->kind, x->projected[0] + r * inner, x->projected[1] + r * inner, inner);
        input = x->projected[0];
    }

    Element *out = block->after.weight ? x->normed : x->hidden;
    interleave(input, rows, inner, x->interleaved);
    linear(&block->output, x->interleaved, out, rows, block->residual && out == x->hidden ? ADD : STORE, shares + 3 * team);
#pragma omp barrier
    adapt(adapters, &block->output, 1, input, &out);
    if (block->after.weight) {
#pragma omp for
        for (int64_t r = 0; r < rows; r++)
            normalise(&block->after, out + r * width, x->hidden + r * width, width, block->residual);
    }
}
