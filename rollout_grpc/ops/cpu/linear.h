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
#define COPY_TILES 3                 // Up to so many wait for memory, and read `halves` if there are any.
#define FEW_ROWS 4                   // Up to so many only wait for memory. With 16-bit weights, half as many.
#define WIDENING_TILES (REGISTERS == 32 ? 4 : 12)  // From so many on, 16-bit weights are widened once for all.
#define MAX_WIDENED_INPUTS 16384     // The widened weights lie on the stack.
#define NEIGHBOURS 3                 // The other threads that one thread may help.

// A quad holds DEPTH inputs: four floats, or eight bfloat16 where the processor multiplies those.
#if defined(BFLOAT16) && defined(__AVX512BF16__)
#define DEPTH 8
INLINE Vec multiply_add(Vec sum, Vec a, Vec b) { return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b); }
INLINE Quad operand(const Element *p) { return _mm_loadu_ps((const float *)p); }
#else
#define DEPTH 4
INLINE Vec multiply_add(Vec sum, Vec a, Vec b) { return sum + a * b; }
INLINE Quad operand(const Element *p) { return load_quad(p); }
#endif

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

INLINE Vec repeat_halves(const Half *p, const int groups) {
    int64_t four;
    memcpy(&four, p, sizeof four);
#if defined(FLOAT16) && LANES == 16
    return _mm512_cvtph_ps(_mm256_set1_epi64x(four));
#elif defined(FLOAT16)
    return _mm256_cvtph_ps(_mm_set1_epi64x(four));
#elif defined(__AVX512BW__)
    return (Vec)_mm512_unpacklo_epi16((__m512i){0}, _mm512_set1_epi64(four));
#elif defined(__AVX2__) && LANES == 8
    // The highest tile leaves no register for zeros, but a shuffle can take its order from memory.
    static const __m256i order = {0x0302808001008080, 0x0706808005048080, 0x0302808001008080, 0x0706808005048080};
    __m256i v = _mm256_set1_epi64x(four);
    if (groups < TILE_GROUPS) return (Vec)_mm256_unpacklo_epi16((__m256i){0}, v);
    __asm__("vpshufb %1, %0, %0" : "+x"(v) : "m"(order));
    return (Vec)v;
#else
    return repeat(widen_quad(p));
#endif
}

typedef struct {
    const Element *weight, *bias;  // [outputs][inputs], and [outputs] or NULL.
    const Half *halves;            // NULL, or float32 weights' very values in bfloat16.
    int64_t outputs, inputs;
    int64_t module, first;         // For adapters: the module's number, and which of its outputs is first here.
} Linear;

typedef enum { STORE, ADD, STORE_FLOATS } Mode;

static int64_t interleaved_bytes(int64_t rows, int64_t inputs) {
    return CEIL_DIV(rows, GROUP) * CEIL_DIV(inputs, DEPTH) * sizeof(Vec);
}

// Lays out GROUP rows as a product takes them: [turns][GROUP] quads.
OUTLINE void interleave_group(const Element *const *rows, int64_t inputs, Vec *to) {
    int64_t k = 0;
    for (; k + DEPTH <= inputs; k += DEPTH, to++)
        UNROLL for (int i = 0; i < GROUP; i++) {
            const Quad quad = operand(rows[i] + k);
            memcpy((Quad *)to + i, &quad, sizeof quad);
        }
    for (int i = 0; i < GROUP && k < inputs; i++) {
        Element padded[DEPTH] = {0};
        memcpy(padded, rows[i] + k, (inputs - k) * sizeof *padded);
        const Quad quad = operand(padded);
        memcpy((Quad *)to + i, &quad, sizeof quad);
    }
}

// Run by every thread.
OUTLINE void interleave(const Element *x, int64_t rows, int64_t inputs, Vec *to) {
#pragma omp for
    for (int64_t group = 0; group < CEIL_DIV(rows, GROUP); group++) {
        const Element *members[GROUP];
        for (int i = 0; i < GROUP; i++) members[i] = x + MIN(group * GROUP + i, rows - 1) * inputs;
        interleave_group(members, inputs, to + group * CEIL_DIV(inputs, DEPTH));
    }
}

// The weights of TILE_COLUMNS outputs. A turn takes a quad of each, or four Halves if `halved`.
typedef struct {
    const char *columns[TILE_COLUMNS];
    const char *tails[TILE_COLUMNS];  // A last turn that is not whole, filled up with zeros.
    int64_t inputs;
    const char *ahead;                // Meanwhile `stride` bytes are fetched from here in each turn,
    int64_t stride;                   // so that memory and arithmetic overlap.
} Panel;

