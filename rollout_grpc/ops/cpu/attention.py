"""Attention that reads cache slots in place, and a shared prefix once."""

import ctypes

import torch

from rollout_grpc.ops.attention import AttentionBackend, AttentionOptions
from rollout_grpc.ops.batch import FlatBatch
from rollout_grpc.ops.cpu import abi
from rollout_grpc.ops.kv_cache import KVCache


class KernelAttention(AttentionBackend):
    def __init__(self, kernels: ctypes.CDLL) -> None:
        self.kernels = kernels
        self.scratch = torch.empty(0, dtype=torch.uint8)

    def prepare(self, batch: FlatBatch, cache: KVCache) -> None:
        super().prepare(batch, cache)
        self.threads = torch.get_num_threads()
        self._slot_offsets = batch.table_rows * cache.table.shape[1]
        arrays = (self._slot_offsets, batch.positions, batch.writes)
        self.layout = abi.Batch(
            batch.rows, batch.longest, cache.table.data_ptr(), *(a.ctypes.data for a in arrays)
        )
        scratch_bytes = self.threads * self.kernels.rollout_scratch_bytes(self.layout)
        if scratch_bytes > len(self.scratch):
            self.scratch = torch.empty(2 * scratch_bytes, dtype=torch.uint8)

    def __call__(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, options: AttentionOptions
    ) -> torch.Tensor:
        keys, values = self.next_layer()
        inputs = [states.to(keys.dtype).contiguous() for states in (query, key, value)]
        if options.sinks is not None:
            options = options._replace(sinks=options.sinks.to(keys.dtype).contiguous())
        out = keys.new_empty((*query.shape[:2], values.shape[2]))
        self.kernels.rollout_attention(
            describe_attention(keys, values, query.shape[1], options),
            self.layout,
            *(tensor.data_ptr() for tensor in (*inputs, out, self.scratch)),
            self.threads,
        )
        return out


def describe_attention(
    keys: torch.Tensor, values: torch.Tensor, heads: int, options: AttentionOptions
) -> abi.Attention:
    _, kv_heads, key_size = keys.shape
    addresses = keys.data_ptr(), values.data_ptr(), abi.address(options.sinks)
    sizes = heads, kv_heads, key_size, values.shape[2], options.window or 0
    return abi.Attention(*addresses, *sizes, options.scale, options.softcap or 0.0)
