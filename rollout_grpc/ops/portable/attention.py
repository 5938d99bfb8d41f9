"""Attention from torch's public operators, for any device."""

from collections import defaultdict

import numpy as np
import torch
from torch.nn import functional

from rollout_grpc.ops.attention import AttentionOptions, CachedAttention
from rollout_grpc.ops.batch import FlatBatch
from rollout_grpc.ops.kv_cache import KVCache

_MAX_GATHERED_SLOTS = 1 << 16


class _Block:
    """Spans with equally many tokens, padded to one context length."""

    def __init__(self, batch: FlatBatch, members: list[int]) -> None:
        first_rows = batch.first_rows[members][:, None]
        rows = first_rows + np.arange(len(batch.spans[members[0]].token_ids))
        positions = batch.positions[rows]
        context = np.arange(positions.max() + 1)
        # Padding repeats a sequence's own last slot: any other might hold NaN.
        padded = np.minimum(context, positions[:, -1:])
        self.rows = batch.tensor(rows)
        self.slots = batch.tensor(batch.slots[batch.slot_offsets[first_rows] + padded])
        self._distance = batch.tensor(positions)[:, None, :, None] - batch.tensor(context)
        self._masks: dict[tuple[int | None, int], torch.Tensor] = {}

    def mask(self, window: int | None, group: int) -> torch.Tensor:
        """`[spans, 1, group * tokens, context]`: whether the query sees the key."""
        if (window, group) not in self._masks:
            visible = self._distance >= 0
            if window:
                visible &= self._distance < window
            self._masks[window, group] = visible.repeat(1, 1, group, 1)
        return self._masks[window, group]


class PortableAttention(CachedAttention):
    """Gathers each block's slots for fused attention. Its indices are uploaded once per step."""

    def __init__(self, batch: FlatBatch, cache: KVCache) -> None:
        super().__init__(batch, cache)
        writers = np.flatnonzero(batch.writes >= 0)
        self._writers, self._writes = batch.tensor(writers), batch.tensor(batch.writes[writers])
        alike: dict[tuple[int, int], list[int]] = defaultdict(list)
        for index, span in enumerate(batch.spans):
            alike[len(span.token_ids), len(span.slots).bit_length()].append(index)
        self._blocks = []
        for (_, bits), members in alike.items():
            size = max(1, _MAX_GATHERED_SLOTS >> bits)
            for start in range(0, len(members), size):
                self._blocks.append(_Block(batch, members[start : start + size]))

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
