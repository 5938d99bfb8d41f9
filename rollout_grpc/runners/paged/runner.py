"""Runs the model's own forward pass on one flat batch, with attention over cache slots."""

from array import array
from collections.abc import Iterator, Sequence
from contextlib import ExitStack

import numpy as np
import torch
from transformers import PreTrainedModel

from rollout_grpc.model.conventions import dtype_of, use_attention
from rollout_grpc.model.experts import ExpertRecorder
from rollout_grpc.model.lora import adapted
from rollout_grpc.multimodal.encoder import Vision
from rollout_grpc.ops import kv_cache
from rollout_grpc.ops.attention import IMPLEMENTATION, ShapeRecorder, StepAttention
from rollout_grpc.ops.batch import FlatBatch
from rollout_grpc.ops.cpu.tuning import Tuning
from rollout_grpc.runners.interface import Context
from rollout_grpc.scheduling.plan import Span


class PagedRunner:
    """Implements `Runner`. From here on, the model can be called through it alone."""

    def __init__(
        self,
        model: PreTrainedModel,
        tuning: Tuning,
        recorder: ExpertRecorder,
        vision: Vision | None,
    ) -> None:
        use_attention(model, IMPLEMENTATION)
        self._model, self._device, self._dtype = model, model.device, dtype_of(model)
        self._modules = dict(model.named_modules())
        self._attention, self._recorder, self._vision = tuning.attention, recorder, vision
        self.summary = tuning.summary
        self.batch_invariant = tuning.batch_invariant
        shapes = ShapeRecorder()
        self._run(FlatBatch([Span([0], 0, array("i", [0]), [0], 1)], self._device), shapes)
        self._shapes = shapes.shapes
        self.bytes_per_token = kv_cache.bytes_per_token(self._shapes, self._dtype)
        self.allocate(1)

    def allocate(self, slots: int) -> None:
        self._cache = kv_cache.KVCache(self._shapes, slots, self._dtype, self._device)
        # By slot. Sequences that want routes share slots only with others that do.
        self._routes = np.empty((slots, *self._recorder.shape), np.int32)

    def forget(self) -> None:
        if self._vision:
            self._vision.forget()

    def forward(self, spans: Sequence[Span], contexts: Sequence[Context]) -> torch.Tensor:
        batch = FlatBatch(spans, self._device)
        self._cache.reserve(int(batch.writes.max()) + 1)
        attention = self._attention(batch, self._cache)
        if not any(context.lora or context.images or context.routing for context in contexts):
            return self._run(batch, attention)

        loras = dict.fromkeys(context.lora for context in contexts if context.lora)
        rows = {lora: batch.rows_of([c.lora is lora for c in contexts]) for lora in loras}
        routed = any(context.routing for context in contexts)
        attention.hooked = bool(rows) or routed
        with ExitStack() as hooks:
            if self._vision and (parts := list(self._image_rows(self._vision, batch, contexts))):
                hooks.enter_context(self._vision.embedded(parts))
            with adapted(self._modules, rows, batch.rows), self._recorder.recording(routed):
                logits = self._run(batch, attention)
        if routed:
            self._report_routes(batch, contexts)
        return logits

    def _run(self, batch: FlatBatch, attention: StepAttention) -> torch.Tensor:
        logits: torch.Tensor = self._model(
            input_ids=batch.tensor(batch.token_ids[None]),
            position_ids=batch.tensor(batch.positions[None]),
            logits_to_keep=batch.tensor(batch.logit_rows),
            use_cache=False,
            step_attention=attention,
        ).logits
        return logits[0]

    def _image_rows(
        self, vision: Vision, batch: FlatBatch, contexts: Sequence[Context]
    ) -> Iterator[tuple[int, torch.Tensor]]:
        """The embeddings of the image tokens in the batch, each run with its first row."""
        for span, index, row in zip(batch.spans, batch.order, batch.first_rows, strict=True):
            placed, lora = contexts[index].images, contexts[index].lora
            if not placed or span.start >= placed.end or len(span.slots) <= placed.starts[0]:
                continue
            with adapted(self._modules, {lora: slice(None)} if lora else {}):
                embeddings = vision.embeddings(placed.images, lora)
            for start, rows in zip(placed.starts, embeddings, strict=True):
                first, stop = max(start, span.start), min(start + len(rows), len(span.slots))
                if first < stop:
                    yield int(row) + first - span.start, rows[first - start : stop - start]

    def _report_routes(self, batch: FlatBatch, contexts: Sequence[Context]) -> None:
        written = batch.writes >= 0
        self._routes[batch.writes[written]] = self._recorder.routes()[written]
        for span, index in zip(batch.spans, batch.order, strict=True):
            if span.logits and (routing := contexts[index].routing):
                routing.add(routing.known, self._routes[span.slots[routing.known :].tolist()])
