"""The two kinds of sequence that the engine runs, and the results that they build up."""

import time
from typing import NamedTuple

from rollout_grpc.core.errors import ConflictError, ServerError
from rollout_grpc.core.generation import FinishReason, GenerateRequest, Resumption, Sample
from rollout_grpc.core.scoring import ScoreRequest, Scores
from rollout_grpc.engine.output_queue import CAPACITY, Outbox
from rollout_grpc.model.experts import RoutedExperts
from rollout_grpc.multimodal.placeholders import PlacedImages
from rollout_grpc.runners.interface import Context
from rollout_grpc.sampling.randomness import uniforms
from rollout_grpc.sampling.sampler import Draw, DrawRequest
from rollout_grpc.sampling.scoring import Positions, Targets
from rollout_grpc.scheduling.sequence import Sequence
from rollout_grpc.tokenization.detokenizer import Detokenizer


class Prompt(NamedTuple):
    """As the model reads it."""

    token_ids: tuple[int, ...]
    images: PlacedImages | None = None
    keys: tuple[int, ...] = ()
    """What the prefix cache knows its first tokens by, if not by their ids."""


class _Job(Sequence):
    context: Context
    resumed = False

    @property
    def under_way(self) -> bool:
        """Whether its caller may have had results, from this engine or from one that died."""
        return self.started or self.resumed

    def release(self) -> None:
        super().release()
        self.context.state = None


class SampleJob(_Job):
    """One of a request's `n` samples."""

    def __init__(
        self,
        request: GenerateRequest,
        outbox: Outbox,
        *,
        prompt: Prompt,
        sample: Resumption,
        seed: int,
        max_length: int,
        stop_token_ids: frozenset[int],
        text: Detokenizer,
    ) -> None:
        tokens = prompt.token_ids + sample.token_ids
        super().__init__(tokens, len(tokens) - 1, request.adapter, prompt.keys)
        self.request, self.outbox = request, outbox
        self.context = Context(self.token_ids, images=prompt.images)
        if request.return_routed_experts:
            self.context.routing = RoutedExperts(known=len(tokens) - 1 if sample.token_ids else 0)
        self.arrived = time.monotonic()
        self.prompt_tokens = len(prompt.token_ids)
        self.finish_reason: FinishReason | None = None
        self._index, self._seed = sample.index, seed
        self._max_length, self._stop_token_ids = max_length, stop_token_ids
        self._script = request.script[sample.index] if request.script else None
        self._unsent_prompt = prompt.token_ids if request.return_prompt_token_ids else ()
        self._text = text
        self._draws: list[Draw] = []
        self._versions: list[int] = []
        self._numbers = 0
        if sample.token_ids:
            self.resumed = True
            for token in sample.token_ids:
                text.add(token)
            text.take(last=False)
            self._unsent_prompt = ()

    @property
    def done(self) -> bool:
        return self.finish_reason is not None

    def draw_request(self) -> DrawRequest:
        request, position = self.request, len(self.token_ids)
        return DrawRequest(
            request.sampling,
            uniforms(self._seed, self._index, position),
            self.token_ids,
            request.top_logprobs,
            request.return_sampling_mask,
            self._script[position - self.prompt_tokens] if self._script else None,
        )

    def advance(self, draw: Draw | None, policy_version: int) -> None:
        if draw is None:
            raise _not_finite(self.logits_from, policy_version)
        self.token_ids.append(draw.token_id)
        self.logits_from += 1
        self._draws.append(draw)
        self._versions.append(policy_version)
        self._numbers += 3 + 2 * len(draw.top.token_ids) + len(draw.mask)
        script_ended = self._script and len(self.token_ids) == self.prompt_tokens + len(
            self._script
        )
        if self._text.add(draw.token_id) or draw.token_id in self._stop_token_ids or script_ended:
            self.finish_reason = FinishReason.STOP
        elif len(self.token_ids) >= self._max_length:
            self.finish_reason = FinishReason.LENGTH

    def publish(self) -> None:
        """Delivers a piece if one is due. A very large sample leaves in pieces, asked or not."""
        routing = self.context.routing
        numbers = self._numbers + (routing.untaken_numbers if routing else 0)
        if not (self.done or self.request.stream or numbers > CAPACITY // 8):
            return
        draws, request = self._draws, self.request
        piece = Sample(
            index=self._index,
            token_ids=tuple(draw.token_id for draw in draws),
            logprobs=tuple(draw.logprob for draw in draws),
            policy_versions=tuple(self._versions),
            top_logprobs=tuple(draw.top for draw in draws) if request.top_logprobs else (),
            sampling_masks=tuple(d.mask for d in draws) if request.return_sampling_mask else (),
            text=self._text.take(last=self.done),
            finish_reason=self.finish_reason,
            prompt_tokens=self.prompt_tokens if self.done else 0,
            cached_prompt_tokens=min(self.cached_tokens, self.prompt_tokens) if self.done else 0,
            prompt_token_ids=self._unsent_prompt,
            routed_experts=routing.take() if routing else (),
        )
        self.outbox.deliver(piece, numbers)
        self._draws, self._versions, self._numbers, self._unsent_prompt = [], [], 0, ()

    def abort(self) -> None:
        self.finish_reason = FinishReason.ABORT
        self.publish()


class ScoreJob(_Job):
    def __init__(self, request: ScoreRequest, outbox: Outbox, prompt: Prompt) -> None:
        start = request.start + len(prompt.token_ids) - len(request.token_ids)
        super().__init__(prompt.token_ids[:-1], start - 1, request.adapter, prompt.keys)
        self.request, self.outbox = request, outbox
        # With the last token, as a trainer reads it: the length can decide the rotary frequencies.
        self.context = Context(list(prompt.token_ids), images=prompt.images)
        self.prompt_tokens = len(self.token_ids)
        self._scores: Scores | None = None

    @property
    def done(self) -> bool:
        return self.logits_from == len(self.token_ids)

    def targets(self, count: int) -> Targets:
        """The next `count` positions."""
        first = self.logits_from + 1
        token_ids = self.context.token_ids[first : first + count]
        return Targets(token_ids, self.request.k, self.request.temperature)

    def advance(self, count: int, positions: Positions | None, policy_version: int) -> None:
        if positions is None:
            raise _not_finite(self.logits_from + count - 1, policy_version)
        self.logits_from += count
        self._scores = Scores(positions, policy_version)

    def publish(self) -> None:
        if scores := self._scores:
            self.outbox.deliver(scores, len(scores.positions) * (8 + 2 * self.request.k))
        self._scores = None

    def abort(self) -> None:
        self.outbox.deliver(ConflictError("The call was aborted before all of it was scored."))


Job = SampleJob | ScoreJob


def _not_finite(position: int, policy_version: int) -> ServerError:
    return ServerError(
        f"The model's logits were NaN or infinite by position {position}, under policy version "
        f"{policy_version}. The weights may have diverged, or overflowed the served dtype."
    )
