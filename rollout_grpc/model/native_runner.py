"""Runs any model on its own cache, the way `generate` would, in a batch that keeps changing."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import torch
from transformers import PreTrainedModel

from rollout_grpc.core.plan import Span
from rollout_grpc.model import cohorts, native_cache
from rollout_grpc.model.cohorts import Batching, Cohort, Seat
from rollout_grpc.model.conventions import rotary_threshold
from rollout_grpc.model.passes import Passes, Row
from rollout_grpc.model.routing import RouteRecorder
from rollout_grpc.model.runner import Context
from rollout_grpc.model.vision import Vision

_Logits = dict[Context, torch.Tensor]


@dataclass(frozen=True)
class Manner:
    """What a model can be asked to do with its cache."""

    batching: Batching
    chunks: bool
    """It can add several tokens at once to a cache that holds some."""
    max_tokens: int
    """The most tokens in a pass, where there is a choice."""


class NativeRunner:
    """Implements `Runner`. Slots only count its memory, so no two sequences may share one.

    A prompt is read without padding, once for all the sequences in a step that have it. They then
    join a cohort, which takes one token for each of its rows in every pass.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        manner: Manner,
        routes: str,
        recorder: RouteRecorder,
        vision: Vision | None,
    ) -> None:
        self._passes = Passes(model, manner.batching, recorder, vision)
        self._manner, self._vision, self._device = manner, vision, model.device
        self._threshold = rotary_threshold(model.config)
        self._image_token = getattr(model.config, "image_token_id", None)
        self.summary = f"{routes}; {manner.batching.value}"
        if not manner.chunks and manner.batching is not Batching.UNCACHED:
            self.summary += ", and a prompt is read in one pass"
        self.batch_invariant = manner.max_tokens == 1
        short, long = (self._cache_bytes(length) for length in (2, 10))
        growth = (long - short) // 8
        self.bytes_per_token = max(1, growth * cohorts.MAX_PADDING)
        self.bytes_per_sequence = max(0, short - 2 * growth)
        """Convolutional and recurrent state."""

    def allocate(self, slots: int) -> None:
        """Caches come and go with their sequences."""

    def forget(self) -> None:
        if self._vision:
            self._vision.forget()

    def forward(self, spans: Sequence[Span], contexts: Sequence[Context]) -> torch.Tensor:
        stepping: dict[Hashable, dict[Seat, Context]] = defaultdict(dict)
        fresh: dict[Hashable, dict[Hashable, list[Context]]] = defaultdict(dict)
        logits: _Logits = {}
        left: set[Cohort] = set()
        # A span without logits is put off, and read together with the next one.
        wanted = {c: span for span, c in zip(spans, contexts, strict=True) if span.logits}
        for context, span in wanted.items():
            stop, long, placed = len(span.slots), self._is_long(context), context.images
            # It is given back after the pass, so that a pass that fails leaves nothing half done.
            seat, context.state = context.state, None
            if not (isinstance(seat, Seat) and seat.long == long and seat.length <= span.start):
                images = placed and (placed.images.key, placed.starts)
                alike = fresh[stop, span.logits, context.lora, long]
                read = context.token_ids[: max(stop, self._first_pass(context, stop))]
                alike.setdefault((tuple(read), images), []).append(context)
                continue
            left.add(seat.cohort)
            if stop - seat.length == 1:
                stepping[context.lora, long][seat] = context
            else:
                cohorts.assemble([seat], self._manner.batching, self._device)
                logits |= self._read([Row([context], seat)], span)

        for alike in fresh.values():
            rows = [Row(twins) for twins in alike.values()]
            logits |= self._begin(rows, wanted[rows[0].contexts[0]])
        for members in stepping.values():
            logits |= self._step(members)
        for cohort in left:
            cohorts.compact(cohort, self._manner.batching, self._device)
        return torch.cat([logits[context] for context in wanted]) if wanted else torch.empty(0, 0)

    def _step(self, members: dict[Seat, Context]) -> _Logits:
        logits: _Logits = {}
        batching = self._manner.batching
        for seats in cohorts.companies([*members], batching):
            cohort = cohorts.assemble(seats, batching, self._device)
            seats.sort(key=lambda seat: seat.row)
            rows = [Row([members[seat]], seat) for seat in seats]
            result = self._passes.run(rows, cohort, 1, range(1))
            cohort.cache, cohort.width = result.cache, cohort.width + 1
            for seat, row_logits in zip(seats, result.logits, strict=True):
                seat.length += 1
                members[seat].state, logits[members[seat]] = seat, row_logits
        return logits

    def _begin(self, rows: list[Row], span: Span) -> _Logits:
        """Reads equally long sequences from their start, in batches where it can."""
        alone = self._manner.batching is Batching.ALONE
        size = 1 if alone else max(1, self._manner.max_tokens // len(span.slots))
        batches = [[row] for row in rows if row.contexts[0].images]
        texts = [row for row in rows if not row.contexts[0].images]
        batches += [texts[at : at + size] for at in range(0, len(texts), size)]
        logits: _Logits = {}
        for batch in batches:
            logits |= self._read(batch, span)
        for row in rows:
            for twin in row.contexts[1:]:
                twin.borrowed_tokens = len(span.slots)
        return logits

    def _read(self, rows: list[Row], span: Span) -> _Logits:
        """Brings rows of one length to the end of `span`. Either none has a seat, or all have."""
        first, seat = rows[0].contexts[0], rows[0].seat
        stop, manner = len(span.slots), self._manner
        at, cohort, shift = (seat.length, seat.cohort, seat.shift) if seat else (0, None, 0)
        long, parts = self._is_long(first), []
        while at < stop:
            if cohort:
                end = min(stop, at + (manner.max_tokens if manner.chunks else 1))
            else:
                end = self._first_pass(first, stop)
            last = min(end, stop) - at
            wanted = range(min(max(0, stop - span.logits - at), last), last)
            result = self._passes.run(rows, cohort, end - at, wanted)
            parts.append(result.logits)
            at, shift, cohort = end, shift + result.shift, Cohort(result.cache, len(rows), end)
            rows = [Row(r.contexts, Seat(cohort, i, at, long, shift)) for i, r in enumerate(rows)]
        logits: _Logits = {}
        for index, (row, row_logits) in enumerate(zip(rows, torch.cat(parts, dim=1), strict=True)):
            for context in row.contexts:
                logits[context] = row_logits
                if cohort and manner.batching is not Batching.UNCACHED:
                    context.state = Seat(cohort, index, at, long, shift)
        return logits

    def _first_pass(self, context: Context, stop: int) -> int:
        """How many tokens to read into an empty cache. That may be more than `stop`."""
        manner, end = self._manner, stop
        if manner.batching is not Batching.UNCACHED and (manner.chunks or manner.max_tokens == 1):
            end = min(stop, manner.max_tokens)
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
        rows = [Row([Context([*range(length)])])]
        cache = self._passes.run(rows, None, length, range(length - 1, length)).cache
        if self._manner.batching is Batching.PADDED and not native_cache.can_pad(cache):
            raise TypeError("This cache cannot be padded.")
        if self._manner.batching is not Batching.UNCACHED and cache is None:
            raise TypeError("This model returns no cache.")
        return native_cache.size_of(cache)
