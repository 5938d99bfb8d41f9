"""Attention from torch's public operators, for any device."""

from collections import defaultdict

import numpy as np
import torch
from torch.nn import functional

from rollout_grpc.ops.attention import AttentionBackend, AttentionOptions
from rollout_grpc.ops.batch import FlatBatch
from rollout_grpc.ops.kv_cache import KVCache

_MAX_GATHERED_SLOTS = 1 << 16


class _Block:
    """Spans with equally many tokens, padded to one context length."""

    def __init__(self, batch: FlatBatch, table: torch.Tensor, members: list[int]) -> None:
        rows = batch.first_rows[members][:, None] + np.arange(int(batch.counts[members[0]]))
        uploaded = batch.tensor(np.stack([rows, batch.positions[rows], batch.table_rows[rows]]))
        self.rows, positions, table_rows = uploaded
        context = torch.arange(int(batch.positions[rows].max()) + 1, device=batch.device)
        # Padding repeats a sequence's own last slot: any other might hold NaN.
        self.slots = table[table_rows[:, :1], context.minimum(positions[:, -1:])]
        self._distance = positions[:, None, :, None] - context
        self._masks: dict[tuple[int | None, int], torch.Tensor] = {}

    def mask(self, window: int | None, group: int) -> torch.Tensor:
        """`[spans, 1, group * tokens, context]`: whether the query sees the key."""
        if (window, group) not in self._masks:
            visible = self._distance >= 0
            if window:
                visible &= self._distance < window
            self._masks[window, group] = visible.repeat(1, 1, group, 1)
        return self._masks[window, group]


class PortableAttention(AttentionBackend):
    """Gathers each block's slots for fused attention. Its indices are uploaded once per step."""

    def prepare(self, batch: FlatBatch, cache: KVCache) -> None:
        super().prepare(batch, cache)
        writers = np.flatnonzero(batch.writes >= 0)
        self._writers, self._writes = batch.tensor(writers), batch.tensor(batch.writes[writers])
        alike: dict[tuple[int, int], list[int]] = defaultdict(list)
        for index, span in enumerate(batch.spans):
            alike[len(span.token_ids), span.stop.bit_length()].append(index)
        self._blocks = []
        for (_, bits), members in alike.items():
            size = max(1, _MAX_GATHERED_SLOTS >> bits)
            for start in range(0, len(members), size):
                self._blocks.append(_Block(batch, cache.table, members[start : start + size]))

    def __call__(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, options: AttentionOptions
    ) -> torch.Tensor:
        keys, values = self.next_layer()
        keys.index_copy_(0, self._writes, key[self._writers].to(keys.dtype))
        values.index_copy_(0, self._writes, value[self._writers].to(values.dtype))
        group = query.shape[1] // keys.shape[1]
        # The heads that share a key head become rows, so that keys are not repeated for them.
        grouped = query.to(keys.dtype).unflatten(1, (-1, group))
        out = grouped.new_empty((*grouped.shape[:3], values.shape[2]))
        for block in self._blocks:
            attended = _attend(
                grouped[block.rows].permute(0, 2, 3, 1, 4).flatten(2, 3),
                _gather(keys, block.slots),
                _gather(values, block.slots),
                block.mask(options.window, group),
                options,
            )
            out[block.rows] = attended.unflatten(2, (group, -1)).permute(0, 3, 1, 2, 4)
        return torch.flatten(out, 1, 2)


def _gather(cached: torch.Tensor, slots: torch.Tensor) -> torch.Tensor:
    rows = cached.index_select(0, slots.flatten())
    return rows.view(*slots.shape, *cached.shape[1:]).transpose(1, 2)


def _attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor,
    options: AttentionOptions,
) -> torch.Tensor:
    if not options.softcap and options.sinks is None:
        return functional.scaled_dot_product_attention(query, key, value, mask, scale=options.scale)
    scores = (query @ key.mT).float() * options.scale
    if options.softcap:
        scores = torch.tanh(scores / options.softcap) * options.softcap
    scores = scores.masked_fill(~mask, -torch.inf)
    total = scores.logsumexp(-1, keepdim=True)
    if options.sinks is not None:
        sinks = options.sinks.float().view(query.shape[1], -1, 1)
        total = total.logaddexp(sinks.repeat_interleave(query.shape[2] // sinks.shape[1], dim=1))
    return (scores - total).exp().to(value.dtype) @ value
