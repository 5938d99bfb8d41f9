"""What a caller asks of `ScoreTopK`, and what comes back."""

from dataclasses import dataclass

from rollout_grpc.core import limits
from rollout_grpc.core.checks import check_count, check_real, check_token_ids
from rollout_grpc.core.errors import InvalidRequestError
from rollout_grpc.core.generation import TopLogprobs


@dataclass(frozen=True, slots=True, kw_only=True)
class ScoreRequest:
    """Scores the positions from `start` on, each given the tokens before it."""

    token_ids: tuple[int, ...]
    start: int = 1
    k: int = 0
    temperature: float = 1.0
    min_policy_version: int = 0
    adapter: str = ""
    images: tuple[bytes, ...] = ()
    request_id: str = ""
    first_start: int | None = None
    """Not on the wire. For a call that began elsewhere, the `start` that its images precede."""

    def __post_init__(self) -> None:
        limits.check_lengths(self)
        limits.check_image_bytes(self.images)
        check_token_ids("token_ids", self.token_ids)
        check_count("start", self.start, low=1)
        check_count("k", self.k)
        limits.check_top_logprobs("k", self.k)
        check_real("temperature", self.temperature, allow_zero=False)
        check_count("min_policy_version", self.min_policy_version, bits=64)
        if self.start >= len(self.token_ids):
            raise InvalidRequestError(
                f"There is nothing to score: start is {self.start}, and token_ids has "
                f"{len(self.token_ids)} tokens. It needs more than start.",
                "start",
            )


@dataclass(frozen=True, slots=True)
class ScoredPosition:
    """The given token's logprob and rank (1 is the most likely), and the top k beside it."""

    logprob: float
    rank: int
    top: TopLogprobs


@dataclass(frozen=True, slots=True)
class Scores:
    """Consecutive positions, all scored by one version of the weights."""

    positions: tuple[ScoredPosition, ...]
    policy_version: int
