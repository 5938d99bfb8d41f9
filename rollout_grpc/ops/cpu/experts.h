// A block of experts. Each row's choices are sorted by expert, so that an expert's weights are read once.
#pragma once
#include "decoder.h"

typedef struct { int64_t expert, top, rows, group; } Run;  // `group` is its first among the interleaved ones.

typedef struct {
    int64_t rows, per_row, experts;
    const int64_t *chosen;      // [rows][per_row]. Those beyond `experts` are left out.
    const float *shares;        // Likewise: how much each counts.
    char *room;                 // Of routing_bytes(). It holds the rest.
    int64_t count, held;        // Of the runs, and of the choices in them.
    Run *runs;
    int64_t *places, *sources;  // Each choice's sorted row, or -1. Each sorted row's row.
    Vec *interleaved;
} Routing;

static int64_t tables_bytes(const Routing *r) {
    return CEIL_DIV(r->experts * sizeof(Run) + 2 * r->rows * r->per_row * sizeof(int64_t), CACHE_LINE) * CACHE_LINE;
}

// Each expert's last group of rows may have gaps.
static int64_t routing_bytes(const Routing *r, int64_t inputs) {
    const int64_t choices = r->rows * r->per_row;
    return tables_bytes(r) + interleaved_bytes(choices + (GROUP - 1) * MIN(r->experts, choices), inputs);
}

static void sort_by_expert(Routing *r) {
    const int64_t choices = r->rows * r->per_row;
    r->runs = (Run *)r->room, r->interleaved = (Vec *)(r->room + tables_bytes(r));
    r->places = (int64_t *)(r->runs + r->experts), r->sources = r->places + choices;
    int64_t next[r->experts];
    memset(next, 0, sizeof next);
    for (int64_t i = 0; i < choices; i++)
        if ((uint64_t)r->chosen[i] < (uint64_t)r->experts) next[r->chosen[i]]++;
    r->count = r->held = 0;
    for (int64_t expert = 0, group = 0; expert < r->experts; expert++) {
        const int64_t rows = next[expert];
        if (rows) r->runs[r->count++] = (Run){expert, r->held, rows, group};
        next[expert] = r->held, r->held += rows, group += CEIL_DIV(rows, GROUP);
    }
    for (int64_t i = 0; i < choices; i++) {
        r->places[i] = (uint64_t)r->chosen[i] < (uint64_t)r->experts ? next[r->chosen[i]]++ : -1;
        if (r->places[i] >= 0) r->sources[r->places[i]] = i / r->per_row;
    }
}

// Run by every thread. `layer` is the first expert's, and the others' follow it in memory.
// The rows of `x` are `stride` apart. Those of `out` are sorted, and so are those of `x` if it is `sorted`.
static void grouped_linear(const Linear *layer, const Routing *r, const Element *x, int64_t stride, int sorted, Element *out) {
    const int64_t inputs = layer->inputs, turns = CEIL_DIV(inputs, DEPTH);
#pragma omp for schedule(dynamic)
    for (const Run *run = r->runs; run < r->runs + r->count; run++)
        for (int64_t row = 0; row < run->rows; row += GROUP) {
            const Element *members[GROUP];
            for (int i = 0; i < GROUP; i++) {
                const int64_t place = run->top + MIN(row + i, run->rows - 1);
                members[i] = x + (sorted ? place : r->sources[place]) * stride;
            }
            interleave_group(members, inputs, r->interleaved + (run->group + row / GROUP) * turns);
        }
    // Long stretches of weights stream best, so experts are split only to keep all threads busy.
    const int64_t panels = CEIL_DIV(layer->outputs, TILE_COLUMNS), parts = CEIL_DIV(16 * omp_get_num_threads(), MAX(1, r->count));
#pragma omp for schedule(dynamic)
    for (int64_t task = 0; task < r->count * parts; task++) {
        const Run run = r->runs[task / parts];
        const int64_t part = task % parts, block = row_block(run.rows, inputs);
        Linear expert = *layer;
        expert.weight += run.expert * layer->outputs * inputs;
        if (expert.halves) expert.halves += run.expert * layer->outputs * inputs;
        if (expert.bias) expert.bias += run.expert * layer->outputs;
        for (int64_t row = 0; row < run.rows; row += block)
            for (int64_t panel = panels * part / parts; panel < panels * (part + 1) / parts; panel++)
                linear_panel(&expert, r->interleaved + (run.group + row / GROUP) * turns, out, run.top + row,
                             MIN(block, run.rows - row), panel, STORE);
    }
}

// Run by every thread. Each row of `out` adds up its sorted `results`, by their shares.
static void combine(const Routing *r, const Element *results, int64_t width, Element *out) {
#pragma omp for
    for (int64_t row = 0; row < r->rows; row++)
        for (int64_t d = 0; d < width; d += LANES) {
            Vec sum = {0};
            for (int64_t i = row * r->per_row; i < (row + 1) * r->per_row; i++)
                if (r->places[i] >= 0) sum += r->shares[i] * load(results + r->places[i] * width + d, width - d);
            store(out + row * width + d, sum, width - d);
        }
}
