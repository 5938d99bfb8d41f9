"""The steps that sampling and scoring have in common."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch.nn import functional

from rollout_grpc.model.devices import to_device, to_host

BLOCK = 256
LEAST_SCORE = -80.0
"""A CPU's `exp` is ten times slower on scores far below this, and so on masked ones."""


class Top(NamedTuple):
    """The most likely tokens at one position, most likely first, less impossible ones."""

    token_ids: NDArray[np.int32]
    logprobs: NDArray[np.float32]


NO_TOP = Top(np.empty(0, np.int32), np.empty(0, np.float32))


class TopRows:
    """The most likely tokens of some rows, on their way to the host."""

    def __init__(self, rows: list[int], token_ids: torch.Tensor, logprobs: torch.Tensor) -> None:
        self._rows = rows
        self._token_ids, self._logprobs = to_host(token_ids.int()), to_host(logprobs)

    def read(self, counts: Sequence[int]) -> Iterator[tuple[int, Top]]:
        """`counts` is by row. Each is a copy, or one slow reader would hold the whole step's."""
        token_ids, logprobs = self._token_ids.numpy(), self._logprobs.numpy()
        for index, possible in enumerate((logprobs > -np.inf).sum(-1).tolist()):
            row = self._rows[index]
            count = min(possible, counts[row])
            yield row, Top(token_ids[index, :count].copy(), logprobs[index, :count].copy())


def column(values: ArrayLike, device: torch.device) -> torch.Tensor:
    """One float32 per row."""
    return to_device(np.array(values, np.float32)[:, None], device)


def temper(logits: torch.Tensor, temperatures: NDArray[np.float64]) -> None:
    """In place, moves each row's highest logit to 0 and divides by the row's temperature.

    A row that is no distribution, having held NaN or infinity, now has a sum that is NaN.
    """
    logits -= logits.amax(-1, keepdim=True)
    if (temperatures != 1).any():
        logits /= column(bounded(temperatures), logits.device)


def bounded(temperatures: NDArray[np.float64]) -> NDArray[np.float64]:
    """Beyond these bounds a quotient would leave float32, and no sample changes any more."""
    return temperatures.clip(1e-30, 1e30)


def masked_weights(scores: torch.Tensor) -> torch.Tensor:
    """`exp`, for rows that peak at 0 and may be mostly -inf."""
    weights = scores.clamp(min=LEAST_SCORE).exp_()
    return torch.threshold_(weights, 2 * math.exp(LEAST_SCORE), 0)


def in_blocks(weights: torch.Tensor) -> torch.Tensor:
    """`[rows, blocks, block]`, filled up with zeros."""
    if padding := -weights.shape[1] % BLOCK:
        weights = functional.pad(weights, (0, padding))
    return weights.reshape(len(weights), -1, BLOCK)


def row_sums(weights: torch.Tensor) -> torch.Tensor:
    """As a column. torch would split a lone row among its threads, and so round it differently."""
    return in_blocks(weights).sum(-1).sum(-1, keepdim=True)


def select_rows(tensor: torch.Tensor, rows: Sequence[int]) -> torch.Tensor:
    """`rows` ascend. If they are all of them, nothing is copied."""
    if len(rows) == len(tensor):
        return tensor
    return tensor[to_device(np.array(rows, np.int64), tensor.device)]


def rows_by_count(counts: Sequence[int], vocab_size: int) -> dict[int, list[int]]:
    """Each row gets its own count of top tokens: a neighbour's would change its cost and ties."""
    groups: dict[int, list[int]] = defaultdict(list)
    for row, count in enumerate(counts):
        if count:
            groups[min(count, vocab_size)].append(row)
    return groups


def most_likely(
    scores: torch.Tensor, normaliser: torch.Tensor, counts: Sequence[int], names: Sequence[int]
) -> Iterator[TopRows]:
    """`names` are the numbers that the results give the rows."""
    for count, rows in rows_by_count(counts, scores.shape[1]).items():
        best, token_ids = select_rows(scores, rows).topk(count)
        yield TopRows([names[r] for r in rows], token_ids, best - select_rows(normaliser, rows))