INLINE void multiply_tile(Vec sums[][TILE_COLUMNS], const int groups, const int halved, const Vec *x, int64_t turns,
                          const char *const *w, int64_t at) {
    Vec rows[TILE_GROUPS];
    UNROLL for (int i = 0; i < groups; i++) {
        rows[i] = x[i * turns];
        KEEP_IN_REGISTER(rows[i]);
    }
    UNROLL for (int j = 0; j < TILE_COLUMNS; j++) {
        Quad quad;
        if (!halved) memcpy(&quad, w[j] + at, sizeof quad);
        Vec column = halved ? repeat_halves((const Half *)(w[j] + at), groups) : repeat(quad);
        KEEP_IN_REGISTER(column);
        UNROLL for (int i = 0; i < groups; i++) sums[i][j] = multiply_add(sums[i][j], rows[i], column);
    }
}

// `totals` has a vector for each group and each four columns, with a quad for each row.
INLINE void linear_tile(const Panel *panel, const int groups, const int halved, const Vec *x, Vec totals[][2]) {
    const int64_t whole = panel->inputs / DEPTH, turns = CEIL_DIV(panel->inputs, DEPTH), stride = panel->stride;
    const char *ahead = panel->ahead, *w[TILE_COLUMNS];
    UNROLL for (int j = 0; j < TILE_COLUMNS; j++) w[j] = panel->columns[j];
    Vec sums[TILE_GROUPS][TILE_COLUMNS];
    UNROLL for (int i = 0; i < groups; i++) UNROLL for (int j = 0; j < TILE_COLUMNS; j++) sums[i][j] = (Vec){0};

    const int64_t step = halved ? 4 * sizeof(Half) : sizeof(Quad);
    for (int64_t at = 0; at != whole * step; at += step, x++, ahead += stride) {
        PREFETCH(ahead);
        if (!halved && TILE_COLUMNS * sizeof(Quad) > CACHE_LINE) PREFETCH(ahead + CACHE_LINE);
        multiply_tile(sums, groups, halved, x, turns, w, at);
    }
    if (whole < turns) multiply_tile(sums, groups, halved, x, turns, panel->tails, 0);

    UNROLL for (int i = 0; i < groups; i++)
        UNROLL for (int j = 0; j < TILE_COLUMNS; j += 4) {
            const Vec low = add_pairs(sums[i][j], sums[i][j + 1]);
            totals[i][j / 4] = add_pairs(low, j + 2 < TILE_COLUMNS ? add_pairs(sums[i][j + 2], sums[i][j + 3]) : low);
        }
}

OUTLINE void any_tile(const Panel *panel, int64_t groups, int halved, const Vec *x, Vec totals[][2]) {
    UNROLL for (int known = 1; known <= TILE_GROUPS; known++) {
        if (groups != known) continue;
        if (DEPTH == 4 && halved) linear_tile(panel, known, 1, x, totals);
        else linear_tile(panel, known, 0, x, totals);
    }
}

// `at` counts outputs from `out` on. The columns are `apart` outputs apart.
INLINE void store_tile(const Linear *layer, const Vec totals[][2], void *out, int64_t at, int64_t rows, int64_t first,
                       const int columns, const int64_t apart, Mode mode) {
    const Element *bias = layer->bias;
    const int64_t outputs = layer->outputs;
    for (int64_t row = 0; row < rows; row++, at += outputs) {
        Element *target = (Element *)out + at;
        const float *sums = (const float *)totals[row / GROUP] + row % GROUP * 4;
        int j = 0;
        if (columns == TILE_COLUMNS && apart == 1) {
            Quad quad;
            memcpy(&quad, sums, sizeof quad);
            if (bias) quad += load_quad(bias + first);
            if (mode == ADD) quad += load_quad(target);
            if (mode == STORE_FLOATS) memcpy((float *)out + at, &quad, sizeof quad);
            else store_quad(target, quad);
            j = 4;
        }
        for (; j < MIN(columns, TILE_COLUMNS); j++) {
            float sum = sums[j / 4 * LANES + j % 4];
            if (bias) sum += widen(bias[first + j * apart]);
            if (mode == ADD) sum += widen(target[j * apart]);
            if (mode == STORE_FLOATS) ((float *)out)[at + j * apart] = sum;
            else target[j * apart] = narrow(sum);
        }
    }
}

