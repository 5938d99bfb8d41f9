"""The two kinds of sequence that the engine runs, and how a step's results move them on."""

import math
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from rollout_grpc.core.errors import ConflictError, InvalidRequestError
from rollout_grpc.core.generation import FinishReason, GenerateRequest, Resumption
from rollout_grpc.core.scoring import ScoreRequest
from rollout_grpc.core.sizes import position_numbers, routing_numbers, token_numbers
from rollout_grpc.engine.output_queue import PIECE_NUMBERS, Outbox
from rollout_grpc.engine.outputs import SampleOutput, ScoreOutput
from rollout_grpc.model.experts import RoutedExperts
from rollout_grpc.multimodal.placeholders import PlacedImages
from rollout_grpc.runners.interface import Context
from rollout_grpc.sampling.grammar import GrammarMatch
from rollout_grpc.sampling.logits import NO_TOP
from rollout_grpc.sampling.processors import LogitsProcessor
from rollout_grpc.sampling.randomness import random_stream
from rollout_grpc.sampling.sampler import NO_MASK, SampledTokens, SampleSettings
from rollout_grpc.sampling.scoring import ScoredTokens, Targets
from rollout_grpc.scheduling.plan import Span
from rollout_grpc.scheduling.sequence import Sequence
from rollout_grpc.tokenization.detokenizer import Detokenizer

_TOKEN_NUMBERS = token_numbers()


class Prompt(NamedTuple):
    """As the model reads it."""

    token_ids: tuple[int, ...]
    images: PlacedImages | None = None
    cache_keys: Mapping[int, int] | None = None

    def key(self, adapter: str) -> int:
        """The same for the prompts that the prefix cache would take for one."""
        return hash((self.token_ids, tuple((self.cache_keys or {}).values()), adapter))


class _Job(Sequence):
    __slots__ = (
        "context", "is_due", "restarted", "resumed",
    )  # fmt: skip

    def __init__(
        self, prompt: Prompt, token_ids: tuple[int, ...], logits_from: int, adapter: str
    ) -> None:
        self.context = Context(prompt.token_ids, images=prompt.images)
        super().__init__(token_ids, logits_from, adapter, prompt.cache_keys)
        self.is_due = False
        """It has a piece to publish."""
        self.resumed = False
        self.restarted = False
        """Its unfinished prefill was dropped with the cache, and it has given no result since."""

    @property
    def under_way(self) -> bool:
        """Whether its caller may have had results, from this engine or from one that died."""
        return self.started or self.resumed

    def flush(self) -> None:
        """Only a sample holds back results that its caller may want."""

    def release(self) -> None:
        super().release()
        self.context.state = None


