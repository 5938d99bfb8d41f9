"""The keys and values behind the scheduler's slots."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

_CACHE_LINE = 64


class LayerShape(NamedTuple):
    kv_heads: int
    key_size: int
    value_size: int


class KVCache:
    """Per attention layer, `[slots, kv_heads, size]` keys and values.

    It costs memory only as slots are used: a CPU backs pages when they are first written, and on
    other devices the tensors double as needed.
    """

    def __init__(
        self, shapes: Sequence[LayerShape], capacity: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        self._capacity = capacity
        self._size = capacity if device.type == "cpu" else min(capacity, 4096)
        self.layers = [
            (
                _untouched((self._size, shape.kv_heads, shape.key_size), dtype, device),
                _untouched((self._size, shape.kv_heads, shape.value_size), dtype, device),
            )
            for shape in shapes
        ]

    def reserve(self, slots: int) -> None:
        if slots <= self._size:
            return
        size = min(self._capacity, max(slots, 2 * self._size))
        for index, (keys, values) in enumerate(self.layers):
            self.layers[index] = _grown(keys, size), _grown(values, size)
        self._size = size


def bytes_per_token(shapes: Sequence[LayerShape], dtype: torch.dtype) -> int:
    return sum(s.kv_heads * (s.key_size + s.value_size) for s in shapes) * dtype.itemsize


def _untouched(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    if device.type != "cpu":
        return torch.empty(shape, dtype=dtype, device=device)
    # numpy asks for huge pages, which scattered reads need, and torch does not.
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + _CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % _CACHE_LINE
    return torch.from_numpy(memory[start : start + size]).view(dtype).view(shape)


def _grown(tensor: torch.Tensor, size: int) -> torch.Tensor:
    grown = tensor.new_empty((size, *tensor.shape[1:]))
    grown[: len(tensor)] = tensor
    return grown
