"""The recurrent step as a C kernel, which updates the states where they lie."""

import ctypes

import torch

from rollout_grpc.ops.cpu import abi
from rollout_grpc.ops.recurrence import Recurrence, ScanInputs


class KernelRecurrence(Recurrence):
    summary = "C recurrence"

    def __init__(self, kernels: ctypes.CDLL) -> None:
        super().__init__()
        self._kernels = kernels

    def _scan(self, pool: torch.Tensor, inputs: ScanInputs) -> torch.Tensor:
        batch, out = self._batch, inputs.value.new_empty(inputs.value.shape)
        dense = [None if part is None else part.contiguous() for part in inputs]
        by_span = batch.first_rows, batch.counts, self._sources, self._targets
        _, heads, key_size, value_size = pool.shape
        sizes = len(batch.spans), heads, inputs.key.shape[1], key_size, value_size
        addresses = [*map(abi.address, (pool, *dense, out)), *(a.ctypes.data for a in by_span)]
        self._kernels.rollout_scan(abi.Scan(*addresses, *sizes), torch.get_num_threads())
        return out
