"""The attention function that transformers calls, and the interface behind it."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import torch
from transformers import AttentionInterface

from rollout_grpc.ops.batch import FlatBatch
from rollout_grpc.ops.kv_cache import KVCache, LayerShape

IMPLEMENTATION = "rollout_slots"


class AttentionOptions(NamedTuple):
    scale: float
    window: int | None = None
    softcap: float | None = None
    sinks: torch.Tensor | None = None


class Attention(ABC):
    """The model calls it once for each layer, always in the same order."""

    @abstractmethod
    def __call__(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, options: AttentionOptions
    ) -> torch.Tensor:
        """Caches the rows' keys and values, then attends. All are `[rows, heads, size]`."""


class AttentionBackend(Attention):
    """Attention over the KV cache. It lives as long as the engine."""

    decodes_drafts = False
    """It is fastest if each drafted token is a span of its own, as if it were being decoded."""

    def prepare(self, batch: FlatBatch, cache: KVCache) -> None:
        """Begins a step, whose slots are in the table."""
        self.batch = batch
        self._layers = iter(cache.layers)

    def finish(self) -> None:
        """Lets go of the cache, which may be freed before the next step."""
        self._layers = iter([])

    def next_layer(self) -> tuple[torch.Tensor, torch.Tensor]:
        return next(self._layers)


class ShapeRecorder(Attention):
    """Learns what the model would put in a cache."""

    def __init__(self) -> None:
        self.shapes: list[LayerShape] = []

    def __call__(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, options: AttentionOptions
    ) -> torch.Tensor:
        self.shapes.append(LayerShape(key.shape[1], key.shape[2], value.shape[2]))
        return value.new_zeros((*query.shape[:2], value.shape[2]))


def _attention_forward(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    *,
    step_attention: Attention,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    query, key, value = (states[0].transpose(0, 1) for states in (query, key, value))
    options = AttentionOptions(scale, sliding_window, softcap, s_aux)
    return step_attention(query, key, value, options)[None], None


AttentionInterface.register(IMPLEMENTATION, _attention_forward)
