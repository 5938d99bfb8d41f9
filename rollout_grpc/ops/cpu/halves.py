"""bfloat16 copies of float32 weights that have no more bits than that, as a frozen model's have.

A product of few rows waits for memory. With a copy it reads half as much, and gives the same bits.
"""

import ctypes
import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from rollout_grpc.core.machine import available_memory

_STEPS = 4
"""Copying is spread over so many steps, which meanwhile read the weights themselves."""
_MEMORY_SHARE = 0.125


class Halves:
    def __init__(self, kernels: ctypes.CDLL, weights: Sequence[torch.Tensor]) -> None:
        weights = [w for w in dict.fromkeys(weights) if w.dtype == torch.float32]
        self._values = sum(weight.numel() for weight in weights)
        affordable = 2 * self._values <= _MEMORY_SHARE * available_memory()
        self._kernels, self._weights = kernels, weights if affordable else []
        self._copies: dict[torch.Tensor, NDArray[np.uint16]] = {}
        self._due = list(self._weights)
        self.addresses: dict[torch.Tensor, int] = {}
        """Of the copies that may be read. It is another object whenever they change."""

    def forget(self) -> None:
        """The memory is kept for the next copies, since freeing it would hold up a commit."""
        self.addresses, self._due = {}, list(self._weights)

    def release(self) -> None:
        self.forget()
        self._copies.clear()

    def advance(self) -> None:
        """Call it before each step."""
        if not self._due:
            return
        room = math.ceil(self._values / _STEPS)
        while self._due and room > 0:
            weight = self._due.pop()
            copy = self._copies.pop(weight, None)
            if copy is None:  # numpy asks for huge pages, and torch does not.
                copy = np.empty(weight.numel(), np.uint16)
            addresses = weight.data_ptr(), copy.ctypes.data
            if self._kernels.rollout_halve(*addresses, len(copy), torch.get_num_threads()):
                self._copies[weight] = copy
                room -= len(copy)
        if not self._due:
            self.addresses = {weight: copy.ctypes.data for weight, copy in self._copies.items()}
