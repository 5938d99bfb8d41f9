// The entry points. Each runs on torch's OpenMP threads; abi.py mirrors their arguments.
#include "decoder.h"
#include "experts.h"
#include "recurrent.h"

void rollout_scan(const Scan *s, int64_t threads) {
#pragma omp parallel num_threads(threads)
    scan(s);
}

int64_t rollout_scratch_bytes(const Batch *batch) { return scratch_bytes(batch); }

int64_t rollout_interleaved_bytes(int64_t rows, int64_t inputs) { return interleaved_bytes(rows, inputs); }

void rollout_linear(const Linear *layer, const Element *x, Vec *interleaved, void *out, int64_t rows, int64_t floats,
                    int64_t threads) {
    Share shares[threads];
    memset(shares, 0, sizeof shares);
#pragma omp parallel num_threads(threads)
    {
        interleave(x, rows, layer->inputs, interleaved);
        linear(layer, interleaved, out, rows, floats ? STORE_FLOATS : STORE, shares);
    }
}

// `inputs` is the most that one of the experts' products has.
int64_t rollout_routing_bytes(const Routing *routing, int64_t inputs) { return routing_bytes(routing, inputs); }

// It fills in `routing`, and gives a sorted row of gates and ups for each choice that it holds.
void rollout_experts_up(const Linear *layer, Routing *routing, const Element *x, Element *out, int64_t threads) {
    sort_by_expert(routing);
#pragma omp parallel num_threads(threads)
    grouped_linear(layer, routing, x, layer->inputs, 0, out);
}

// With a `kind` of MLP, `x` holds the gates and ups, and is overwritten. With -1 it is gated already.
void rollout_experts_down(const Linear *layer, const Routing *routing, int64_t kind, Element *x, Element *results,
                          Element *out, int64_t threads) {
    const int64_t inner = layer->inputs, stride = kind < 0 ? inner : 2 * inner;
#pragma omp parallel num_threads(threads)
    {
        if (kind >= 0) {
#pragma omp for
            for (int64_t r = 0; r < routing->held; r++) gate(kind, x + r * stride, x + r * stride + inner, inner);
        }
        grouped_linear(layer, routing, x, stride, 1, results);
        combine(routing, results, layer->outputs, out);
    }
}

void rollout_adapt(const Adapters *adapters, const Linear *layer, const Element *x, Element *out, int64_t threads) {
#pragma omp parallel num_threads(threads) if (adapters->count > 1)
    adapt(adapters, layer, 1, x, &out);
}

void rollout_norm(const Norm *norm, const Element *x, Element *out, int64_t rows, int64_t threads) {
#pragma omp parallel for num_threads(threads) if (rows * norm->size > 1 << 15)
    for (int64_t r = 0; r < rows; r++) normalise(norm, x + r * norm->size, out + r * norm->size, norm->size, 0);
}

// Copies float32 values as bfloat16. It returns 0, and soon, if that would change one.
int64_t rollout_halve(const uint32_t *values, Half *halves, int64_t count, int64_t threads) {
    const int64_t piece = 1 << 14;
    for (int64_t i = 0; i < MIN(count, 256); i++)  // Trained weights fail here, and touch no memory.
        if (values[i] & 0xffff) return 0;
    int64_t exact = 1;
#pragma omp parallel for num_threads(threads) reduction(& : exact)
    for (int64_t start = 0; start < count; start += piece) {
        uint32_t bits = 0;
        if (exact)
            for (int64_t i = start, stop = MIN(count, start + piece); i < stop; i++) bits |= values[i], halves[i] = values[i] >> 16;
        exact &= !(bits & 0xffff);
    }
    return exact;
}

void rollout_attention(const Attention *a, const Batch *batch, const Element *query, const Element *keys,
                       const Element *values, Element *out, char *scratch, int64_t threads) {
#pragma omp parallel num_threads(threads)
    {
#pragma omp for
        for (int64_t row = 0; row < batch->rows; row++) remember(a, batch, row, keys, values);
        attend(a, batch, query, out, scratch);
    }
}

static int64_t buffer_bytes(int64_t rows, int64_t widest) {
    return CEIL_DIV(rows * widest * (int64_t)sizeof(Element), CACHE_LINE) * CACHE_LINE;
}

// `widest` is the most inputs or outputs that a product of the blocks has.
int64_t rollout_activation_bytes(int64_t rows, int64_t widest) {
    return BUFFERS * buffer_bytes(rows, widest) + interleaved_bytes(rows, widest);
}

// `tables` has an entry for each block of attention. Without one, `batch` and `scratch` go unread.
void rollout_blocks(const Block *blocks, int64_t count, const Tables *tables, const Batch *batch, char *scratch,
                    const Adapters *adapters, Element *hidden, char *room, int64_t rows, int64_t widest,
                    int64_t threads) {
    Element *buffers[BUFFERS];
    for (int i = 0; i < BUFFERS; i++, room += buffer_bytes(rows, widest)) buffers[i] = (Element *)room;
    const Activations x = {rows, hidden, buffers[0], {buffers[1], buffers[2], buffers[3]}, buffers[4], (Vec *)room};
    // Blocks use the two sets in turn, so that one can be cleared while the other is in use.
    Share shares[2][PRODUCTS * threads];
    memset(shares[0], 0, sizeof shares[0]);
#pragma omp parallel num_threads(threads) firstprivate(tables)
    for (int64_t i = 0; i < count; i++) {
        if (omp_get_thread_num() == 0) memset(shares[(i + 1) % 2], 0, sizeof shares[0]);
        run_block(blocks + i, tables, batch, adapters, &x, scratch, shares[i % 2]);
        tables += blocks[i].kind == ATTENTION;
    }
}
