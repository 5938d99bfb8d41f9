"""The keys and values behind the scheduler's slots, and the table that says whose they are."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from rollout_grpc.ops.batch import FlatBatch

_CACHE_LINE = 64


class LayerShape(NamedTuple):
    kv_heads: int
    key_size: int
    value_size: int


class KVCache:
    """It is allocated whole. On a CPU it still costs memory only as its slots are first written."""

    def __init__(
        self, shapes: Sequence[LayerShape], capacity: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        self.layers = [
            (
                _untouched((capacity, shape.kv_heads, shape.key_size), dtype, device),
                _untouched((capacity, shape.kv_heads, shape.value_size), dtype, device),
            )
            for shape in shapes
        ]
        """Per attention layer, `[slots, kv_heads, size]` keys and values."""
        self.table = torch.zeros((1, 1), dtype=torch.int32, device=device)
        """The slot table: `[sequences, positions]`. A row means nothing past its sequence's end."""

    def reserve(self, rows: int, positions: int) -> None:
        """Moves the table if it is smaller than that."""
        height, width = self.table.shape
        if rows > height or positions > width:
            shape = max(height, _power_of_two(rows)), max(width, _power_of_two(positions))
            grown = self.table.new_zeros(shape)
            grown[:height, :width] = self.table
            self.table = grown

    def assign(self, batch: FlatBatch) -> None:
        """Enters the batch's new slots in the table."""
        self.reserve(int(batch.table_rows.max()) + 1, batch.longest)
        rows, positions, slots = batch.new_entries
        if self.table.is_cpu:  # It spares a step half a dozen of torch's operators.
            self.table.numpy()[rows, positions] = slots
            return
        places, values = batch.tensor(np.stack([rows * self.table.shape[1] + positions, slots]))
        self.table.view(-1).index_copy_(0, places, values.int())


def bytes_per_token(shapes: Sequence[LayerShape], dtype: torch.dtype) -> int:
    return sum(s.kv_heads * (s.key_size + s.value_size) for s in shapes) * dtype.itemsize


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


def _untouched(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    if device.type != "cpu":
        return torch.empty(shape, dtype=dtype, device=device)
    # numpy asks for huge pages, which scattered reads need, and torch does not.
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + _CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % _CACHE_LINE
    return torch.from_numpy(memory[start : start + size]).view(dtype).view(shape)
