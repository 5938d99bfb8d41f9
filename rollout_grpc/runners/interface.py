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

    token_ids: Sequence[int]
    """The whole sequence so far."""
    lora: Lora | None = None
    images: PlacedImages | None = None
    routing: RoutedExperts | None = None
    """If given, the runner adds to it whenever it returns logits for the sequence."""
    state: object = None
    """The runner's. Whoever takes the sequence's slots away drops it."""
    borrowed_tokens: int = 0
    """How many tokens the runner took from an identical sequence, beyond shared slots."""


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """What a runner can do, and what that costs. The engine knows nothing else about it."""

    summary: str
    """For the operator: the operators in use."""
    bytes_per_token: int
    """What one cache slot costs."""
    bytes_per_sequence: int = 0
    """Convolutional and recurrent state."""
    shares_prefixes: bool
    """Sequences can read each other's slots. If not, slots only count the runner's memory."""
    chunked_prefill: bool
    fixed_batches: bool = False
    """A running sequence that sits out a step costs a copy of its cache."""
    takes_future_tokens: bool
    """A span may name a token that is still on the device."""
    takes_drafts: bool = False
    """A span may end in drafted tokens, and the sequence may then be cut back."""
    batch_invariant: bool
    """A token's logits are the same bits in every batch, with or without an adapter."""

    @property
    def pools_states(self) -> bool:
        """Its spans name recurrent states, as a hybrid model's do on the paged runner."""
        return self.shares_prefixes and self.bytes_per_sequence > 0


class Runner(Protocol):
    @property
    def capabilities(self) -> Capabilities: ...

    def allocate(self, slots: int, states: int = 0) -> None:
        """Replaces the cache with an empty one, and frees the old one's memory.

        The spans of a hybrid model may then name the recurrent states from 1 to `states`.
        """

    def forget(self) -> None:
        """Drops what it computed for later sequences to use, since the weights may have changed."""

    def forward(
        self,
        spans: Sequence[Span],
        contexts: Sequence[Context],
        future_tokens: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Fills the spans' slots. Returns the `[rows, vocabulary]` logits that they ask for.

        It need not wait for the device. `future_tokens` are those that the spans name as `~i`.
        """
