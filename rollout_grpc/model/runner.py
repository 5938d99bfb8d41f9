"""What the engine needs from whatever runs the model."""

from collections.abc import Sequence
from typing import Protocol

import torch

from rollout_grpc.core.plan import Span


class Runner(Protocol):
    @property
    def summary(self) -> str:
        """For the operator: the routes in use."""

    @property
    def batch_invariant(self) -> bool:
        """Whether a token's logits are the same bits in every batch."""

    @property
    def bytes_per_token(self) -> int:
        """What one cache slot costs."""

    def allocate(self, slots: int) -> None:
        """Replaces the cache with an empty one."""

    def forward(self, spans: Sequence[Span]) -> torch.Tensor:
        """Fills the spans' slots. Returns the `[rows, vocabulary]` logits that they ask for."""
