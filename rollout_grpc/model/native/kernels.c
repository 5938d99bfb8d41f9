// The entry points. Each runs on torch's OpenMP threads; abi.py mirrors their arguments.
#include "decoder.h"

int64_t rollout_scratch_bytes(const Batch *batch) { return scratch_bytes(batch); }

void rollout_linear(const Linear *layer, const Element *x, Element *out, int64_t rows, int64_t threads) {
#pragma omp parallel num_threads(threads)
    linear(layer, x, out, rows, 0);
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

void rollout_decoder(const Decoder *layer, const Batch *batch, const Activations *x, char *scratch, int64_t threads) {
#pragma omp parallel num_threads(threads)
    decode(layer, batch, x, scratch);
}
