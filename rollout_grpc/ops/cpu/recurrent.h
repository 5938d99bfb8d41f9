// The recurrent step of the gated delta rule and of Mamba-2. ops/recurrence.py has the formula.
//
// A task takes a few columns of one head's state through all of a span's tokens, so that they stay
// in the cache. Columns do not mix, so a span's result is the same bits in any batch.
#pragma once
#include "vector.h"

#define SCAN_VECTORS (REGISTERS / 4)

typedef struct {
    float *states;                           // [states][heads][key_size][value_size]
    const float *query, *key;                // [rows][key_heads][key_size]
    const float *value;                      // [rows][heads][value_size]
    const float *decay, *beta;               // [rows][heads]. No beta: Mamba-2.
    float *out;                              // As `value`.
    const int64_t *first_rows, *counts, *sources, *targets;  // [spans]
    int64_t spans, heads, key_heads, key_size, value_size;
} Scan;

INLINE void store_floats(float *p, Vec v, int64_t count) { memcpy(p, &v, count >= LANES ? sizeof v : count * sizeof *p); }

// `width` vectors from `column` on, of which each has `lanes` columns.
INLINE void scan_columns(const Scan *s, int64_t span, int64_t head, int64_t column, const int width, const int64_t lanes) {
    const int64_t size = s->value_size, area = s->key_size * size, first = s->first_rows[span];
    const float *from = s->states + (s->sources[span] * s->heads + head) * area + column;
    float *to = s->states + (s->targets[span] * s->heads + head) * area + column;
    for (int64_t row = first; row < first + s->counts[span]; row++, from = to) {
        const int64_t at = row * s->heads + head, key_at = (row * s->key_heads + head * s->key_heads / s->heads) * s->key_size;
        const float *query = s->query + key_at, *key = s->key + key_at, decay = s->decay[at];
        Vec value[SCAN_VECTORS], sums[SCAN_VECTORS];
        UNROLL for (int w = 0; w < width; w++) value[w] = load_floats(s->value + at * size + column + w * LANES, lanes);
        if (s->beta) {
            UNROLL for (int w = 0; w < width; w++) sums[w] = (Vec){0};
            for (int64_t k = 0; k < s->key_size; k++)
                UNROLL for (int w = 0; w < width; w++) sums[w] += load_floats(from + k * size + w * LANES, lanes) * key[k];
            UNROLL for (int w = 0; w < width; w++) value[w] = (value[w] - sums[w] * decay) * s->beta[at];
        }
        UNROLL for (int w = 0; w < width; w++) sums[w] = (Vec){0};
        for (int64_t k = 0; k < s->key_size; k++) {
            const float key_k = key[k], query_k = query[k];
            UNROLL for (int w = 0; w < width; w++) {
                const Vec state = load_floats(from + k * size + w * LANES, lanes) * decay + value[w] * key_k;
                store_floats(to + k * size + w * LANES, state, lanes);
                sums[w] += state * query_k;
            }
        }
        UNROLL for (int w = 0; w < width; w++) store_floats(s->out + at * size + column + w * LANES, sums[w], lanes);
    }
}

// Run by every thread.
static void scan(const Scan *s) {
#pragma omp for schedule(dynamic)
    for (int64_t task = 0; task < s->spans * s->heads; task++) {
        const int64_t span = task / s->heads, head = task % s->heads, size = s->value_size;
        int64_t column = 0;
        for (; column + SCAN_VECTORS * LANES <= size; column += SCAN_VECTORS * LANES)
            scan_columns(s, span, head, column, SCAN_VECTORS, LANES);
        for (; column + 2 * LANES <= size; column += 2 * LANES) scan_columns(s, span, head, column, 2, LANES);
        for (; column < size; column += LANES) scan_columns(s, span, head, column, 1, size - column);
    }
}
