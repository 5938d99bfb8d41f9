// Causal attention over cache slots, read where they lie.
//
// A tile puts the query heads of a few neighbouring rows in the lanes of one vector, and walks
// the slots that any of them sees. Rows that share a prefix share its slots, so the tile reads it
// once. A lane adds its keys in the order of their positions, and exact zeros for the keys of
// other lanes, so its result is the same bits whatever its neighbours are.
#pragma once
#include "vector.h"

#define KEY_BLOCK 8
#define VALUE_BLOCK 32
#define VALUE_WIDTH (REGISTERS / 2)

typedef struct {
    int64_t rows, longest;         // `longest` is the highest position plus one.
    const int32_t *slots;          // The slots of every sequence, one sequence after another.
    const int64_t *slot_offsets;   // Per row: where its sequence starts in `slots`.
    const int64_t *positions;
    const int64_t *writes;         // Per row: the slot that it fills, or a negative number.
} Batch;

typedef struct {
    Element *keys, *values;        // [slots][kv_heads][key_size], [slots][kv_heads][value_size]
    const Element *sinks;          // [heads] or NULL.
    int64_t heads, kv_heads, key_size, value_size;
    int64_t window;                // 0: none.
    float scale, softcap;          // A softcap of 0: none.
} Attention;

typedef struct { int32_t slot, lanes; } Visit;  // `lanes` has a bit for each lane that sees `slot`.
typedef struct { int64_t row, rows, kv_head, head, heads; } Tile;
typedef struct { Vec *scores; Visit *visits; } Workspace;

static int64_t list_visits(const Attention *a, const Batch *batch, Tile tile, Visit *visits) {
    const int32_t *slots[LANES];
    int64_t first[LANES], last[LANES], from = INT64_MAX, to = 0, count = 0;
    for (int r = 0; r < tile.rows; r++) {
        slots[r] = batch->slots + batch->slot_offsets[tile.row + r];
        last[r] = batch->positions[tile.row + r];
        first[r] = a->window ? MAX(0, last[r] + 1 - a->window) : 0;
        from = MIN(from, first[r]);
        to = MAX(to, last[r]);
    }
    for (int64_t position = from; position <= to; position++) {
        Visit visit = {-1, 0};
        int32_t lanes = (1 << tile.heads) - 1;
        for (int r = 0; r < tile.rows; r++, lanes <<= tile.heads) {
            if (position < first[r] || position > last[r]) continue;
            if (slots[r][position] != visit.slot) {
                if (visit.lanes) visits[count++] = visit;
                visit = (Visit){slots[r][position], 0};
            }
            visit.lanes |= lanes;
        }
        if (visit.lanes) visits[count++] = visit;
    }
    return count;
}

// One cached key or value as floats: itself, or a copy in `spare`.
INLINE const float *as_floats(const Element *p, int64_t size, float *spare) {
#ifdef BFLOAT16
    for (int64_t d = 0; d < size; d++) spare[d] = widen(p[d]);
    return spare;
#else
    return p;
#endif
}

INLINE void prefetch(const Element *p, int64_t size) {
    for (int64_t d = 0; d < size; d += CACHE_LINE / sizeof *p) __builtin_prefetch(p + d, 0, 2);
}

// Fills in the scores, and returns each lane's highest.
static Vec score_keys(const Attention *a, int64_t kv_head, const Vec *queries, Workspace work, int64_t count) {
    const int64_t size = a->key_size, stride = a->kv_heads * size;
    const Element *keys = a->keys + kv_head * size, *values = a->values + kv_head * a->value_size;
    float spare[KEY_BLOCK][size];
    Ints bits;
    for (int lane = 0; lane < LANES; lane++) bits[lane] = 1 << lane;
    Vec highest = splat(-INFINITY);

    for (int64_t i = 0; i < count; i += KEY_BLOCK) {
        const float *key[KEY_BLOCK];
        Vec sums[KEY_BLOCK];
        UNROLL for (int j = 0; j < KEY_BLOCK; j++) {
            int64_t slot = work.visits[MIN(i + j, count - 1)].slot;
            prefetch(keys + work.visits[MIN(i + j + 2 * KEY_BLOCK, count - 1)].slot * stride, size);
            prefetch(values + slot * a->kv_heads * a->value_size, a->value_size);
            key[j] = as_floats(keys + slot * stride, size, spare[j]);
            sums[j] = (Vec){0};
        }
        for (int64_t d = 0; d < size; d++)
            UNROLL for (int j = 0; j < KEY_BLOCK; j++) sums[j] += queries[d] * key[j][d];
        UNROLL for (int j = 0; j < KEY_BLOCK; j++) {
            if (i + j == count) break;
            Vec score = sums[j] * a->scale;
            if (a->softcap) score = a->softcap - 2 * a->softcap / (exponential(score * (2 / a->softcap)) + 1);
            score = where((bits & work.visits[i + j].lanes) != 0, score, splat(-INFINITY));
            highest = where(score > highest, score, highest);
            work.scores[i + j] = score;
        }
    }
    return highest;
}

