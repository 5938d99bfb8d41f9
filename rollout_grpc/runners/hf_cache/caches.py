"""Takes rows out of a model's own caches, and joins them into one."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import functional
from transformers import DynamicCache

from rollout_grpc.model.conventions import holds_state

_PADDABLE_LAYERS = {
    "DummyLayer",
    "DynamicLayer",
    "DynamicSlidingWindowLayer",
    "LinearAttentionLayer",
    "LinearAttentionAndFullAttentionLayer",
    "LinearAttentionAndSlidingWindowAttentionLayer",
}


def can_pad(cache: object) -> bool:
    """Whether we know where all its layers keep their positions."""
    return type(cache) is DynamicCache and all(
        type(layer).__name__ in _PADDABLE_LAYERS for layer in cache.layers
    )


def has_keys(cache: DynamicCache) -> bool:
    return any(getattr(layer, "keys", None) is not None for layer in cache.layers)


def join(caches: Sequence[Any], rows: Sequence[torch.Tensor], width: int | None = None) -> Any:
    """A new cache with the given rows of each, which are left as they are.

    They must be equally long, unless `width` is given: then they are padded or cut on the left.
    """
    first = caches[0]
    if isinstance(first, torch.Tensor):
        if not first.ndim or not first.numel():
            return first.clone()
        return _concatenate([cache[index] for cache, index in zip(caches, rows, strict=True)])
    if isinstance(first, list | tuple):
        return type(first)(join(parts, rows, width) for parts in zip(*caches, strict=True))
    if isinstance(first, dict):
        joined = copy.copy(first)
        joined.update({key: join([cache[key] for cache in caches], rows, width) for key in first})
        return joined
    if not holds_state(first):
        return first
    joined = copy.copy(first)
    for name, value in vars(first).items():
        parts = [vars(cache)[name] for cache in caches]
        if width is not None and name in ("keys", "values") and value is not None:
            kept = min(width, getattr(first, "sliding_window", width + 1) - 1)
            value = _concatenate([_last(p, i, kept) for p, i in zip(parts, rows, strict=True)])
        elif width is not None and name.startswith("cumulative_length"):
            value = value * 0 + width
        else:
            value = join(parts, rows, width)
        vars(joined)[name] = value
    return joined


def _last(states: torch.Tensor, rows: torch.Tensor, count: int) -> torch.Tensor:
    missing = count - states.shape[-2]
    if missing > 0:
        return functional.pad(states[rows], (0, 0, missing, 0))
    return states[..., -missing:, :][rows]


def _concatenate(parts: list[torch.Tensor]) -> torch.Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)
