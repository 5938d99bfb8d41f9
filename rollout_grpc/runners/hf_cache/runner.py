"""Runs any model on its own cache, the way `generate` would, in a batch that keeps changing."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import torch
from transformers import PreTrainedModel

from rollout_grpc.model.conventions import rotary_threshold, size_of
from rollout_grpc.model.experts import ExpertRecorder
from rollout_grpc.multimodal.encoder import Vision
from rollout_grpc.runners.hf_cache import batches, caches
from rollout_grpc.runners.hf_cache.batches import Batching, CacheBatch, CacheRow
from rollout_grpc.runners.hf_cache.forward import InputRow, ModelCaller
from rollout_grpc.runners.interface import Context
from rollout_grpc.scheduling.plan import Span

_Logits = dict[Context, torch.Tensor]


@dataclass(frozen=True)
class Capabilities:
    """What a model can be asked to do with its cache."""

    batching: Batching
    chunks: bool
    """It can add several tokens at once to a cache that holds some."""
    max_tokens: int
    """The most tokens in a pass, where there is a choice."""


class HFCacheRunner:
    """Implements `Runner`. Slots only count its memory, so no two sequences may share one.

    A prompt is read without padding, once for all the sequences in a step that have it. They then
    join a batch, which takes one token for each of its rows in every pass.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        capabilities: Capabilities,
        routes: str,
        recorder: ExpertRecorder,
        vision: Vision | None,
    ) -> None:
        self._caller = ModelCaller(model, capabilities.batching, recorder, vision)
        self._capabilities, self._vision, self._device = capabilities, vision, model.device
        self._threshold = rotary_threshold(model.config)
        self._image_token = getattr(model.config, "image_token_id", None)
        self.summary = f"{routes}; {capabilities.batching.value}"
        if not capabilities.chunks and capabilities.batching is not Batching.UNCACHED:
            self.summary += ", and a prompt is read in one pass"
        self.batch_invariant = capabilities.max_tokens == 1
        short, long = (self._cache_bytes(length) for length in (2, 10))
        growth = (long - short) // 8
        self.bytes_per_token = max(1, growth * batches.MAX_PADDING)
        self.bytes_per_sequence = max(0, short - 2 * growth)
        """Convolutional and recurrent state."""

    def allocate(self, slots: int) -> None:
        """Caches come and go with their sequences."""

    def forget(self) -> None:
        if self._vision:
            self._vision.forget()

    def forward(self, spans: Sequence[Span], contexts: Sequence[Context]) -> torch.Tensor:
        stepping: dict[Hashable, dict[CacheRow, Context]] = defaultdict(dict)
        fresh: dict[Hashable, dict[Hashable, list[Context]]] = defaultdict(dict)
        logits: _Logits = {}
        left: set[CacheBatch] = set()
        # A span without logits is put off, and read together with the next one.
        wanted = {c: span for span, c in zip(spans, contexts, strict=True) if span.logits}
        for context, span in wanted.items():
            stop, long, placed = len(span.slots), self._is_long(context), context.images
            # It is given back after the pass, so that a pass that fails leaves nothing half done.
            cache_row, context.state = context.state, None
            if not (
                isinstance(cache_row, CacheRow)
                and cache_row.long == long
                and cache_row.length <= span.start
            ):
                images = placed and (placed.images.key, placed.starts)
                alike = fresh[stop, span.logits, context.lora, long]
                read = context.token_ids[: max(stop, self._first_pass(context, stop))]
                alike.setdefault((tuple(read), images), []).append(context)
                continue
            left.add(cache_row.batch)
            if stop - cache_row.length == 1:
                stepping[context.lora, long][cache_row] = context
            else:
                batches.gather([cache_row], self._capabilities.batching, self._device)
                logits |= self._read([InputRow([context], cache_row)], span)

        for alike in fresh.values():
            rows = [InputRow(twins) for twins in alike.values()]
            logits |= self._begin(rows, wanted[rows[0].contexts[0]])
        for members in stepping.values():
            logits |= self._step(members)
        for batch in left:
            batches.compact(batch, self._capabilities.batching, self._device)
        return torch.cat([logits[context] for context in wanted]) if wanted else torch.empty(0, 0)

    def _step(self, members: dict[CacheRow, Context]) -> _Logits:
        logits: _Logits = {}
        batching = self._capabilities.batching
        for cache_rows in batches.partition([*members], batching):
            batch = batches.gather(cache_rows, batching, self._device)
            cache_rows.sort(key=lambda cache_row: cache_row.row)
            rows = [InputRow([members[cache_row]], cache_row) for cache_row in cache_rows]
            result = self._caller.run(rows, batch, 1, range(1))
            batch.cache, batch.width = result.cache, batch.width + 1
            for cache_row, row_logits in zip(cache_rows, result.logits, strict=True):
                cache_row.length += 1
                members[cache_row].state, logits[members[cache_row]] = cache_row, row_logits
        return logits

    def _begin(self, rows: list[InputRow], span: Span) -> _Logits:
        """Reads equally long sequences from their start, in batches where it can."""
        alone = self._capabilities.batching is Batching.ALONE
        size = 1 if alone else max(1, self._capabilities.max_tokens // len(span.slots))
        groups = [[row] for row in rows if row.contexts[0].images]
        texts = [row for row in rows if not row.contexts[0].images]
        groups += [texts[at : at + size] for at in range(0, len(texts), size)]
        logits: _Logits = {}
        for group in groups:
            logits |= self._read(group, span)
        for row in rows:
            for twin in row.contexts[1:]:
                twin.borrowed_tokens = len(span.slots)
        return logits

    def _read(self, rows: list[InputRow], span: Span) -> _Logits:
        """Brings rows of one length to the end of `span`. Either none is cached, or all are."""
        first, cache_row = rows[0].contexts[0], rows[0].cache_row
        stop, capabilities = len(span.slots), self._capabilities
        at, batch, shift = (
            (cache_row.length, cache_row.batch, cache_row.shift) if cache_row else (0, None, 0)
        )
        long, parts = self._is_long(first), []
        while at < stop:
            if batch:
                end = min(stop, at + (capabilities.max_tokens if capabilities.chunks else 1))
            else:
                end = self._first_pass(first, stop)
            last = min(end, stop) - at
            wanted = range(min(max(0, stop - span.logits - at), last), last)
            result = self._caller.run(rows, batch, end - at, wanted)
            parts.append(result.logits)
            at, shift, batch = end, shift + result.shift, CacheBatch(result.cache, len(rows), end)
            rows = [
                InputRow(r.contexts, CacheRow(batch, i, at, long, shift))
                for i, r in enumerate(rows)
            ]
        logits: _Logits = {}
        for index, (row, row_logits) in enumerate(zip(rows, torch.cat(parts, dim=1), strict=True)):
            for context in row.contexts:
                logits[context] = row_logits
                if batch and capabilities.batching is not Batching.UNCACHED:
                    context.state = CacheRow(batch, index, at, long, shift)
        return logits

    def _first_pass(self, context: Context, stop: int) -> int:
        """How many tokens to read into an empty cache. That may be more than `stop`."""
        capabilities, end = self._capabilities, stop
        if capabilities.batching is not Batching.UNCACHED and (
            capabilities.chunks or capabilities.max_tokens == 1
        ):
            end = min(stop, capabilities.max_tokens)
        if placed := context.images:
            # A model may sample its image token, and would look for one more image there.
            later = context.token_ids[placed.end : end]
            stray = later.index(self._image_token) if self._image_token in later else len(later)
            end = placed.end + stray
        if self._threshold and self._is_long(context):
            end = max(end, self._threshold + 1)
        return end

    def _is_long(self, context: Context) -> bool:
        return self._threshold is not None and len(context.token_ids) > self._threshold

    def _cache_bytes(self, length: int) -> int:
        rows = [InputRow([Context([*range(length)])])]
        cache = self._caller.run(rows, None, length, range(length - 1, length)).cache
        if self._capabilities.batching is Batching.PADDED and not caches.can_pad(cache):
            raise TypeError("This cache cannot be padded.")
        if self._capabilities.batching is not Batching.UNCACHED and cache is None:
            raise TypeError("This model returns no cache.")
        return size_of(cache)