// One panel of `out`'s columns, for `rows` rows from `top` on. `x` begins with those rows.
OUTLINE void linear_panel(const Linear *layer, const Vec *x, void *out, int64_t top, int64_t rows, int64_t index,
                          Mode mode) {
    const int64_t inputs = layer->inputs, turns = CEIL_DIV(inputs, DEPTH), rest = inputs % DEPTH;
    int64_t tiles = CEIL_DIV(rows, GROUP * TILE_GROUPS);
    const int copied = layer->halves && tiles <= COPY_TILES;
    const int64_t stored = copied ? sizeof(Half) : sizeof(Element), panel_bytes = TILE_COLUMNS * inputs * stored;
    // A Zen 3 core reads several distant runs of memory a quarter faster than one. So for a few rows
    // each column comes from another part of the matrix, and fetching ahead is left to the processor.
    // A Zen 5 core is a sixth slower that way, so it is not for processors with AVX-512.
    const int spread = LANES < 16 && rows * (int64_t)sizeof(float) <= FEW_ROWS * stored;
    const int64_t apart = spread ? CEIL_DIV(layer->outputs, TILE_COLUMNS) : 1, first = spread ? index : index * TILE_COLUMNS;
    const int64_t columns = MIN(TILE_COLUMNS, spread ? CEIL_DIV(layer->outputs - first, apart) : layer->outputs - first);
    const char *weights = (copied ? (const char *)layer->halves : (const char *)layer->weight) + first * inputs * stored;
    Panel panel = {.inputs = inputs, .ahead = weights};
    if (!spread) panel.ahead += panel_bytes, panel.stride = CEIL_DIV(panel_bytes, turns * tiles);

    const int narrow = DEPTH * stored < (int64_t)sizeof(Quad);
    const int widens = narrow && tiles >= WIDENING_TILES && inputs <= MAX_WIDENED_INPUTS;
    _Alignas(CACHE_LINE) float widened[widens ? columns * inputs : 1];
    if (widens) widen_many((const Half *)weights, columns * inputs, widened), weights = (const char *)widened;
    const int64_t size = widens ? (int64_t)sizeof(float) : stored;
    Quad tails[TILE_COLUMNS] = {0};
    for (int j = 0; j < TILE_COLUMNS; j++) {
        panel.columns[j] = weights + MIN(j, columns - 1) * apart * inputs * size;
        if (rest) panel.tails[j] = memcpy(tails + j, panel.columns[j] + (inputs - rest) * size, rest * size);
    }

    // The tiles are about equally high, since a low one cannot keep the processor busy.
    for (; tiles; tiles--, panel.ahead += panel.stride * turns) {
        const int64_t groups = CEIL_DIV(rows, GROUP) / tiles, height = MIN(rows, groups * GROUP);
        const int64_t at = top * layer->outputs + first;
        Vec totals[TILE_GROUPS][2];
        any_tile(&panel, groups, narrow && !widens, x, totals);
        if (columns == TILE_COLUMNS && !spread) store_tile(layer, totals, out, at, height, first, TILE_COLUMNS, 1, mode);
        else store_tile(layer, totals, out, at, height, first, columns, apart, mode);
        x += groups * turns, top += height, rows -= height;
    }
}

// How many rows to take through all the weights before the next ones.
static int64_t row_block(int64_t rows, int64_t inputs) {
    const int64_t row_bytes = CEIL_DIV(inputs, DEPTH) * sizeof(Quad), tile_rows = GROUP * TILE_GROUPS;
    return CEIL_DIV(rows, CEIL_DIV(rows, MAX(ROW_BLOCK_BYTES / row_bytes, 64)) * tile_rows) * tile_rows;
}

// How many of one thread's tasks have been taken. A product needs one per thread, set to zero.
typedef struct { _Alignas(CACHE_LINE) int64_t taken; } Share;

// A thread works through its own run of columns, then helps the others with theirs, because cores
// that are shared do not run equally fast. It does not wait for the other threads.
OUTLINE void linear(const Linear *layer, const Vec *x, void *out, int64_t rows, Mode mode, Share *shares) {
    const int64_t threads = omp_get_num_threads(), panels = CEIL_DIV(layer->outputs, TILE_COLUMNS);
    const int64_t turns = CEIL_DIV(layer->inputs, DEPTH), block = row_block(rows, layer->inputs);

    for (int64_t helped = 0; helped < MIN(threads, 1 + NEIGHBOURS); helped++) {
        const int64_t owner = (omp_get_thread_num() + helped) % threads;
        const int64_t from = panels * owner / threads, to = panels * (owner + 1) / threads;
        const int64_t runs = CEIL_DIV(to - from, TASK_PANELS), tasks = runs * CEIL_DIV(rows, block);
        for (int64_t task; (task = __atomic_fetch_add(&shares[owner].taken, 1, __ATOMIC_RELAXED)) < tasks;) {
            const int64_t top = task / runs * block, first = from + task % runs * TASK_PANELS;
            for (int64_t panel = first; panel < MIN(to, first + TASK_PANELS); panel++)
                linear_panel(layer, x + top / GROUP * turns, out, top, MIN(block, rows - top), panel, mode);
        }
    }
}