INLINE void add_values(Vec *out, const int width, int64_t d, const Vec *weights,
                       const float *const *value, int64_t count) {
    Vec sums[VALUE_WIDTH];
    UNROLL for (int w = 0; w < width; w++) sums[w] = out[d + w];
    for (int64_t j = 0; j < count; j++)
        UNROLL for (int w = 0; w < width; w++) sums[w] += weights[j] * value[j][d + w];
    UNROLL for (int w = 0; w < width; w++) out[d + w] = sums[w];
}

// Adds up the values into `out`, and returns the sum of their weights.
static Vec weigh_values(const Attention *a, int64_t kv_head, Vec highest, Workspace work, int64_t count, Vec *out) {
    const int64_t size = a->value_size;
    float spare[VALUE_BLOCK][size];
    Vec total = {0};
    memset(out, 0, size * sizeof *out);
    for (int64_t i = 0; i < count; i += VALUE_BLOCK) {
        const int64_t block = MIN(VALUE_BLOCK, count - i);
        const float *value[VALUE_BLOCK];
        Vec weights[VALUE_BLOCK];
        for (int64_t j = 0; j < block; j++) {
            value[j] = as_floats(a->values + (work.visits[i + j].slot * a->kv_heads + kv_head) * size, size, spare[j]);
            weights[j] = exponential(work.scores[i + j] - highest);
            total += weights[j];
        }
        int64_t d = 0;
        for (; d + VALUE_WIDTH <= size; d += VALUE_WIDTH) add_values(out, VALUE_WIDTH, d, weights, value, block);
        for (; d < size; d++) add_values(out, 1, d, weights, value, block);
    }
    return total;
}

static void attend_tile(const Attention *a, const Batch *batch, Tile tile, const Element *query,
                        Element *out, Workspace work) {
    const int lanes = tile.rows * tile.heads;
    int64_t place[LANES];  // Each lane's index among all rows' heads.
    Vec queries[a->key_size], sums[a->value_size], sink = splat(-INFINITY);
    memset(queries, 0, sizeof queries);
    for (int lane = 0; lane < lanes; lane++) {
        const int64_t head = tile.head + lane % tile.heads;
        place[lane] = (tile.row + lane / tile.heads) * a->heads + head;
        for (int64_t d = 0; d < a->key_size; d++) queries[d][lane] = widen(query[place[lane] * a->key_size + d]);
        if (a->sinks) sink[lane] = widen(a->sinks[head]);
    }

    const int64_t count = list_visits(a, batch, tile, work.visits);
    Vec highest = score_keys(a, tile.kv_head, queries, work, count);
    highest = where(sink > highest, sink, highest);
    const Vec total = weigh_values(a, tile.kv_head, highest, work, count, sums) + exponential(sink - highest);

    Ints broken = {0};
    for (int64_t d = 0; d < a->value_size; d++) {
        sums[d] /= total;
        broken |= sums[d] != sums[d];
    }
    for (int lane = 0; lane < lanes; lane++) {
        // Zero times a neighbour's infinity is NaN, so a row that has one gets a tile of its own.
        if (broken[lane] && tile.rows > 1) {
            Tile alone = {tile.row + lane / tile.heads, 1, tile.kv_head, tile.head + lane % tile.heads, 1};
            attend_tile(a, batch, alone, query, out, work);
            continue;
        }
        for (int64_t d = 0; d < a->value_size; d++) out[place[lane] * a->value_size + d] = narrow(sums[d][lane]);
    }
}

INLINE void remember(const Attention *a, const Batch *batch, int64_t row, const Element *keys, const Element *values) {
    const int64_t slot = batch->writes[row];
    const int64_t key_width = a->kv_heads * a->key_size, value_width = a->kv_heads * a->value_size;
    if (slot < 0) return;
    memcpy(a->keys + slot * key_width, keys + row * key_width, key_width * sizeof *keys);
    memcpy(a->values + slot * value_width, values + row * value_width, value_width * sizeof *values);
}

// Run by every thread, once all rows are remembered. `scratch` holds scratch_bytes() per thread.
static int64_t scratch_bytes(const Batch *batch) {
    const int64_t visits = batch->longest * MIN(batch->rows, LANES);
    return CEIL_DIV(visits * (int64_t)(sizeof(Vec) + sizeof(Visit)), CACHE_LINE) * CACHE_LINE;
}

static void attend(const Attention *a, const Batch *batch, const Element *query, Element *out, char *scratch) {
    Workspace work = {(Vec *)(scratch + omp_get_thread_num() * scratch_bytes(batch)), NULL};
    work.visits = (Visit *)(work.scores + batch->longest * MIN(batch->rows, LANES));
    const int64_t group = a->heads / a->kv_heads, heads = MIN(group, LANES), rows = LANES / heads;
    const int64_t tiles = CEIL_DIV(batch->rows, rows), parts = CEIL_DIV(group, heads);
#pragma omp for schedule(dynamic)
    for (int64_t task = 0; task < a->kv_heads * parts * tiles; task++) {
        const int64_t kv_head = task / (parts * tiles), part = task / tiles % parts, row = task % tiles * rows;
        Tile tile = {row, MIN(rows, batch->rows - row), kv_head, kv_head * group + part * heads,
                     MIN(heads, group - part * heads)};
        attend_tile(a, batch, tile, query, out, work);
    }
}
