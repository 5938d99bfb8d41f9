"""Describes a step's adapters to the kernels."""

import ctypes
from collections.abc import Mapping
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch

from rollout_grpc.model.lora import Lora
from rollout_grpc.ops.cpu import abi


class _Table(NamedTuple):
    factors: object
    address: int
    tensors: list[torch.Tensor]
    """What `factors` points to."""
    rest: Lora | None
    """The part that is for other modules than the kernels' own."""


class AdapterTables:
    """Each adapter's factors by module number, for as long as the adapter lives."""

    def __init__(self, numbers: Mapping[str, int]) -> None:
        self._numbers = numbers
        self._tables: WeakKeyDictionary[Lora, _Table] = WeakKeyDictionary()

    def __getitem__(self, lora: Lora) -> _Table:
        if lora not in self._tables:
            factors, tensors = (abi.Factors * len(self._numbers))(), []
            for name in lora.factors.keys() & self._numbers.keys():
                a, b, scale, _ = lora.factors[name]
                a, b = a.contiguous(), b.T.contiguous()
                tensors += [a, b]
                factors[self._numbers[name]] = abi.Factors(
                    a.data_ptr(), b.data_ptr(), *b.shape, scale
                )
            rest = {name: f for name, f in lora.factors.items() if name not in self._numbers}
            address = ctypes.addressof(factors)
            self._tables[lora] = _Table(factors, address, tensors, Lora(rest) if rest else None)
        return self._tables[lora]


class StepAdapters:
    """The arguments are those of `Operators.adapted`."""

    def __init__(
        self,
        tables: AdapterTables,
        rows: Mapping[Lora, torch.Tensor | slice],
        row_count: int | None,
    ) -> None:
        self._tables, self._rows, self.row_count = tables, rows, row_count
        self._described: dict[int, tuple[abi.Adapters, object]] = {}

    def adapts(self, name: str) -> bool:
        return any(name in lora.factors for lora in self._rows)

    def describe(self, rows: int) -> abi.Adapters:
        """For a module that sees so many rows."""
        if rows not in self._described:
            parts = []
            for lora, chosen in self._rows.items():
                own = np.arange(rows)[chosen if isinstance(chosen, slice) else chosen.numpy()]
                padded = np.append(own, own[-1:].repeat(-len(own) % abi.LORA_ROWS))
                members = padded.reshape(-1, abi.LORA_ROWS)
                parts.append(
                    np.hstack([np.full((len(members), 1), self._tables[lora].address), members])
                )
            tiles = np.concatenate(parts, dtype=np.int64)
            self._described[rows] = abi.Adapters(tiles.ctypes.data, len(tiles)), tiles
        return self._described[rows][0]
