"""Runs the model's own forward pass on one flat batch, with attention over cache slots."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack

import numpy as np
import torch
from transformers import PreTrainedModel

from rollout_grpc.model.conventions import dtype_of, use_attention
from rollout_grpc.model.experts import ExpertRecorder
from rollout_grpc.multimodal.encoder import ImagePositions, Vision
from rollout_grpc.ops import kv_cache
from rollout_grpc.ops.attention import IMPLEMENTATION, Attention, ShapeRecorder
from rollout_grpc.ops.batch import FlatBatch, Integers, with_future_tokens
from rollout_grpc.ops.operators import Operators
from rollout_grpc.runners.interface import Capabilities, Context
from rollout_grpc.scheduling.plan import Span


class PagedRunner:
    """Implements `Runner`. From here on, the model can be called through it alone."""

    def __init__(
        self,
        model: PreTrainedModel,
        operators: Operators,
        recorder: ExpertRecorder,
        vision: Vision | None,
        *,
        hybrid: bool = False,
        cache_dtype: torch.dtype | None = None,
    ) -> None:
        """A `hybrid` model has recurrent layers too, which must have been intercepted."""
        use_attention(model, IMPLEMENTATION)
        self._model, self._device, self._dtype = model, model.device, cache_dtype or dtype_of(model)
        self._operators, self._recorder, self._vision = operators, recorder, vision
        self._recurrence = recurrence = operators.recurrence if hybrid else None
        shapes = ShapeRecorder()
        operators.recurrence.allocate(1)
        self._run(FlatBatch([Span.of([0], [0])], self._device), shapes, None)
        self._shapes = shapes.shapes
        summaries = operators.summary, recurrence.summary if recurrence else ""
        self.capabilities = Capabilities(
            summary="; ".join(filter(None, summaries)),
            bytes_per_sequence=recurrence.bytes_per_state if recurrence else 0,
            bytes_per_token=kv_cache.bytes_per_token(self._shapes, self._dtype),
            shares_prefixes=True,
            chunked_prefill=True,
            takes_future_tokens=True,
            takes_drafts=not hybrid,
            batch_invariant=operators.batch_invariant,
        )
        self.allocate(1)

    def allocate(self, slots: int, states: int = 0) -> None:
        self._operators.release()
        self._cache = kv_cache.KVCache(self._shapes, slots, self._dtype, self._device)
        self._operators.recurrence.allocate(states)
        # By slot. Sequences that want routed experts share slots only with others that do.
        self._experts = np.empty((slots, *self._recorder.shape), np.int32)

    def forget(self) -> None:
        self._operators.forget()
        if self._vision:
            self._vision.forget()

    def forward(
        self,
        spans: Sequence[Span],
        contexts: Sequence[Context],
        future_tokens: torch.Tensor | None = None,
    ) -> torch.Tensor:
        operators = self._operators
        if operators.attention.decodes_drafts and any(span.drafted for span in spans):
            contexts = [
                c for s, c in zip(spans, contexts, strict=True) for _ in range(1 + s.drafted)
            ]
            spans = [part for span in spans for part in span.without_drafts()]
        batch = FlatBatch(spans, self._device)
        special = [c for c in contexts if c.lora or c.images or c.routing]
        loras = dict.fromkeys(context.lora for context in special if context.lora)
        routed = any(context.routing for context in special)
        parts = list(self._image_rows(self._vision, batch, contexts)) if self._vision else []
        if self._vision and self._vision.moves_positions and any(c.images for c in special):
            batch.position_ids = self._position_ids(self._vision, batch, contexts)
        if not (routed or parts):
            adapters = [context.lora for context in contexts] if loras else []
            logits = operators.replay(batch, self._cache, adapters, future_tokens)
            if logits is not None:
                return logits
        with ExitStack() as hooks:
            if self._vision and parts:
                hooks.enter_context(self._vision.embedded(parts))
            if loras:
                rows = {lora: batch.rows_of([c.lora is lora for c in contexts]) for lora in loras}
                hooks.enter_context(operators.adapted(rows, batch.rows))
            if routed:
                hooks.enter_context(self._recorder.recording())
            with operators.step(batch, self._cache):
                logits = self._run(batch, operators.attention, future_tokens)
        if routed:
            self._report_experts(batch, contexts)
        return logits

    def _run(
        self, batch: FlatBatch, attention: Attention, future_tokens: torch.Tensor | None
    ) -> torch.Tensor:
        parts = batch.token_ids, batch.logit_rows, batch.position_ids.ravel()
        tokens, logit_rows, positions = batch.tensor(np.concatenate(parts)).split(
            [*map(len, parts)]
        )
        if self._recurrence:
            self._recurrence.prepare(batch)
        logits: torch.Tensor = self._model(
            input_ids=with_future_tokens(tokens, future_tokens)[None],
            position_ids=positions.view(*batch.position_ids.shape[:-1], 1, -1),
            logits_to_keep=logit_rows,
            use_cache=False,
            step_attention=attention,
            **{"step_recurrence": self._recurrence} if self._recurrence else {},
        ).logits
        return logits[0]

    def _image_rows(
        self, vision: Vision, batch: FlatBatch, contexts: Sequence[Context]
    ) -> Iterator[tuple[int, torch.Tensor]]:
        """The embeddings of the image tokens in the batch, each run with its first row."""
        for span, index, row in zip(batch.spans, batch.order, batch.first_rows, strict=True):
            placed, lora = contexts[index].images, contexts[index].lora
            if not placed or span.start >= placed.end or span.stop <= placed.starts[0]:
                continue
            with self._operators.adapted({lora: slice(None)} if lora else {}):
                embeddings = vision.embeddings(placed.images, lora)
            for start, rows in zip(placed.starts, embeddings, strict=True):
                first, stop = max(start, span.start), min(start + len(rows), span.stop)
                if first < stop:
                    yield int(row) + first - span.start, rows[first - start : stop - start]

    def _position_ids(
        self, vision: Vision, batch: FlatBatch, contexts: Sequence[Context]
    ) -> Integers:
        """They have several dimensions only if those differ, as they do within an image."""
        moved = {}
        for span, index, row in zip(batch.spans, batch.order, batch.first_rows, strict=True):
            if placed := (context := contexts[index]).images:
                if not isinstance(known := context.state, ImagePositions):
                    lora = context.lora
                    with self._operators.adapted({lora: slice(None)} if lora else {}):
                        known = context.state = vision.positions(context.token_ids, placed, lora)
                moved[row] = known.between(span.start, span.stop)
        ids = np.tile(batch.positions, (max(map(len, moved.values())), 1))
        for row, own in moved.items():
            ids[:, row : row + own.shape[1]] = own
        return ids[0] if (ids == ids[0]).all() else ids

    def _report_experts(self, batch: FlatBatch, contexts: Sequence[Context]) -> None:
        written = batch.writes >= 0
        self._experts[batch.writes[written]] = self._recorder.chosen()[written]
        for span, index in zip(batch.spans, batch.order, strict=True):
            if span.logits and (routing := contexts[index].routing):
                slots = self._cache.table[span.row, routing.known : span.stop].tolist()
                routing.add(routing.known, self._experts[slots])
