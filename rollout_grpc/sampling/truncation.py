"""Min-p, top-k and top-p, worked out on a shortlist so that the vocabulary is rarely sorted."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from rollout_grpc.core.generation import SamplingParams
from rollout_grpc.model.devices import to_device
from rollout_grpc.sampling.logits import LEAST_SCORE, column, row_sums

_NUCLEUS_WIDTH = 1024


def shortlist_width(params: SamplingParams, vocab_size: int) -> int:
    """How many of the best tokens to look at first, or 0 if nothing is truncated."""
    if 0 < params.top_k < vocab_size:
        return min(vocab_size, max(64, 1 << params.top_k.bit_length()))
    return min(vocab_size, _NUCLEUS_WIDTH) if params.top_p < 1 or params.min_p else 0


def truncate(
    scores: torch.Tensor, params: Sequence[SamplingParams], width: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each row's best `width` scores, -inf where they are cut, and their token ids.

    Rows of `scores` peak at 0. Tokens that tie with the last survivor survive. A row whose last
    entry survives may have more survivors beyond the shortlist.
    """
    device, vocab_size = scores.device, scores.shape[1]
    best, token_ids = scores.topk(width)
    floor = column([math.log(p.min_p) if p.min_p else -math.inf for p in params], device)
    ks = np.array([[p.top_k if 0 < p.top_k < vocab_size else 0] for p in params])
    kth = best.gather(1, to_device(np.maximum(ks - 1, 0), device))
    floor = torch.where(to_device(ks > 0, device), floor.maximum(kth), floor)

    if any(p.top_p < 1 for p in params):
        weights = best.exp().masked_fill_(best < floor, 0)
        total = row_sums(weights)
        spills = best[:, -1:] >= floor
        if width < vocab_size and spills.any():
            whole = row_sums(scores.clamp(min=LEAST_SCORE).exp_().masked_fill_(scores < floor, 0))
            total = torch.where(spills, whole, total)
        mass = total * column([p.top_p if p.top_p < 1 else math.inf for p in params], device)
        last = (weights.cumsum(-1) < mass).sum(-1, keepdim=True).clamp_(max=width - 1)
        floor = floor.maximum(best.gather(1, last))
    return best.masked_fill_(best < floor, -math.inf), token_ids
