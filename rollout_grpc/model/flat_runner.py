"""Runs the model's own forward pass on one flat batch, with attention over cache slots."""

from array import array
from collections.abc import Sequence

import torch
from transformers import PreTrainedModel

from rollout_grpc.core.plan import Span
from rollout_grpc.model import cache
from rollout_grpc.model.attention import IMPLEMENTATION, ShapeRecorder, StepAttention
from rollout_grpc.model.batch import FlatBatch
from rollout_grpc.model.lora import adapted
from rollout_grpc.model.runner import Context
from rollout_grpc.model.tuning import Tuning


class FlatRunner:
    """Implements `Runner`. From here on, the model can be called through it alone."""

    def __init__(self, model: PreTrainedModel, tuning: Tuning) -> None:
        model.set_attn_implementation(IMPLEMENTATION)
        self._model, self._device, self._dtype = model, model.device, model.dtype
        self._modules = dict(model.named_modules())
        self._attention = tuning.attention
        self.summary = tuning.summary
        self.batch_invariant = tuning.batch_invariant
        recorder = ShapeRecorder()
        self._run(FlatBatch([Span([0], 0, array("i", [0]), [0], 1)], self._device), recorder)
        self._shapes = recorder.shapes
        self.bytes_per_token = cache.bytes_per_token(self._shapes, self._dtype)
        self.allocate(1)

    def allocate(self, slots: int) -> None:
        self._cache = cache.KVCache(self._shapes, slots, self._dtype, self._device)

    def forward(self, spans: Sequence[Span], contexts: Sequence[Context]) -> torch.Tensor:
        batch = FlatBatch(spans, self._device)
        self._cache.reserve(int(batch.writes.max()) + 1)
        loras = dict.fromkeys(context.lora for context in contexts if context.lora)
        rows = {lora: batch.rows_of([c.lora is lora for c in contexts]) for lora in loras}
        attention = self._attention(batch, self._cache)
        attention.hooked = bool(rows)
        with adapted(self._modules, rows):
            return self._run(batch, attention)

    def _run(self, batch: FlatBatch, attention: StepAttention) -> torch.Tensor:
        logits: torch.Tensor = self._model(
            input_ids=batch.tensor(batch.token_ids[None]),
            position_ids=batch.tensor(batch.positions[None]),
            logits_to_keep=batch.tensor(batch.logit_rows),
            use_cache=False,
            step_attention=attention,
        ).logits
        return logits[0]
