"""Finds whether all of a model's recurrent state is of the kinds that the flat runner holds."""

import logging
from typing import Any

import torch
from transformers import DynamicCache, PreTrainedModel

from rollout_grpc.model.conventions import cache_parameter
from rollout_grpc.ops.batch import FlatBatch
from rollout_grpc.ops.recurrence import Recurrence
from rollout_grpc.ops.recurrent_layers import intercept_recurrent_layers
from rollout_grpc.runners.selection.probes import PLAIN_LAYERS
from rollout_grpc.scheduling.plan import Span

_log = logging.getLogger(__name__)
_RECURRENT_LAYERS = {
    "LinearAttentionLayer",
    "LinearAttentionAndFullAttentionLayer",
    "LinearAttentionAndSlidingWindowAttentionLayer",
}


def is_supported_hybrid(model: PreTrainedModel) -> bool:
    """Each state in the model's own cache must belong to a call that we can take over."""
    sharded = any(hasattr(parameter, "placements") for parameter in model.parameters())
    if model.device.type not in ("cpu", "cuda") or sharded:
        return False
    try:
        cache: Any = DynamicCache(config=model.config)
        kinds = {type(layer).__name__ for layer in cache.layers}
        if not kinds & _RECURRENT_LAYERS or kinds - _RECURRENT_LAYERS - PLAIN_LAYERS:
            return False
        tokens, recurrence = torch.arange(3, device=model.device)[None], Recurrence()
        model(input_ids=tokens, use_cache=True, **{str(cache_parameter(model)): cache})
        intercept_recurrent_layers(model)
        recurrence.allocate(1)
        recurrence.prepare(FlatBatch([Span.of(range(3), range(3))], model.device))
        model(input_ids=tokens, use_cache=False, step_recurrence=recurrence)
        return recurrence.calls == sum(
            state is not None
            for layer in cache.layers
            if type(layer).__name__ in _RECURRENT_LAYERS
            for state in (*layer.conv_states.values(), *layer.recurrent_states.values())
        )
    except Exception:  # A model that is called in a way it does not expect may raise anything.
        _log.debug("The model's recurrent layers cannot be taken over.", exc_info=True)
        return False
