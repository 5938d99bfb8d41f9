"""What the engine needs from whatever runs the model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch

from rollout_grpc.model.experts import RoutedExperts
from rollout_grpc.model.lora import Lora
from rollout_grpc.multimodal.placeholders import PlacedImages
from rollout_grpc.scheduling.plan import Span


@dataclass(slots=True, eq=False)
class Context:
    """What one sequence's spans are computed under. It is one object for the sequence's life."""

    token_ids: list[int]
    """The whole sequence so far."""
    lora: Lora | None = None
    images: PlacedImages | None = None
    routing: RoutedExperts | None = None
    """If given, the runner adds to it whenever it returns logits for the sequence."""
    state: object = None
    """The runner's. Whoever takes the sequence's slots away drops it."""
    borrowed_tokens: int = 0
    """How many tokens the runner took from an identical sequence, beyond shared slots."""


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
        """Replaces the cache with an empty one, and frees the old one's memory."""

    def forget(self) -> None:
        """Drops what it computed for later sequences to use, since the weights may have changed."""

    def forward(self, spans: Sequence[Span], contexts: Sequence[Context]) -> torch.Tensor:
        """Fills the spans' slots. Returns the `[rows, vocabulary]` logits that they ask for."""
