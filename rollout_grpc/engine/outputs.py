"""Results as the engine leaves them: arrays, which become a reply's values when they are sent."""

from __future__ import annotations

from array import array
from dataclasses import dataclass, field

from rollout_grpc.core.generation import FinishReason, Sample, TopLogprobs
from rollout_grpc.core.scoring import ScoredPosition, Scores
from rollout_grpc.model.experts import Experts
from rollout_grpc.sampling.logits import Top
from rollout_grpc.sampling.sampler import Mask
from rollout_grpc.tokenization.detokenizer import Detokenizer


@dataclass(slots=True)
class SampleOutput:
    """A piece of a sample."""

    index: int
    detokenizer: Detokenizer | None
    """The reader's, to make the text with. None if the engine has needed the text for itself."""
    prompt_token_ids: tuple[int, ...] = ()
    token_ids: array[int] = field(default_factory=lambda: array("q"))
    logprobs: array[float] = field(default_factory=lambda: array("f"))
    versions: array[int] = field(default_factory=lambda: array("Q"))
    raw_logprobs: list[float] = field(default_factory=list)
    entropies: list[float] = field(default_factory=list)
    tops: list[Top] = field(default_factory=list)
    masks: list[Mask] = field(default_factory=list)
    experts: list[Experts] = field(default_factory=list)
    text: str = ""
    finish_reason: FinishReason | None = None
    prompt_tokens: int = 0
    cached_prompt_tokens: int = 0
    numbers: int = 0

    def to_piece(self) -> Sample:
        """Call it once for each of a sample's outputs, in their order."""
        text = self.text
        if self.detokenizer:
            self.detokenizer.extend(self.token_ids)
            text = self.detokenizer.take(last=self.finish_reason is not None)
        positions = (layers for part in self.experts for layers in part.tolist())
        return Sample(
            index=self.index,
            token_ids=tuple(self.token_ids),
            logprobs=tuple(self.logprobs),
            policy_versions=tuple(self.versions),
            top_logprobs=tuple(map(_top_logprobs, self.tops)),
            sampling_masks=tuple(tuple(mask.tolist()) for mask in self.masks),
            text=text,
            finish_reason=self.finish_reason,
            prompt_tokens=self.prompt_tokens,
            cached_prompt_tokens=self.cached_prompt_tokens,
            prompt_token_ids=self.prompt_token_ids,
            routed_experts=tuple(tuple(map(tuple, layers)) for layers in positions),
            raw_logprobs=tuple(self.raw_logprobs),
            entropies=tuple(self.entropies),
        )


@dataclass(slots=True)
class ScoreOutput:
    """Consecutive scored positions."""

    logprobs: list[float]
    ranks: list[int]
    tops: list[Top]
    version: int
    numbers: int

    def to_piece(self) -> Scores:
        positions = map(ScoredPosition, self.logprobs, self.ranks, map(_top_logprobs, self.tops))
        return Scores(tuple(positions), self.version)


Output = SampleOutput | ScoreOutput


def _top_logprobs(top: Top) -> TopLogprobs:
    return TopLogprobs(tuple(top.token_ids.tolist()), tuple(top.logprobs.tolist()))