class SampleJob(_Job):
    """One of a request's `n` samples."""

    __slots__ = (
        "_output", "_plain", "_stop_token_ids", "_text", "arrived", "finish_reason", "outbox",
        "prompt_key", "prompt_tokens", "random_stream", "request", "settings",
    )  # fmt: skip

    def __init__(
        self,
        request: GenerateRequest,
        outbox: Outbox,
        *,
        prompt: Prompt,
        prompt_key: int,
        sample: Resumption,
        seed: int,
        max_length: int,
        stop_token_ids: frozenset[int],
        text: Detokenizer,
        processors: list[LogitsProcessor],
    ) -> None:
        tokens, params = prompt.token_ids + sample.token_ids, request.sampling
        super().__init__(prompt, tokens, len(tokens) - 1, request.adapter)
        self.context.token_ids = self.token_ids
        if request.return_routed_experts:
            self.context.routing = RoutedExperts(known=len(tokens) - 1 if sample.token_ids else 0)
        self.request, self.outbox = request, outbox
        self.random_stream = random_stream(seed, sample.index)
        self.arrived = time.monotonic()
        self.prompt_tokens = len(prompt.token_ids)
        self.prompt_key = prompt_key
        self.finish_reason: FinishReason | None = None
        self.max_length, self._stop_token_ids = max_length, stop_token_ids

        self.settings = SampleSettings(
            params,
            processors,
            request.top_logprobs,
            request.return_sampling_mask,
            request.return_raw_logprobs,
            request.return_entropy,
        )

        # Text is made by the reader, unless a stop string has to be found in it.
        self._text = text if params.stop else None
        self._output = SampleOutput(sample.index, None if params.stop else text)
        if sample.token_ids:
            self.resumed = True
            text.resume(sample.token_ids, sample.characters)
        elif request.return_prompt_token_ids:
            self._output.prompt_token_ids = prompt.token_ids
        self._plain = not (
            processors
            or params.stop
            or request.top_logprobs
            or request.return_sampling_mask
            or request.return_routed_experts
            or request.return_raw_logprobs
            or request.return_entropy
        )

    @property
    def done(self) -> bool:
        return self.finish_reason is not None

    def propose(self, draft: list[int]) -> None:
        """Has the next step check these guesses at the next tokens. They change no result."""
        self.draft = draft

    def forced_tokens(self) -> list[int]:
        """A draft that is certain: what its grammar forces after the tokens that it has taken."""
        matches = (each for each in self.settings.processors if isinstance(each, GrammarMatch))
        return next(map(GrammarMatch.forced_tokens, matches), [])

    def settings_by_row(self, span: Span) -> list[SampleSettings]:
        """For the row after its last token, and for the one after each drafted token."""
        settings = self.settings
        if span.logits == 1 or not settings.processors:
            return [settings] * span.logits
        draft = span.token_ids[1 - span.logits :]
        return [settings, *(replace(settings, drafted=draft[:n]) for n in range(1, span.logits))]

    def expect(self, row: int) -> None:
        """Lets the next step be planned while this row's token is still on the device."""
        if len(self.token_ids) + 1 < self.max_length:
            self.token_ids.append(~row)

    def advance(self, span: Span, sampled: SampledTokens, row: int, version: int) -> int:
        """Takes the span's tokens from `row` on, for as long as they confirm its draft.

        Returns how many it took. It takes none from logits that were not finite.
        """
        tokens, output, known = self.token_ids, self._output, self.logits_from + 1
        if len(tokens) > known:
            del tokens[known:]
        taken = 0
        while (logprob := sampled.logprobs[row + taken]) <= math.inf:  # Not NaN.
            token = sampled.token_ids[row + taken]
            tokens.append(token)
            output.logprobs.append(logprob)
            output.versions.append(version)
            output.numbers += _TOKEN_NUMBERS
            stops = not self._plain and self._note_more(sampled, row + taken)
            taken += 1
            if stops or token in self._stop_token_ids:
                self.finish_reason = FinishReason.STOP
            elif known + taken >= self.max_length:
                self.finish_reason = FinishReason.LENGTH
            elif taken < span.logits and token == span.token_ids[taken]:
                continue
            # A very large sample leaves in pieces, asked or not.
            if self.finish_reason or self.outbox.wants_more or output.numbers > PIECE_NUMBERS:
                self.is_due = True
            break
        if not taken and row in sampled.dead_ends:
            raise InvalidRequestError(sampled.dead_ends[row])
        self.logits_from += taken
        if taken < span.logits and self.context.routing:
            self.context.routing.discard()
        return taken

    def publish(self) -> None:
        output, stop = self._output, self.logits_from + 1
        output.token_ids = self.token_ids[stop - len(output.logprobs) : stop]
        if self._text:
            output.text = self._text.take(last=self.done)
        if self.finish_reason:
            self.settings.processors = ()  # A call's other samples may go on for long.
            output.finish_reason, output.prompt_tokens = self.finish_reason, self.prompt_tokens
            output.cached_prompt_tokens = min(self.cached_tokens, self.prompt_tokens)
        output.numbers += len(output.prompt_token_ids)
        self._output, self.is_due = SampleOutput(output.index, output.detokenizer), False
        self.outbox.deliver(output)

    def flush(self) -> None:
        """Streams the tokens that have gathered."""
        if self.request.stream and self._output.logprobs:
            self.publish()

    def abort(self) -> None:
        self.finish_reason = FinishReason.ABORT
        self.publish()

    def _note_more(self, sampled: SampledTokens, row: int) -> bool:
        """Records what was asked for with the latest token. Returns whether it ends the sample."""
        output, token = self._output, sampled.token_ids[row]
        top, mask = sampled.tops.get(row, NO_TOP), sampled.masks.get(row, NO_MASK)
        output.numbers += token_numbers(len(top.token_ids), len(mask)) - _TOKEN_NUMBERS
        if self.request.top_logprobs:
            output.tops.append(top)
        if self.request.return_sampling_mask:
            output.masks.append(mask)
        if self.request.return_raw_logprobs:
            output.raw_logprobs.append(sampled.raw[row][0])
            output.numbers += 1
        if self.request.return_entropy:
            output.entropies.append(sampled.raw[row][1])
            output.numbers += 1
        if routing := self.context.routing:
            experts = routing.take(len(self.token_ids) - 1)
            output.experts.append(experts)
            output.numbers += len(experts) * routing_numbers(math.prod(experts.shape[1:]))
        ends = [processor.advance(token) for processor in self.settings.processors]
        return (self._text is not None and self._text.add(token)) or any(ends)


class ScoreJob(_Job):
    def __init__(self, request: ScoreRequest, outbox: Outbox, prompt: Prompt) -> None:
        start = request.start + len(prompt.token_ids) - len(request.token_ids)
        # Its context keeps the last token, as a trainer's does: the length can decide the rotary
        # frequencies.
        super().__init__(prompt, prompt.token_ids[:-1], start - 1, request.adapter)
        self.request, self.outbox = request, outbox
        self.prompt_tokens = len(self.token_ids)
        # One step's result is one piece, so that neither the step nor the piece grows with `k`.
        self.max_logits = max(1, PIECE_NUMBERS // position_numbers(request.k))
        self._output: ScoreOutput | None = None

    @property
    def done(self) -> bool:
        return self.logits_from == len(self.token_ids)

    def targets(self, span: Span) -> Targets:
        token_ids = self.context.token_ids[span.stop + 1 - span.logits : span.stop + 1]
        return Targets(token_ids, self.request.k, self.request.temperature)

    def advance(self, span: Span, scored: ScoredTokens, row: int, version: int) -> int:
        """Takes all of the span's positions from `row` on, or none if any is not finite."""
        stop = row + span.logits
        if any(map(math.isnan, logprobs := scored.logprobs[row:stop])):
            return 0
        tops = [scored.tops.get(each, NO_TOP) for each in range(row, stop)]
        numbers = span.logits * position_numbers(self.request.k)
        self._output = ScoreOutput(logprobs, scored.ranks[row:stop], tops, version, numbers)
        self.logits_from, self.is_due = self.logits_from + span.logits, True
        return span.logits

    def publish(self) -> None:
        if self._output:
            self.outbox.deliver(self._output)
        self._output, self.is_due = None, False

    def abort(self) -> None:
        self.outbox.deliver(ConflictError("The call was aborted before all of it was scored."))


Job = SampleJob | ScoreJob
