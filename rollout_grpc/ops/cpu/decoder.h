// A whole pre-norm decoder layer: RMS norms, rotary attention and a gated SiLU feed-forward.
#pragma once
#include "attention.h"
#include "linear.h"

typedef struct {
    const Element *weight;  // NULL: the layer has no such norm.
    float epsilon;
} Norm;

typedef struct {
    Linear query, key, value, output, gate, up, down;
    Norm attention_norm, query_norm, key_norm, feed_forward_norm;
    Attention attention;
} Decoder;

// One row per token. `cos` and `sin` are as wide as a head; the rest are scratch.
typedef struct {
    Element *hidden;
    const Element *cos, *sin;
    Element *normed, *queries, *keys, *values, *attended, *gates, *ups;
    Vec *interleaved;
} Activations;

static void normalise(Norm norm, const Element *x, Element *out, int64_t size) {
    Vec squares = {0};
    for (int64_t i = 0; i < size; i += LANES) squares += load(x + i, size - i) * load(x + i, size - i);
    const float scale = 1 / sqrtf(add_lanes(squares) / size + norm.epsilon);
    for (int64_t i = 0; i < size; i += LANES)
        store(out + i, load(x + i, size - i) * scale * load(norm.weight + i, size - i), size - i);
}

static void rotate_heads(Norm norm, Element *x, int64_t heads, int64_t size, const Element *cos, const Element *sin) {
    const int64_t half = size / 2;
    for (int64_t head = 0; head < heads; head++, x += size) {
        if (norm.weight) normalise(norm, x, x, size);
        for (int64_t i = 0, j = half; i < half; i += LANES, j += LANES) {
            const int64_t count = half - i;
            const Vec low = load(x + i, count), high = load(x + j, count);
            store(x + i, low * load(cos + i, count) - high * load(sin + i, count), count);
            store(x + j, high * load(cos + j, count) + low * load(sin + j, count), count);
        }
    }
}

static void gate(Element *gates, const Element *ups, int64_t size) {
    for (int64_t i = 0; i < size; i += LANES) {
        const Vec x = load(gates + i, size - i);
        store(gates + i, x / (1 + exponential(-x)) * load(ups + i, size - i), size - i);
    }
}

#define PRODUCTS 7

// Run by every thread. It updates `hidden` in place. `shares` serves PRODUCTS products.
static void decode(const Decoder *layer, const Batch *batch, const Activations *x, char *scratch, Share *shares) {
    const int64_t team = omp_get_num_threads();
    const Attention *a = &layer->attention;
    const int64_t rows = batch->rows, width = layer->query.inputs, inner = layer->gate.outputs, size = a->key_size;

#pragma omp for
    for (int64_t r = 0; r < rows; r++) normalise(layer->attention_norm, x->hidden + r * width, x->normed + r * width, width);
    interleave(x->normed, rows, width, x->interleaved);
    linear(&layer->query, x->interleaved, x->queries, rows, 0, shares);
    linear(&layer->key, x->interleaved, x->keys, rows, 0, shares + team);
    linear(&layer->value, x->interleaved, x->values, rows, 0, shares + 2 * team);
#pragma omp barrier
#pragma omp for
    for (int64_t r = 0; r < rows; r++) {
        const Element *cos = x->cos + r * size, *sin = x->sin + r * size;
        rotate_heads(layer->query_norm, x->queries + r * a->heads * size, a->heads, size, cos, sin);
        rotate_heads(layer->key_norm, x->keys + r * a->kv_heads * size, a->kv_heads, size, cos, sin);
        remember(a, batch, r, x->keys, x->values);
    }
    attend(a, batch, x->queries, x->attended, scratch);
    interleave(x->attended, rows, layer->output.inputs, x->interleaved);
    linear(&layer->output, x->interleaved, x->hidden, rows, 1, shares + 3 * team);
#pragma omp barrier

#pragma omp for
    for (int64_t r = 0; r < rows; r++) normalise(layer->feed_forward_norm, x->hidden + r * width, x->normed + r * width, width);
    interleave(x->normed, rows, width, x->interleaved);
    linear(&layer->gate, x->interleaved, x->gates, rows, 0, shares + 4 * team);
    linear(&layer->up, x->interleaved, x->ups, rows, 0, shares + 5 * team);
#pragma omp barrier
#pragma omp for
    for (int64_t r = 0; r < rows; r++) gate(x->gates + r * inner, x->ups + r * inner, inner);
    interleave(x->gates, rows, inner, x->interleaved);
    linear(&layer->down, x->interleaved, x->hidden, rows, 1, shares + 6 * team);
#pragma omp barrier
}
