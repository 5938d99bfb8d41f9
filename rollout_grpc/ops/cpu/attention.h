// Causal attention over cache slots, read where they lie.
//
// A tile puts the query heads of a few neighbouring rows in the lanes of one vector, and walks
// the slots that any of them sees. Rows that share a prefix share its slots, so the tile reads it
// once. A lane adds its keys in the order of their positions, and exact zeros for the keys of
// other lanes, so its result is the same bits whatever its neighbours are.
#pragma once
#include "vector.h"

#define KEY_BLOCK 8
#define VALUE_BLOCK 64
#define VALUE_HEADS 4
#define VALUE_WIDTH (REGISTERS / 8)
#define AHEAD 96  // How many visits lie between asking for a key or value and using it.

typedef struct {
    int64_t rows, longest;         // `longest` is the highest position plus one.
    const int32_t *slots;          // The slot table.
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
typedef struct { Vec *scores; Visit *visits; int64_t count; } Workspace;  // One of each for every visit.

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
        uint32_t lanes = (1u << tile.heads) - 1;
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

// One cached key as floats: itself, or a copy in `spare`.
INLINE const float *as_floats(const Element *p, int64_t size, float *spare) {
#ifdef FLOAT32
    return p;
#else
    widen_many(p, size, spare);
    return spare;
#endif
}

// A tile reads all its keys, and then all its values. This asks for the one that comes AHEAD places after
// `place`. The calls are spread over the arithmetic, because a burst of them makes the processor wait.
INLINE void prefetch(const Attention *a, Tile tile, Workspace work, int64_t place) {
    if ((place += AHEAD) >= 2 * work.count) return;
    const int is_key = place < work.count;
    const int64_t size = is_key ? a->key_size : a->value_size, slot = work.visits[is_key ? place : place - work.count].slot;
    const Element *p = (is_key ? a->keys : a->values) + (slot * a->kv_heads + tile.kv_head) * size;
    for (int64_t d = 0; d < size; d += CACHE_LINE / sizeof *p) PREFETCH(p + d);
}

// Visits that wait to be scored together.
typedef struct { int32_t count, visits[MAX(LANES, KEY_BLOCK)]; } Pending;

// Multiplies every lane's query by each pending key.
OUTLINE void multiply_keys(const Attention *a, Tile tile, const Vec *queries, Workspace work, Pending *pending) {
    const int64_t size = a->key_size;
    float spare[KEY_BLOCK][size];
    for (int i = 0; i < pending->count; i += KEY_BLOCK) {
        const float *key[KEY_BLOCK];
        Vec sums[KEY_BLOCK] = {0}, *scores[KEY_BLOCK];
        UNROLL for (int j = 0; j < KEY_BLOCK; j++) {
            const int64_t visit = pending->visits[MIN(i + j, pending->count - 1)];
            const int64_t head = work.visits[visit].slot * a->kv_heads + tile.kv_head;
            key[j] = as_floats(a->keys + head * size, size, spare[j]), scores[j] = work.scores + visit;
            prefetch(a, tile, work, visit);
        }
        for (int64_t d = 0; d < size; d++)
            UNROLL for (int j = 0; j < KEY_BLOCK; j++) sums[j] += queries[d] * key[j][d];
        UNROLL for (int j = 0; j < KEY_BLOCK; j++) *scores[j] = sums[j];
    }
    pending->count = 0;
}

#if LANES == 16
// Likewise for LANES keys that only one row sees, whose heads begin at `lane`. That would leave most
// lanes idle, so here each lane has a key. The sums are in the same order.
INLINE void multiply_own_keys(const Attention *a, Tile tile, const int heads, int lane, const Vec *queries,
                              Workspace work, Pending *pending) {
    const Element *key[LANES];
    for (int j = 0; j < LANES; j++)
        key[j] = a->keys + (work.visits[pending->visits[j]].slot * a->kv_heads + tile.kv_head) * a->key_size;
    Vec sums[VALUE_HEADS] = {0};
    for (int64_t d = 0, j = 0; d < a->key_size; d += 4) {
        for (; j * a->key_size < (d + 4) * LANES; j++) prefetch(a, tile, work, pending->visits[j]);
        Vec v[4];
        UNROLL for (int i = 0; i < 4; i++) {
            v[i] = _mm512_broadcast_f32x4(load_quad(key[i] + d));
            UNROLL for (int q = 1; q < 4; q++) v[i] = _mm512_mask_broadcast_f32x4(v[i], 15 << 4 * q, load_quad(key[4 * q + i] + d));
        }
        const Vec low[] = {_mm512_unpacklo_ps(v[0], v[1]), _mm512_unpackhi_ps(v[0], v[1])};
        const Vec high[] = {_mm512_unpacklo_ps(v[2], v[3]), _mm512_unpackhi_ps(v[2], v[3])};
        UNROLL for (int i = 0; i < 4; i++) {
            const Vec keys = i % 2 ? _mm512_shuffle_ps(low[i / 2], high[i / 2], 0xee) : _mm512_shuffle_ps(low[i / 2], high[i / 2], 0x44);
            UNROLL for (int h = 0; h < heads; h++) sums[h] += ((const float *)(queries + d + i))[lane + h] * keys;
        }
    }
    float products[VALUE_HEADS][LANES];
    memcpy(products, sums, heads * sizeof *sums);
    for (int j = 0; j < LANES; j++) {
        Vec *score = work.scores + pending->visits[j];
        *score = (Vec){0};
        UNROLL for (int h = 0; h < heads; h++) ((float *)score)[lane + h] = products[h][j];
    }
    pending->count = 0;
}
#endif

// Fills in the scores, and returns each lane's highest.
static Vec score_keys(const Attention *a, Tile tile, const Vec *queries, Workspace work) {
    const int64_t count = work.count;
    for (int64_t place = -AHEAD; place < 0; place++) prefetch(a, tile, work, place);
    Pending shared = {0}, own[LANES];  // By a row's first lane.
    for (int r = 0; r < tile.rows; r++) own[r * tile.heads].count = 0;
    for (int64_t i = 0; i < count; i++) {
#if LANES == 16
        const int lane = __builtin_ctz(work.visits[i].lanes);
        if (tile.heads <= VALUE_HEADS && a->key_size % 4 == 0 && !(work.visits[i].lanes >> (lane + tile.heads))) {
            own[lane].visits[own[lane].count++] = i;
            UNROLL for (int heads = 1; heads <= VALUE_HEADS; heads++)
                if (heads == tile.heads && own[lane].count == LANES) multiply_own_keys(a, tile, heads, lane, queries, work, own + lane);
            continue;
        }
#endif
        shared.visits[shared.count++] = i;
        if (shared.count == KEY_BLOCK) multiply_keys(a, tile, queries, work, &shared);
    }
    for (const Pending *rest = own; rest < own + tile.rows * tile.heads; rest += tile.heads)
        for (int j = 0; j < rest->count; j++) {
            shared.visits[shared.count++] = rest->visits[j];
            if (shared.count == KEY_BLOCK) multiply_keys(a, tile, queries, work, &shared);
        }
    multiply_keys(a, tile, queries, work, &shared);

    Ints bits;
    for (int lane = 0; lane < LANES; lane++) bits[lane] = 1 << lane;
    Vec highest = splat(-INFINITY);
    for (int64_t i = 0; i < count; i++) {
        Vec score = work.scores[i] * a->scale;
        if (a->softcap) score = a->softcap - 2 * a->softcap / (exponential(score * (2 / a->softcap)) + 1);
        score = where((bits & work.visits[i].lanes) != 0, score, splat(-INFINITY));
        highest = where(score > highest, score, highest);
        work.scores[i] = score;
    }
    return highest;
}

// For `heads` lanes from `lane` on, adds the weighted values' `width` vectors from `d` on to `out`.
// Here a vector lies along a value, so a slot that these lanes do not see costs nothing.
INLINE void add_values(const Attention *a, const Element *values, Workspace work, int lane,
                       const int heads, int64_t d, const int width, Vec *out) {
    const int64_t size = a->value_size, stride = a->kv_heads * size, vectors = CEIL_DIV(size, LANES);
    Vec sums[VALUE_HEADS][VALUE_WIDTH], value[VALUE_WIDTH];
    out += lane * vectors + d / LANES;
    UNROLL for (int h = 0; h < heads; h++) UNROLL for (int w = 0; w < width; w++) sums[h][w] = out[h * vectors + w];
    for (int64_t i = 0; i < work.count; i++) {
        if (!(work.visits[i].lanes & ((1 << heads) - 1) << lane)) continue;
        UNROLL for (int w = 0; w < width; w++) {
            value[w] = load(values + work.visits[i].slot * stride + d + w * LANES, width > 1 ? LANES : size - d);
            KEEP_IN_REGISTER(value[w]);
        }
        UNROLL for (int h = 0; h < heads; h++) {
            const Vec weight = splat(((const float *)(work.scores + i))[lane + h]);
            UNROLL for (int w = 0; w < width; w++) sums[h][w] += weight * value[w];
        }
    }
    UNROLL for (int h = 0; h < heads; h++) UNROLL for (int w = 0; w < width; w++) out[h * vectors + w] = sums[h][w];
}

// Adds up the values into `out`, lane after lane, and returns the sums of their weights.
static Vec weigh_values(const Attention *a, Tile tile, Vec highest, Workspace work, Vec *out) {
    const int64_t size = a->value_size, lanes = tile.rows * tile.heads, together = tile.heads % 3 ? VALUE_HEADS : 3;
    const Element *values = a->values + tile.kv_head * size;
    Vec total = {0};
    for (int64_t first = 0; first < work.count; first += VALUE_BLOCK) {
        const Workspace block = {work.scores + first, work.visits + first, MIN(VALUE_BLOCK, work.count - first)};
        int64_t place = work.count + first;
        const int64_t end = place + block.count;
        for (int64_t i = 0; i < block.count; i++) {
            if (i % 3 == 0) prefetch(a, tile, work, place++);
            total += block.scores[i] = exponential(block.scores[i] - highest);
        }
        for (int lane = 0; lane < lanes; lane += together) {
            const int64_t stop = place + CEIL_DIV(end - place, CEIL_DIV(lanes - lane, together));
            for (; place < stop; place++) prefetch(a, tile, work, place);
            UNROLL for (int heads = 1; heads <= VALUE_HEADS; heads++) {
                if (heads != MIN(together, lanes - lane)) continue;
                int64_t d = 0;
                for (; d + VALUE_WIDTH * LANES <= size; d += VALUE_WIDTH * LANES)
                    add_values(a, values, block, lane, heads, d, VALUE_WIDTH, out);
                for (; d < size; d += LANES) add_values(a, values, block, lane, heads, d, 1, out);
            }
        }
    }
    return total;
}

static void attend_tile(const Attention *a, const Batch *batch, Tile tile, const Element *query,
                        Element *out, Workspace work) {
    const int lanes = tile.rows * tile.heads;
    int64_t place[LANES];  // Each lane's index among all rows' heads.
    const int64_t size = a->value_size;
    Vec queries[a->key_size], sums[lanes][CEIL_DIV(size, LANES)], sink = splat(-INFINITY);
    memset(queries, 0, sizeof queries);
    memset(sums, 0, sizeof sums);
    for (int lane = 0; lane < lanes; lane++) {
        const int64_t head = tile.head + lane % tile.heads;
        place[lane] = (tile.row + lane / tile.heads) * a->heads + head;
        for (int64_t d = 0; d < a->key_size; d++) queries[d][lane] = widen(query[place[lane] * a->key_size + d]);
        if (a->sinks) sink[lane] = widen(a->sinks[head]);
    }

    work.count = list_visits(a, batch, tile, work.visits);
    Vec highest = score_keys(a, tile, queries, work);
    highest = where(sink > highest, sink, highest);
    const Vec total = weigh_values(a, tile, highest, work, sums[0]) + exponential(sink - highest);

    for (int lane = 0; lane < lanes; lane++) {
        Vec zeros = {0};
        for (int64_t d = 0; d < size; d += LANES) {
            const Vec mean = sums[lane][d / LANES] / total[lane];
            store(out + place[lane] * size + d, mean, size - d);
            zeros += mean * 0;
        }
        // Zero times a neighbour's infinity is NaN, so a row that has one gets a tile of its own.
        if (add_lanes(zeros) != 0 && tile.rows > 1) {
            Tile alone = {tile.row + lane / tile.heads, 1, tile.kv_head, tile.head + lane % tile.heads, 1};
            attend_tile(a, batch, alone, query, out, work);
        }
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
    Workspace work = {(Vec *)(scratch + omp_get_thread_num() * scratch_bytes(batch))};
    work.visits = (Visit *)(work.scores + batch->longest * MIN(batch->rows, LANES));
    const int64_t group = a->heads / a->kv_heads, heads = MIN(group, LANES), parts = CEIL_DIV(group, heads);
    // Tiles are made lower where threads would otherwise have none.
    const int64_t fewest = MAX(1, omp_get_num_threads() / (a->kv_heads * parts));
    const int64_t rows = MIN(LANES / heads, CEIL_DIV(batch->rows, fewest)), tiles = CEIL_DIV(batch->rows, rows);
#pragma omp for schedule(dynamic)
    for (int64_t task = 0; task < a->kv_heads * parts * tiles; task++) {
        const int64_t kv_head = task / (parts * tiles), part = task / tiles % parts, row = task % tiles * rows;
        Tile tile = {row, MIN(rows, batch->rows - row), kv_head, kv_head * group + part * heads,
                     MIN(heads, group - part * heads)};
        attend_tile(a, batch, tile, query, out, work);
    }
}
