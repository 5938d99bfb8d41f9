"""Draws one token for each row of logits, with its logprob under the distribution it came from."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from rollout_grpc.core.generation import SamplingParams, TopLogprobs
from rollout_grpc.model.devices import to_device
from rollout_grpc.sampling.logits import most_likely, possible, temper
from rollout_grpc.sampling.randomness import choose
from rollout_grpc.sampling.truncation import shortlist_width, truncate


class DrawRequest(NamedTuple):
    params: SamplingParams
    dice: tuple[float, float]
    history: Sequence[int]
    """The prompt and the output so far, for the penalty."""
    top_logprobs: int = 0
    return_mask: bool = False
    forced: int | None = None
    """Take this token. Nothing is truncated then, since truncation could rule it out."""


class Draw(NamedTuple):
    token_id: int
    logprob: float
    top: TopLogprobs
    mask: tuple[int, ...]
    """Empty for the whole vocabulary, and when it was not asked for."""


def draw(logits: torch.Tensor, requests: Sequence[DrawRequest]) -> list[Draw | None]:
    """`None` for a row whose logits are not finite. `logits` is overwritten."""
    scores = logits.float()
    vocab_size = scores.shape[1]
    _penalise(scores, requests)
    sound = temper(scores, [request.params.temperature or 1 for request in requests])
    # A row's width follows from its own parameters, so its neighbours cannot change its draw.
    rows_by_width: dict[int, list[int]] = defaultdict(list)
    for row, request in enumerate(requests):
        if sound[row]:
            width = shortlist_width(request.params, vocab_size) if request.forced is None else 0
            rows_by_width[width].append(row)

    draws: list[Draw | None] = [None] * len(requests)
    while rows_by_width:
        width = min(rows_by_width)
        rows = rows_by_width.pop(width)
        chosen = [requests[row] for row in rows]
        part = scores if len(rows) == len(scores) else scores[to_device(rows, scores.device)]
        results = _draw_truncated(part, chosen, width) if width else _draw_whole(part, chosen)
        for row, result in zip(rows, results, strict=True):
            draws[row] = result
            if result is None:
                rows_by_width[min(vocab_size, 8 * width)].append(row)
    return draws


def _penalise(scores: torch.Tensor, requests: Sequence[DrawRequest]) -> None:
    penalised = [row for row, r in enumerate(requests) if r.params.repetition_penalty != 1]
    if not penalised:
        return
    histories = [requests[row].history for row in penalised]
    penalties = [min(max(requests[r].params.repetition_penalty, 1e-30), 1e30) for r in penalised]
    counts = [len(history) for history in histories]
    rows = to_device(np.repeat(penalised, counts), scores.device)
    token_ids = to_device(np.concatenate(histories), scores.device)
    penalty = to_device(np.repeat(np.array(penalties, np.float32), counts), scores.device)
    seen = scores[rows, token_ids]
    scores[rows, token_ids] = torch.where(seen > 0, seen / penalty, seen * penalty)


def _pick(
    scores: torch.Tensor, requests: Sequence[DrawRequest]
) -> tuple[torch.Tensor, torch.Tensor]:
    """Per row, as columns: the index picked, and the log of the sum of the exponentials."""
    dice = to_device(np.array([request.dice for request in requests], np.float32), scores.device)
    picks, totals = choose(scores.exp(), dice)
    if any(greedy := [request.params.temperature == 0 for request in requests]):
        picks = torch.where(to_device(greedy, scores.device), scores.argmax(-1), picks)
    return picks[:, None], totals.log()[:, None]


def _draw_whole(scores: torch.Tensor, requests: Sequence[DrawRequest]) -> Sequence[Draw | None]:
    picks, normaliser = _pick(scores, requests)
    for row, request in enumerate(requests):
        if request.forced is not None:
            picks[row] = request.forced
    logprobs = scores.gather(1, picks) - normaliser
    tops = most_likely(scores, normaliser, [request.top_logprobs for request in requests])
    return [
        Draw(token, logprob, top, ())
        for (token,), (logprob,), top in zip(picks.tolist(), logprobs.tolist(), tops, strict=True)
    ]


def _draw_truncated(
    scores: torch.Tensor, requests: Sequence[DrawRequest], width: int
) -> Sequence[Draw | None]:
    """`None` for a row that needs a longer shortlist."""
    best, shortlist = truncate(scores, [request.params for request in requests], width)
    picks, normaliser = _pick(best, requests)
    token_ids, logprobs = shortlist.cpu().numpy(), (best - normaliser).cpu().numpy()
    survivors = (logprobs > -math.inf).sum(-1).tolist()
    draws: list[Draw | None] = []
    for row, (request, (pick,)) in enumerate(zip(requests, picks.tolist(), strict=True)):
        kept, ids, values = survivors[row], token_ids[row], logprobs[row]
        if kept == width < scores.shape[1]:
            draws.append(None)
            continue
        count = request.top_logprobs
        top = possible(ids[:count].tolist(), values[:count].tolist(), count)
        mask = ids[:kept].tolist() if request.return_mask and kept < scores.shape[1] else ()
        draws.append(Draw(int(ids[pick]), float(values[pick]), top, tuple(mask)))
    return draws
