"""Turns a step's rows of logits into the logprobs and ranks of given tokens."""

from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

import torch

from rollout_grpc.core.scoring import ScoredPosition
from rollout_grpc.model.devices import to_device
from rollout_grpc.sampling.logits import most_likely, row_sums, temper

Positions = tuple[ScoredPosition, ...]


class Targets(NamedTuple):
    """One sequence's tokens, each with a row of logits."""

    token_ids: Sequence[int]
    k: int
    temperature: float


def score(logits: torch.Tensor, sequences: Sequence[Targets]) -> list[Positions | None]:
    """`None` for a sequence with logits that are not finite. `logits` is overwritten."""
    rows = [(token, s.k, s.temperature) for s in sequences for token in s.token_ids]
    token_ids, counts, temperatures = zip(*rows, strict=True)
    scores = logits.float()
    sound = iter(temper(scores, temperatures))
    own = scores.gather(1, to_device(token_ids, scores.device)[:, None])
    ranks = (scores > own).sum(-1, dtype=torch.int32) + 1
    normaliser = row_sums(scores.exp()).log()
    tops = most_likely(scores, normaliser, counts)
    positions = map(ScoredPosition, (own - normaliser)[:, 0].tolist(), ranks.tolist(), tops)
    results: list[Positions | None] = []
    for sequence in sequences:
        part = tuple(islice(positions, len(sequence.token_ids)))
        results.append(None if False in list(islice(sound, len(part))) else part)
    return results
