"""The one interface that the front doors speak to."""

from collections.abc import AsyncGenerator
from typing import Protocol

from rollout_grpc.core.generation import GenerateRequest, Sample
from rollout_grpc.core.info import ServerInfo
from rollout_grpc.core.scoring import ScoreRequest, Scores
from rollout_grpc.engine.updates import Weights


class Backend(Protocol):
    """Its methods raise `RolloutError`s. Closing one of its generators stops the work."""

    @property
    def weights(self) -> Weights: ...

    async def info(self) -> ServerInfo: ...

    def generate(self, request: GenerateRequest) -> AsyncGenerator[Sample, None]:
        """The pieces of all `request.n` samples. A piece may be of any size."""

    def score(self, request: ScoreRequest) -> AsyncGenerator[Scores, None]:
        """The scored positions, in order."""

    async def close(self) -> None:
        """Fails the calls that are still open, and frees the model."""
