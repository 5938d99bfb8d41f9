// The entry points. Each runs on torch's OpenMP threads; abi.py mirrors their arguments.
#include "decoder.h"
#include "recurrent.h"

void rollout_scan(const Scan *s, int64_t threads) {
#pragma omp parallel num_threads(threads)
    scan(s);
}

int64_t rollout_scratch_bytes(const Batch *batch) { return scratch_bytes(batch); }

int64_t rollout_interleaved_bytes(int64_t rows, int64_t inputs) { return interleaved_bytes(rows, inputs); }

void rollout_linear(const Linear *layer, const Element *x, Vec *interleaved, Element *out, int64_t rows,
                    int64_t threads) {
    Share shares[threads];
    memset(shares, 0, sizeof shares);
#pragma omp parallel num_threads(threads)
    {
        interleave(x, rows, layer->inputs, interleaved);
        linear(layer, interleaved, out, rows, 0, shares);
    }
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

void rollout_decoders(const Decoder *layers, int64_t count, const Batch *batch, const Activations *x, char *scratch,
                      int64_t threads) {
    // Layers use the two sets in turn, so that one can be cleared while the other is in use.
    Share shares[2][PRODUCTS * threads];
    memset(shares[0], 0, sizeof shares[0]);
#pragma omp parallel num_threads(threads)
    for (int64_t i = 0; i < count; i++) {
        if (omp_get_thread_num() == 0) memset(shares[(i + 1) % 2], 0, sizeof shares[0]);
        decode(layers + i, batch, x, scratch, shares[i % 2]);
    }
}
