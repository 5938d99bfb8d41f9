"""Logits processors: what a sample's own history does to its next token."""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import torch

from rollout_grpc.model.devices import to_device


@dataclass
class LogitEdits:
    """What a step's processors ask for, by row. Each kind is applied to all its rows at once."""

    penalties: dict[int, RepetitionPenalty] = field(default_factory=dict)
    forced: dict[int, int] = field(default_factory=dict)
    """The token to take. It keeps the model's logprob, and nothing is truncated."""

    def apply(self, scores: torch.Tensor) -> None:
        """In place, before the temperature."""
        if not self.penalties:
            return
        factors = [penalty.factor for penalty in self.penalties.values()]
        tokens = [penalty.seen for penalty in self.penalties.values()]
        counts, device = [len(seen) for seen in tokens], scores.device
        rows = to_device(np.repeat(list(self.penalties), counts), device)
        token_ids = to_device(np.frombuffer(bytearray().join(tokens), np.int64), device)
        penalty = to_device(np.repeat(np.array(factors, np.float32), counts), device)
        seen = scores[rows, token_ids]
        scores[rows, token_ids] = torch.where(seen > 0, seen / penalty, seen * penalty)


class LogitsProcessor(Protocol):
    """Each sample has its own. It has been told of every earlier token before it is asked."""

    def edit(self, edits: LogitEdits, row: int) -> None:
        """Says what to do to the next token's logits. It changes no state, and may be repeated."""

    def advance(self, token_id: int) -> bool:
        """Takes note of the sampled token. Returns whether the sample is complete with it."""


class Script:
    """Replays a completion."""

    def __init__(self, token_ids: Sequence[int]) -> None:
        self._token_ids, self._position = token_ids, 0

    def edit(self, edits: LogitEdits, row: int) -> None:
        edits.forced[row] = self._token_ids[self._position]

    def advance(self, token_id: int) -> bool:
        self._position += 1
        return self._position == len(self._token_ids)


class RepetitionPenalty:
    def __init__(self, penalty: float, prompt: Iterable[int]) -> None:
        self.factor = min(max(penalty, 1e-30), 1e30)
        self.seen = array("q", set(prompt))
        """It only grows, so a copy on the device needs only what is new."""

    def edit(self, edits: LogitEdits, row: int) -> None:
        edits.penalties[row] = self

    def advance(self, token_id: int) -> bool:
        # A repeated entry writes the same value twice, which is cheaper than a set for each sample.
        self.seen.append(token_id)
        return False
