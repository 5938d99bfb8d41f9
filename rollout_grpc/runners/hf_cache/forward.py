"""One call of a model on its own cache, with the arguments that its family takes."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedModel

from rollout_grpc.model.conventions import CACHE_NAMES, cache_parameter, parameters_of
from rollout_grpc.model.devices import to_device
from rollout_grpc.model.experts import ExpertRecorder
from rollout_grpc.multimodal.encoder import Vision
from rollout_grpc.ops.operators import Operators
from rollout_grpc.runners.hf_cache.batches import Batching, CacheBatch, CacheRow
from rollout_grpc.runners.hf_cache.caches import has_keys
from rollout_grpc.runners.interface import Context


class InputRow(NamedTuple):
    """Sequences with the same tokens, which one row of a batch computes for them all."""

    contexts: Sequence[Context]
    cache_row: CacheRow | None = None


class Output(NamedTuple):
    logits: torch.Tensor
    """`[rows, wanted, vocabulary]`"""
    cache: Any
    shift: int


class ModelCaller:
    def __init__(
        self,
        model: PreTrainedModel,
        batching: Batching,
        operators: Operators,
        recorder: ExpertRecorder,
        vision: Vision | None,
    ) -> None:
        self._model, self._device, self._batching = model, model.device, batching
        self._operators, self._recorder, self._vision = operators, recorder, vision
        self._parameters, self._cache_name = parameters_of(model), cache_parameter(model)
        # Where a model keeps how far its latest images moved the positions after them.
        self._shifter: Any = model.base_model if hasattr(model.base_model, "rope_deltas") else None

    def run(
        self, rows: Sequence[InputRow], batch: CacheBatch | None, count: int, wanted: range
    ) -> Output:
        """Reads the next `count` tokens of each row, and keeps the logits of those in `wanted`."""
        first = rows[0].contexts[0]
        starts = [row.cache_row.length if row.cache_row else 0 for row in rows]
        tokens = [r.contexts[0].token_ids[a : a + count] for r, a in zip(rows, starts, strict=True)]
        inputs: dict[str, Any] = {"input_ids": to_device(tokens, self._device)}
        inputs["use_cache"] = self._batching is not Batching.UNCACHED
        if batch:
            inputs |= self._continuation(rows, batch, starts, count)
        keep = slice(wanted.start, wanted.stop)
        if "logits_to_keep" in self._parameters:
            trailing = wanted.stop == count or not wanted
            which = max(1, len(wanted)) if trailing else to_device(wanted, self._device)
            inputs["logits_to_keep"], keep = which, slice(len(wanted))
        if self._shifter:
            self._shifter.rope_deltas = None

        routed = any(context.routing for row in rows for context in row.contexts)
        with ExitStack() as hooks:
            if routed:
                hooks.enter_context(self._recorder.recording())
            if first.lora:
                hooks.enter_context(self._operators.adapted({first.lora: slice(None)}))
            if self._vision and first.images and not batch:
                hooks.enter_context(self._vision.encoding_once(first.images.images, first.lora))
                inputs |= self._vision.inputs(first.images, count)
            output = self._model(**inputs)
        if routed:
            self._report_experts(rows, starts, wanted.stop)
        cache = next((output[name] for name in CACHE_NAMES if name in output), None)
        shift = self._shifter.rope_deltas if self._shifter else None
        return Output(output.logits[:, keep], cache, 0 if shift is None else int(shift.max()))

    def _continuation(
        self, rows: Sequence[InputRow], batch: CacheBatch, starts: list[int], count: int
    ) -> dict[str, Any]:
        inputs = {str(self._cache_name): batch.cache}
        padded = self._batching is Batching.PADDED and has_keys(batch.cache)
        if padded:
            padding = to_device([batch.width - start for start in starts], self._device)
            columns = torch.arange(batch.width + count, device=self._device)
            inputs["attention_mask"] = (columns >= padding[:, None]).long()
        if (padded or self._shifter) and "position_ids" in self._parameters:
            shifted = [row.cache_row.length + row.cache_row.shift for row in rows if row.cache_row]
            positions = [range(start, start + count) for start in shifted]
            inputs["position_ids"] = to_device(positions, self._device)
        return inputs

    def _report_experts(self, rows: Sequence[InputRow], starts: list[int], count: int) -> None:
        experts = self._recorder.chosen().reshape(len(rows), -1, *self._recorder.shape)
        for row, start, chosen in zip(rows, starts, experts, strict=True):
            for context in row.contexts:
                if context.routing:
                    context.routing.add(start, chosen[:count].copy())
