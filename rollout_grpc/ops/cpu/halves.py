"""bfloat16 copies of float32 weights that have no more bits than that, as a frozen model's have.

A product of few rows waits for memory. With a copy it reads half as much, and gives the same bits.
"""

import ctypes
import math
from collections.abc import Sequence
from itertools import accumulate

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
        *starts, self._values = accumulate((weight.numel() for weight in weights), initial=0)
        affordable = 2 * self._values <= _MEMORY_SHARE * available_memory()
        self._kernels = kernels
        self._places = list(zip(weights, starts, strict=True)) if affordable else []
        self._memory: NDArray[np.uint16] | None = None
        self.forget()

    def forget(self) -> None:
        """The memory is kept for the next copies, since freeing it would hold up a commit."""
        self.addresses: dict[torch.Tensor, int] = {}
        """Of the copies that may be read. It is another object whenever they change."""
        self._made: dict[torch.Tensor, int] = {}
        self._due = list(self._places)

    def release(self) -> None:
        self.forget()
        self._memory = None

    def advance(self) -> None:
        """Call it before each step."""
        if not self._due:
            return
        if self._memory is None:  # numpy asks for huge pages. They cost nothing until written.
            self._memory = np.empty(self._values, np.uint16)
        room, threads = math.ceil(self._values / _STEPS), torch.get_num_threads()
        while self._due and room > 0:
            weight, start = self._due.pop()
            address = self._memory[start:].ctypes.data
            if self._kernels.rollout_halve(weight.data_ptr(), address, weight.numel(), threads):
                self._made[weight] = address
                room -= weight.numel()
        if not self._due:
            self.addresses = self._made
            self._memory = self._memory if self._made else None
