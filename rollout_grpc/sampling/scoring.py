"""Turns a step's rows of logits into the logprobs and ranks of given tokens."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from rollout_grpc.model.devices import to_device, to_host
from rollout_grpc.sampling.logits import Top, most_likely, row_sums, temper


class Targets(NamedTuple):
    """One sequence's tokens, each with a row of logits."""

    token_ids: Sequence[int]
    k: int
    temperature: float


class ScoredTokens(NamedTuple):
    """By row. A row whose logits were not finite has a logprob of NaN."""

    logprobs: list[float]
    ranks: list[int]
    tops: dict[int, Top]


class Scoring:
    """One step's scoring. Making it queues the work on the device, and overwrites `logits`."""

    def __init__(self, logits: torch.Tensor, sequences: Sequence[Targets]) -> None:
        rows = [(token, s.k, s.temperature) for s in sequences for token in s.token_ids]
        token_ids, self._counts, temperatures = zip(*rows, strict=True)
        scores = logits.float()
        temper(scores, np.array(temperatures, float))
        own = scores.gather(1, to_device(token_ids, scores.device)[:, None])
        self._ranks = to_host((scores > own).sum(-1, dtype=torch.int32) + 1)
        normaliser = row_sums(scores.exp()).log()
        self._logprobs = to_host((own - normaliser)[:, 0])
        self._tops = list(most_likely(scores, normaliser, self._counts, range(len(rows))))

    def read(self) -> ScoredTokens:
        """Once the device is done."""
        tops = {row: top for part in self._tops for row, top in part.read(self._counts)}
        return ScoredTokens(self._logprobs.tolist(), self._ranks.tolist(), tops)
