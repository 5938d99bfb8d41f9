"""Turns a few rows of logits into the logprobs and ranks of given tokens."""

from collections.abc import Sequence

import torch

from rollout_grpc.core.scoring import ScoredPosition
from rollout_grpc.model.batch import to_device
from rollout_grpc.model.logits import possible, temper


def score(
    logits: torch.Tensor, targets: Sequence[int], k: int, temperature: float
) -> tuple[ScoredPosition, ...] | None:
    """`None` if any row's logits are not finite. `logits` is overwritten."""
    scores = logits.float()
    if not all(temper(scores, [temperature] * len(scores))):
        return None
    own = scores.gather(1, to_device(targets, scores.device)[:, None])
    ranks = (scores > own).sum(-1, dtype=torch.int32) + 1
    best, token_ids = scores.topk(min(k, scores.shape[1]))
    normaliser = scores.exp_().sum(-1, keepdim=True).log()
    columns = ((own - normaliser)[:, 0], ranks, token_ids, best - normaliser)
    return tuple(
        ScoredPosition(logprob, rank, possible(ids, logprobs, k))
        for logprob, rank, ids, logprobs in zip(*(c.tolist() for c in columns), strict=True)
    )
