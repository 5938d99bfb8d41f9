"""Attention that reads cache slots in place on a GPU, and a group's shared prompt once."""

from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from triton import cdiv, next_power_of_2

from rollout_grpc.ops.attention import AttentionBackend, AttentionOptions
from rollout_grpc.ops.batch import FlatBatch, Integers
from rollout_grpc.ops.cuda import attention_kernels as kernels
from rollout_grpc.ops.kv_cache import KVCache

SPLIT = 256
"""A decoding sequence's context is cut at the multiples of this, whatever else is in the batch."""
SHARERS = 8
"""So many sequences read a shared split together, unless that would be too many heads."""
# Several for each multiprocessor. The number is fixed, since a graph's launches cannot change.
_DECODE_PROGRAMS = 2048
_BLOCK_ELEMENTS = 4096


class Tiling(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int = 3
    registers: int = 255
    """For each thread. Left to itself, the assembler spills a few to fit one more program."""


class Decodes(NamedTuple):
    """The spans of one token, on the device. Those that share a prefix are neighbours."""

    rows: torch.Tensor
    positions: torch.Tensor
    """-1 for padding."""
    table_rows: torch.Tensor
    shared: torch.Tensor
    """How many whole splits the sequence has in common with the others of its run."""
    places: torch.Tensor
    """Its place in that run."""
    run_lengths: torch.Tensor
    earliest: torch.Tensor
    """The lowest position in that run."""

    @staticmethod
    def describe(batch: FlatBatch) -> Integers:
        """`[fields, sequences]`"""
        singles = np.flatnonzero(batch.counts == 1)
        rows = batch.first_rows[singles]
        prefixes = groupby(batch.spans[index].prefix for index in singles.tolist())
        runs = np.array([(p.length // SPLIT, len(list(run))) for p, run in prefixes], np.int64)
        shared, lengths = runs.reshape(-1, 2).T
        starts, positions = lengths.cumsum() - lengths, batch.positions[rows]
        places = np.arange(len(rows)) - starts.repeat(lengths)
        earliest = np.minimum.reduceat(positions, starts)
        by_run = [column.repeat(lengths) for column in (shared, lengths, earliest)]
        return np.stack([rows, positions, batch.table_rows[rows], by_run[0], places, *by_run[1:]])

    def divide(self, window: int, together: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Gives the shared splits to the first of every `together` sequences of a run.

        Returns for how many each computes them, and the running total of the splits computed.
        """
        leads = self.places % together == 0
        first = torch.where(leads, 0, self.shared)
        if window:
            oldest = torch.where(leads & (self.shared > 0), self.earliest, self.positions)
            first = first.maximum((oldest + 1 - window) // SPLIT)
        ends = (self.positions // SPLIT + 1 - first).clamp(min=0).cumsum(0)
        return (self.run_lengths - self.places).clamp(max=together), ends


class TritonAttention(AttentionBackend):
    decodes_drafts = True

    def __init__(self, capability: tuple[int, int]) -> None:
        # These cards multiply straight from shared memory, which leaves registers for more keys.
        self._prefill_keys = 64 if capability[0] in (9, 10) else 32

    def tiling(self, dtype: torch.dtype, size: int, group: int, *, decoding: bool) -> Tiling:
        """Tiles for heads of that size that need no spills, and at most 99 KiB of shared memory."""
        if dtype == torch.float32:  # Exact products do not run on tensor cores.
            tiles = Tiling(16, 16, 4 if size <= 64 else 8, stages=2)
        elif size > 128:
            tiles = Tiling(32, 32, 8)
        elif not decoding:
            tiles = Tiling(128, self._prefill_keys, 8)
        elif group * SHARERS <= 16:
            tiles = Tiling(16, 64, 4, registers=168)  # So three programs fit on a multiprocessor.
        else:
            tiles = Tiling(32, 64, 4)
        return tiles._replace(queries=max(tiles.queries, next_power_of_2(group)))

    def prepare(self, batch: FlatBatch, cache: KVCache) -> None:
        decodes = Decodes.describe(batch)
        uploaded = batch.tensor(np.concatenate([batch.writes, decodes.ravel()]))
        writes, fields = uploaded[: batch.rows], uploaded[batch.rows :].view(decodes.shape)
        self.prepare_decodes(cache, writes, Decodes(*fields), int(decodes[1].max(initial=0)) + 1)
        self.batch = batch

    def prepare_decodes(
        self, cache: KVCache, writes: torch.Tensor, decodes: Decodes, longest: int
    ) -> None:
        """Begins a step from what is on the device alone, so that a graph can hold all of it."""
        self._layers, self._table = iter(cache.layers), cache.table
        self._writes, self._decodes, self._splits = writes, decodes, cdiv(longest, SPLIT)
        self._divisions: dict[tuple[int, int], tuple[torch.Tensor, torch.Tensor]] = {}
        self._tiles: dict[int, torch.Tensor] = {}

    def finish(self) -> None:
        super().finish()
        del self._table, self._writes, self._decodes, self._divisions, self._tiles

    def __call__(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, options: AttentionOptions
    ) -> torch.Tensor:
        keys, values = self.next_layer()
        query, key, value = (_dense_heads(x.to(keys.dtype)) for x in (query, key, value))
        if options.sinks is not None:
            options = options._replace(sinks=options.sinks.contiguous())
        self._write(key, value, keys, values)
        out = keys.new_empty((*query.shape[:2], values.shape[2]))
        if len(self._decodes.rows):
            self._merge(*self._decode(query, keys, values, options), options, out)
        if len(self._decodes.rows) < len(query):
            self._prefill(query, keys, values, options, out)
        return out

    def _write(
        self, key: torch.Tensor, value: torch.Tensor, keys: torch.Tensor, values: torch.Tensor
    ) -> None:
        rows, kv_heads, key_size = key.shape
        block = max(1, _BLOCK_ELEMENTS // 2 // next_power_of_2(max(key_size, value.shape[2])))
        kernels.write_cache[(cdiv(rows * kv_heads, block),)](
            *(key, value, keys, values, self._writes, rows),
            *(*key.stride()[:2], *value.stride()[:2]),
            *(kv_heads, key_size, value.shape[2], block),
        )

    def _prefill(
        self,
        query: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        options: AttentionOptions,
        out: torch.Tensor,
    ) -> None:
        group = query.shape[1] // keys.shape[1]
        sizes = self.tiling(keys.dtype, max(keys.shape[2], values.shape[2]), group, decoding=False)
        if (tokens := sizes.queries // group) not in self._tiles:
            self._tiles[tokens] = self.batch.tensor(_prefill_tiles(self.batch, tokens))
        tiles = self._tiles[tokens]
        kernels.prefill[(len(tiles) * keys.shape[1],)](
            *(query, keys, values, options.sinks, out, self._table, tiles, self._table.shape[1]),
            **_layer_arguments(query, keys, values, options, sizes),
        )

    def _decode(
        self,
        query: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        options: AttentionOptions,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """For each sequence, split and head: its result, and the log of its sum of weights."""
        decodes, heads, kv_heads = self._decodes, query.shape[1], keys.shape[1]
        sizes = self.tiling(
            keys.dtype, max(keys.shape[2], values.shape[2]), heads // kv_heads, decoding=True
        )
        kind = options.window or 0, min(SHARERS, sizes.queries * kv_heads // heads)
        if kind not in self._divisions:
            self._divisions[kind] = decodes.divide(*kind)
        count, splits = len(decodes.rows), self._splits
        partials = values.new_empty((count, splits, heads, values.shape[2]), dtype=torch.float32)
        log_totals = partials.new_empty(partials.shape[:3])
        kernels.decode[(min(count * splits * kv_heads, _DECODE_PROGRAMS),)](
            *(query, keys, values, partials, log_totals, self._table),
            *(decodes.rows, decodes.positions, decodes.table_rows, decodes.shared),
            *(*self._divisions[kind], count, splits, self._table.shape[1]),
            **_layer_arguments(query, keys, values, options, sizes),
            SPLIT=SPLIT,
        )
        return partials, log_totals

    def _merge(
        self,
        partials: torch.Tensor,
        log_totals: torch.Tensor,
        options: AttentionOptions,
        out: torch.Tensor,
    ) -> None:
        count, splits, heads, size = partials.shape
        split_block = 8
        room = max(1, _BLOCK_ELEMENTS // split_block // next_power_of_2(size))
        head_block = min(room, next_power_of_2(heads))
        kernels.merge[count, cdiv(heads, head_block)](
            *(partials, log_totals, options.sinks, out),
            *(self._decodes.rows, self._decodes.positions, splits),
            *(heads, size, options.window or 0, SPLIT, head_block, split_block),
        )


def _layer_arguments(
    query: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    options: AttentionOptions,
    sizes: Tiling,
) -> dict[str, float]:
    return {
        "row_stride": query.stride(0),
        "head_stride": query.stride(1),
        "scale": float(options.scale),
        "GROUP": query.shape[1] // keys.shape[1],
        "KV_HEADS": keys.shape[1],
        "KEY_SIZE": keys.shape[2],
        "VALUE_SIZE": values.shape[2],
        "WINDOW": options.window or 0,
        "SOFTCAP": float(options.softcap or 0),
        "QUERIES": sizes.queries,
        "KEYS": sizes.keys,
        "num_warps": sizes.warps,
        "num_stages": sizes.stages,
        "maxnreg": sizes.registers,
    }


def _prefill_tiles(batch: FlatBatch, tokens: int) -> Integers:
    """Cuts the spans of several tokens. Late positions come first, since they take the longest."""
    counts = batch.counts.repeat(batch.counts)
    offsets = np.arange(batch.rows) - batch.first_rows.repeat(batch.counts)
    rows = np.flatnonzero((offsets % tokens == 0) & (counts > 1))
    rows = rows[np.argsort(-batch.positions[rows])]
    lengths = np.minimum(counts[rows] - offsets[rows], tokens)
    return np.stack([rows, lengths, batch.positions[rows], batch.table_rows[rows]], axis=1)


def _dense_heads(states: torch.Tensor) -> torch.Tensor:
    return states if states.stride(2) == 1 else states.contiguous()
