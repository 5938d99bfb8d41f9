"""The steps that sampling and scoring have in common."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch.nn import functional

from rollout_grpc.core.generation import TopLogprobs
from rollout_grpc.model.devices import to_device

_BLOCK = 256


def column(values: Sequence[float], device: torch.device) -> torch.Tensor:
    """One float32 per row."""
    return to_device(np.array(values, np.float32)[:, None], device)


def temper(logits: torch.Tensor, temperatures: Sequence[float]) -> list[bool]:
    """In place, moves each row's highest logit to 0 and divides by the row's temperature.

    Returns which rows are a distribution. The others held NaN or infinity, and are now zero.
    """
    highest = logits.amax(-1, keepdim=True)
    logits -= highest
    if any(temperature != 1 for temperature in temperatures):
        # Beyond these bounds a quotient would leave float32, and no draw changes any more.
        logits /= column([min(max(t, 1e-30), 1e30) for t in temperatures], logits.device)
    finite = highest.isfinite()
    sound: list[bool] = finite[:, 0].tolist()
    if not all(sound):
        logits.masked_fill_(~finite, 0)
    return sound


def possible(token_ids: list[int], logprobs: list[float], count: int) -> TopLogprobs:
    """The first `count` of a row that is sorted from the most likely, less impossible tokens."""
    count = min(count, len(logprobs))
    while count and logprobs[count - 1] == -math.inf:
        count -= 1
    return TopLogprobs(tuple(token_ids[:count]), tuple(logprobs[:count]))


def in_blocks(weights: torch.Tensor) -> torch.Tensor:
    """`[rows, blocks, block]`, filled up with zeros."""
    if padding := -weights.shape[1] % _BLOCK:
        weights = functional.pad(weights, (0, padding))
    return weights.reshape(len(weights), -1, _BLOCK)


def row_sums(weights: torch.Tensor) -> torch.Tensor:
    """As a column. torch would split a lone row among its threads, and so round it differently."""
    return in_blocks(weights).sum(-1).sum(-1, keepdim=True)


def most_likely(
    scores: torch.Tensor, normaliser: torch.Tensor, counts: Sequence[int]
) -> list[TopLogprobs]:
    """Each row's own count of them, since a neighbour's would change its cost and its ties."""
    rows_by_count: dict[int, list[int]] = defaultdict(list)
    for row, count in enumerate(counts):
        if count:
            rows_by_count[min(count, scores.shape[1])].append(row)
    tops = [TopLogprobs()] * len(counts)
    for count, rows in rows_by_count.items():
        chosen = slice(None) if len(rows) == len(scores) else to_device(rows, scores.device)
        best, token_ids = scores[chosen].topk(count)
        logprobs = best - normaliser[chosen]
        for row, ids, values in zip(rows, token_ids.tolist(), logprobs.tolist(), strict=True):
            tops[row] = possible(ids, values, count)
    return tops
