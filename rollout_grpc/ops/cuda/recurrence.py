"""Short convolutions and linear attention as Triton kernels, which update the states in place.

A program takes some channels or columns of one span through all of its tokens. Those do not mix, so
no two programs write the same value, and a span's result does not depend on its batch.
"""

import torch
import triton
import triton.language as tl

from rollout_grpc.ops.batch import FlatBatch
from rollout_grpc.ops.recurrence import Recurrence, ScanInputs
from rollout_grpc.scheduling.plan import EMPTY_STATE

CONVOLUTION_ROWS, _CHANNELS = 8, 256
# Of a head's state, which a program holds in its registers.
_STATE_ELEMENTS = 4096


class TritonRecurrence(Recurrence):
    summary = "Triton recurrence"

    def prepare(self, batch: FlatBatch) -> None:
        self.prepare_spans(batch.tensor(self.describe(batch)))

    def prepare_spans(self, spans: torch.Tensor) -> None:
        """Begins a step from a description on the device, so that a graph can hold all of it.

        A span that ends in the empty state changes none, as padding must not.
        """
        self._spans, self._call = spans, 0

    def _convolve(
        self, pool: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
    ) -> torch.Tensor:
        out, (channels, taps) = x.new_empty(x.shape), weight.shape
        x = x if x.stride(1) == 1 else x.contiguous()
        _convolve[self._spans.shape[1], triton.cdiv(channels, _CHANNELS)](
            *(pool, x, weight.contiguous(), bias, out, self._spans, x.stride(0), EMPTY_STATE),
            *(channels, taps, triton.next_power_of_2(taps), CONVOLUTION_ROWS, _CHANNELS),
        )
        return out

    def _scan(self, pool: torch.Tensor, inputs: ScanInputs) -> torch.Tensor:
        out, (_, heads, key_size, value_size) = pool.new_empty(inputs.value.shape), pool.shape
        keys = triton.next_power_of_2(key_size)
        columns = min(triton.next_power_of_2(value_size), max(1, _STATE_ELEMENTS // keys))
        dense = [None if part is None else part.contiguous() for part in inputs]
        _scan[self._spans.shape[1], heads, triton.cdiv(value_size, columns)](
            *(pool, *dense, out, self._spans, EMPTY_STATE),
            *(heads, inputs.key.shape[1], key_size, value_size, keys, columns),
        )
        return out


@triton.jit
def _span(spans: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """This program's column of `Recurrence.describe`."""
    own, count = spans + tl.program_id(0), tl.num_programs(0)
    return tl.load(own), tl.load(own + count), tl.load(own + 2 * count), tl.load(own + 3 * count)


@triton.jit
def _input_at(
    offset: tl.tensor,
    own: tl.tensor,
    row_stride: tl.tensor,
    earlier: tl.tensor,
    wanted: tl.tensor,
    SIZE: tl.constexpr,
) -> tl.tensor:
    """A span's inputs. Those at a negative offset came before it, and are in its state."""
    new = tl.load(own + offset * row_stride, wanted & (offset >= 0), other=0.0)
    old = tl.load(earlier + offset * SIZE, wanted & (offset < 0), other=0.0)
    return tl.where(offset >= 0, new.to(tl.float32), old.to(tl.float32))


@triton.jit
def _convolve(
    states: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    spans: tl.tensor,
    row_stride: tl.tensor,
    EMPTY: tl.constexpr,
    SIZE: tl.constexpr,
    TAPS: tl.constexpr,
    KEPT_ROWS: tl.constexpr,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    first, count, source, target = _span(spans)
    channel = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    real = channel < SIZE
    own, earlier = x + first * row_stride + channel, states + (source + 1) * (TAPS - 1) * SIZE
    earlier += channel
    for start in range(0, count, ROWS):
        offset = start + tl.arange(0, ROWS)[:, None]
        wanted = real & (offset < count)
        total = tl.zeros((ROWS, CHANNELS), tl.float32)
        if bias is not None:
            total += tl.load(bias + channel, real, other=0.0).to(tl.float32)
        for back in tl.static_range(TAPS):
            factor = tl.load(weight + channel * TAPS + (TAPS - 1 - back), real, other=0.0)
            seen = _input_at(offset - back, own, row_stride, earlier, wanted, SIZE)
            total += seen * factor.to(tl.float32)
        tl.store(out + (first + offset) * SIZE + channel, total, wanted)

    row = tl.arange(0, KEPT_ROWS)[:, None]
    kept = real & (row < TAPS - 1) & (target != EMPTY)
    last = _input_at(count - (TAPS - 1) + row, own, row_stride, earlier, kept, SIZE)
    tl.debug_barrier()  # The state moves up in place, so every thread must have read it.
    tl.store(states + (target * (TAPS - 1) + row) * SIZE + channel, last, kept)


@triton.jit
def _scan(
    states: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    decays: tl.tensor,
    betas: tl.tensor,
    out: tl.tensor,
    spans: tl.tensor,
    EMPTY: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    KEYS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    first, count, source, target = _span(spans)
    head, line = tl.program_id(1), tl.arange(0, KEYS)[:, None]
    column = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    in_key, in_value = line < KEY_SIZE, column < VALUE_SIZE
    tile = states + (head * KEY_SIZE + line) * VALUE_SIZE + column
    state = tl.load(tile + source * (HEADS * KEY_SIZE * VALUE_SIZE), in_key & in_value, other=0.0)
    for offset in range(count):
        at = (first + offset) * HEADS + head
        key_at = at // (HEADS // KEY_HEADS) * KEY_SIZE + line
        query = tl.load(queries + key_at, in_key, other=0.0)
        key = tl.load(keys + key_at, in_key, other=0.0)
        value = tl.load(values + at * VALUE_SIZE + column, in_value, other=0.0)
        state *= tl.load(decays + at)
        if betas is not None:
            value = (value - tl.sum(state * key, 0)[None, :]) * tl.load(betas + at)
        state += key * value
        tl.store(out + at * VALUE_SIZE + column, tl.sum(state * query, 0)[None, :], in_value)
    tl.debug_barrier()  # In a small tile, several threads have read the same value.
    kept = in_key & in_value & (target != EMPTY)
    tl.store(tile + target * (HEADS * KEY_SIZE * VALUE_SIZE), state, kept)
