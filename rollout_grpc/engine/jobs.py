"""The two kinds of sequence that the engine runs, and the results that they build up."""

from collections.abc import Callable

import torch

from rollout_grpc.core.errors import RolloutError, ServerError
from rollout_grpc.core.generation import FinishReason, GenerateRequest, Sample
from rollout_grpc.core.scoring import ScoreRequest, Scores
from rollout_grpc.model.randomness import uniforms
from rollout_grpc.model.sampling import Draw, DrawRequest
from rollout_grpc.model.scoring import score
from rollout_grpc.model.text import TextStream
from rollout_grpc.scheduling.sequence import Sequence

Result = Sample | Scores | RolloutError
Deliver = Callable[[Result], None]
"""Called on the engine's thread. It must not block."""


class SampleJob(Sequence):
    """One of a request's `n` samples."""

    def __init__(
        self,
        request: GenerateRequest,
        deliver: Deliver,
        *,
        prompt: tuple[int, ...],
        index: int,
        seed: int,
        max_length: int,
        stop_token_ids: frozenset[int],
        text: TextStream,
    ) -> None:
        super().__init__(prompt, len(prompt) - 1, request.min_policy_version)
        self.deliver = deliver
        self.finish_reason: FinishReason | None = None
        self._request = request
        self._prompt_tokens = len(prompt)
        self._index, self._seed = index, seed
        self._max_length, self._stop_token_ids = max_length, stop_token_ids
        self._text = text
        self._draws: list[Draw] = []
        self._versions: list[int] = []

    @property
    def done(self) -> bool:
        return self.finish_reason is not None

    def draw_request(self) -> DrawRequest:
        request = self._request
        dice = uniforms(self._seed, self._index, len(self.token_ids))
        return DrawRequest(
            request.sampling,
            dice,
            self.token_ids,
            request.top_logprobs,
            request.return_sampling_mask,
        )

    def advance(self, draw: Draw | None, policy_version: int) -> Sample | None:
        """Takes the next token, and returns a piece if one is due."""
        if draw is None:
            raise _not_finite(self.logits_from, policy_version)
        self.token_ids.append(draw.token_id)
        self.logits_from += 1
        self._draws.append(draw)
        self._versions.append(policy_version)
        if self._text.add(draw.token_id) or draw.token_id in self._stop_token_ids:
            self.finish_reason = FinishReason.STOP
        elif len(self.token_ids) >= self._max_length:
            self.finish_reason = FinishReason.LENGTH
        return self._piece() if self.done or self._request.stream else None

    def abort(self) -> Sample:
        self.finish_reason = FinishReason.ABORT
        return self._piece()

    def _piece(self) -> Sample:
        draws, versions, request = self._draws, self._versions, self._request
        self._draws, self._versions = [], []
        return Sample(
            index=self._index,
            token_ids=tuple(draw.token_id for draw in draws),
            logprobs=tuple(draw.logprob for draw in draws),
            policy_versions=tuple(versions),
            top_logprobs=tuple(draw.top for draw in draws) if request.top_logprobs else (),
            sampling_masks=tuple(d.mask for d in draws) if request.return_sampling_mask else (),
            text=self._text.take(last=self.done),
            finish_reason=self.finish_reason,
            prompt_tokens=self._prompt_tokens if self.done else 0,
            cached_prompt_tokens=self.cached_tokens if self.done else 0,
        )


class ScoreJob(Sequence):
    def __init__(self, request: ScoreRequest, deliver: Deliver) -> None:
        super().__init__(request.token_ids[:-1], request.start - 1, request.min_policy_version)
        self.deliver = deliver
        self._request = request

    @property
    def done(self) -> bool:
        return self.logits_from == len(self.token_ids)

    def advance(self, logits: torch.Tensor, policy_version: int) -> Scores:
        """Scores the next `len(logits)` positions."""
        request, first = self._request, self.logits_from + 1
        targets = request.token_ids[first : first + len(logits)]
        positions = score(logits, targets, request.k, request.temperature)
        if positions is None:
            raise _not_finite(self.logits_from + len(logits) - 1, policy_version)
        self.logits_from += len(logits)
        return Scores(positions, policy_version)


Job = SampleJob | ScoreJob


def _not_finite(position: int, policy_version: int) -> ServerError:
    return ServerError(
        f"The model's logits were NaN or infinite by position {position}, under policy version "
        f"{policy_version}. The weights may have diverged, or overflowed the served dtype."
    )
