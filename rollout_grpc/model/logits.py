"""The steps that sampling and scoring have in common."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from rollout_grpc.core.generation import TopLogprobs
from rollout_grpc.model.batch import to_device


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
