"""Runs any model on its own cache, the way `generate` would, in a batch that keeps changing."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from transformers import PreTrainedModel

from rollout_grpc.model.conventions import rotary_threshold, size_of
from rollout_grpc.model.experts import ExpertRecorder
from rollout_grpc.model.lora import Lora
from rollout_grpc.multimodal.encoder import Vision
from rollout_grpc.ops.operators import Operators
from rollout_grpc.runners.hf_cache import batches, caches
from rollout_grpc.runners.hf_cache.batches import Batching, CacheBatch, CacheRow
from rollout_grpc.runners.hf_cache.forward import InputRow, ModelCaller
from rollout_grpc.runners.interface import Capabilities, Context
from rollout_grpc.scheduling.plan import Span

_Logits = dict[Context, torch.Tensor]


class _Work(NamedTuple):
    """Sequences with the same work are twins, which one row computes for them all."""

    stop: int
    logits: int
    lora: Lora | None
    long: bool
    inputs: Hashable


@dataclass(frozen=True)
class CacheSupport:
    """What a model can be asked to do with its cache."""

    batching: Batching
    chunks: bool
    """It can add several tokens at once to a cache that holds some."""
    max_tokens: int
    """The most tokens in a pass, where there is a choice."""


class HFCacheRunner:
    """Implements `Runner`. Slots only count its memory, so no two sequences may share one.

    A prompt is read without padding, once for all the sequences that end it in one step. They
    then join a batch, which takes one token for each of its rows in every pass.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        support: CacheSupport,
        operators: Operators,
        recorder: ExpertRecorder,
        vision: Vision | None,
    ) -> None:
        self._caller = ModelCaller(model, support.batching, operators, recorder, vision)
        self._support, self._vision, self._device = support, vision, model.device
        self._operators = operators
        self._epoch = 0
        """A cache from an earlier one may be that of older weights, so no twin gets a copy."""
        self._threshold = rotary_threshold(model.config)
        self._image_token = getattr(model.config, "image_token_id", None)
        summary = f"{operators.summary}; {support.batching.value}"
        if not support.chunks and support.batching is not Batching.UNCACHED:
            summary += ", and a prompt is read in one pass"
        short, long = (self._cache_bytes(length) for length in (2, 10))
        growth = (long - short) // 8
        self.capabilities = Capabilities(
            summary=summary,
            bytes_per_token=max(1, growth * batches.MAX_PADDING),
            bytes_per_sequence=max(0, short - 2 * growth),
            shares_prefixes=False,
            chunked_prefill=support.chunks,
            fixed_batches=True,
            takes_future_tokens=False,
            batch_invariant=support.max_tokens == 1,
        )

    def allocate(self, slots: int, states: int = 0) -> None:
        """Caches come and go with their sequences. A sleep frees the kernels' scratch memory."""
        self._operators.release()

    def forget(self) -> None:
        self._epoch += 1
        if self._vision:
            self._vision.forget()

    def forward(
        self,
        spans: Sequence[Span],
        contexts: Sequence[Context],
        future_tokens: torch.Tensor | None = None,
    ) -> torch.Tensor:
        planned = {c: s for c, s in zip(contexts, spans, strict=True) if self._reads_now(c, s)}
        cached: dict[Context, CacheRow] = {}
        fresh: dict[_Work, list[Context]] = defaultdict(list)
        for context, span in planned.items():
            # It is given back after the pass, so that a pass that fails leaves nothing half done.
            cache_row, context.state = context.state, None
            if (
                isinstance(cache_row, CacheRow)
                and cache_row.long == self._is_long(context)
                and cache_row.length <= span.stop - span.logits
            ):
                cached[context] = cache_row
            else:
                fresh[self._work(context, span)].append(context)

        logits: _Logits = {}
        stepping: dict[Hashable, dict[CacheRow, Context]] = defaultdict(dict)
        left = {cache_row.batch for cache_row in cached.values()}
        fresh_stops = {work.stop for work in fresh}
        for context, cache_row in cached.items():
            span, twins = planned[context], []
            if span.stop in fresh_stops and cache_row.epoch == self._epoch and not context.routing:
                twins = fresh.pop(self._work(context, span), [])
            if span.logits == 1 == span.stop - cache_row.length and not twins:
                stepping[context.lora, cache_row.long][cache_row] = context
            else:
                batches.gather([cache_row], self._support.batching, self._device)
                logits |= self._read([InputRow([context, *twins], cache_row)], span)

        alike: dict[Hashable, list[InputRow]] = defaultdict(list)
        for work, twins in fresh.items():
            alike[work.stop, work.logits, work.lora, work.long].append(InputRow(twins))
        for rows in alike.values():
            logits |= self._begin(rows, planned[rows[0].contexts[0]])
        for members in stepping.values():
            logits |= self._step(members)
        for batch in left:
            batches.compact(batch, self._support.batching, self._device)
        return torch.cat([logits[context] for context in planned]) if planned else torch.empty(0, 0)

    def _reads_now(self, context: Context, span: Span) -> bool:
        """A span that is put off is read together with the next one."""
        read_ahead = isinstance(context.state, CacheRow) and context.state.length >= span.stop
        # Twins join a prompt at its end, and would miss the experts of its earlier chunks.
        return bool(span.logits) or (self._support.chunks and not (read_ahead or context.routing))

    def _work(self, context: Context, span: Span) -> _Work:
        tokens = context.token_ids[: max(span.stop, self._first_pass(context, span.stop))]
        images = context.images and (context.images.images.key, context.images.starts)
        inputs = tuple(tokens), images, bool(context.routing)
        return _Work(span.stop, span.logits, context.lora, self._is_long(context), inputs)

    def _step(self, members: dict[CacheRow, Context]) -> _Logits:
        logits: _Logits = {}
        batching = self._support.batching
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
        alone = self._support.batching is Batching.ALONE
        size = 1 if alone else max(1, self._support.max_tokens // span.stop)
        groups = [[row] for row in rows if row.contexts[0].images]
        texts = [row for row in rows if not row.contexts[0].images]
        groups += [texts[at : at + size] for at in range(0, len(texts), size)]
        logits: _Logits = {}
        for group in groups:
            logits |= self._read(group, span)
        return logits

    def _read(self, rows: list[InputRow], span: Span) -> _Logits:
        """Brings rows of one length to the end of `span`. Either none is cached, or all are."""
        first, cache_row = rows[0].contexts[0], rows[0].cache_row
        stop, support = span.stop, self._support
        at, batch, shift = (
            (cache_row.length, cache_row.batch, cache_row.shift) if cache_row else (0, None, 0)
        )
        long, parts = self._is_long(first), []
        epoch = cache_row.epoch if cache_row else self._epoch
        while at < stop:
            if batch:
                end = min(stop, at + (support.max_tokens if support.chunks else 1))
            else:
                end = self._first_pass(first, stop)
            last = min(end, stop) - at
            wanted = range(min(max(0, stop - span.logits - at), last), last)
            result = self._caller.run(rows, batch, end - at, wanted)
            parts.append(result.logits)
            at, shift, batch = end, shift + result.shift, CacheBatch(result.cache, len(rows), end)
            rows = [
                InputRow(r.contexts, CacheRow(batch, i, at, long, shift, epoch))
                for i, r in enumerate(rows)
            ]
        logits: _Logits = {}
        for index, (row, row_logits) in enumerate(zip(rows, torch.cat(parts, dim=1), strict=True)):
            for twin in row.contexts[1:]:
                twin.borrowed_tokens = stop
            for context in row.contexts:
                logits[context] = row_logits
                if batch and support.batching is not Batching.UNCACHED:
                    context.state = CacheRow(batch, index, at, long, shift, epoch)
        return logits

    def _first_pass(self, context: Context, stop: int) -> int:
        """How many tokens to read into an empty cache. That may be more than `stop`."""
        support, end = self._support, stop
        if support.batching is not Batching.UNCACHED and (
            support.chunks or support.max_tokens == 1
        ):
            end = min(stop, support.max_tokens)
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
        if self._support.batching is Batching.PADDED and not caches.can_pad(cache):
            raise TypeError("This cache cannot be padded.")
        if self._support.batching is not Batching.UNCACHED and cache is None:
            raise TypeError("This model returns no cache.")
        return size_of(cache)
