"""The sampler and the scorer, with plain values in and out."""

import math
from typing import NamedTuple

import numpy as np

from rollout_grpc.core.generation import SamplingParams
from rollout_grpc.sampling import randomness
from rollout_grpc.sampling.logits import NO_TOP
from rollout_grpc.sampling.processors import RepetitionPenalty
from rollout_grpc.sampling.sampler import NO_MASK, SampleSettings, Sampling
from rollout_grpc.sampling.scoring import Scoring


class Request(NamedTuple):
    params: SamplingParams
    uniforms: tuple[float, float]
    history: list[int] = []  # noqa: RUF012
    top_logprobs: int = 0
    return_mask: bool = False


class Token(NamedTuple):
    token_id: int
    logprob: float
    top_ids: list[int]
    top_logprobs: list[float]
    mask: list[int]


def definition(logits, params, history):
    """A row's logprobs, in float64, with a full sort."""
    x = logits.double().clone()
    for token in set(history):
        x[token] *= params.repetition_penalty ** (-1 if x[token] > 0 else 1)
    x = (x - x.max()) / (params.temperature or 1)
    if params.min_p:
        x[x < math.log(params.min_p)] = -math.inf
    if 0 < params.top_k < len(x):
        x[x < x.topk(params.top_k).values[-1]] = -math.inf
    if params.top_p < 1:
        ordered = x.sort(descending=True).values
        x[x < ordered[(ordered.softmax(0).cumsum(0) < params.top_p).sum()]] = -math.inf
    return x.log_softmax(0)


def uniforms(counters):
    """Each counter is a seed, a sample's index and a position."""
    seeds, indices, positions = zip(*counters, strict=True)
    return randomness.uniforms(map(randomness.random_stream, seeds, indices), positions)


def sample(logits, requests, sampler=Sampling, **options):
    settings = []
    for params, _, history, *wanted in requests:
        penalties = [RepetitionPenalty(params.repetition_penalty, history)] if history else []
        settings.append(SampleSettings(params, penalties, *wanted))
    numbers = np.array([request.uniforms for request in requests], np.float32)
    got = sampler(logits, settings, numbers, **options).read()
    return [
        Token(token, logprob, *top_of(got, row), got.masks.get(row, NO_MASK).tolist())
        for row, (token, logprob) in enumerate(zip(got.token_ids, got.logprobs, strict=True))
    ]


def score(logits, targets):
    """`None` for a row that is not finite."""
    got = Scoring(logits, targets).read()
    return [
        None if np.isnan(logprob) else (logprob, rank, *top_of(got, row))
        for row, (logprob, rank) in enumerate(zip(got.logprobs, got.ranks, strict=True))
    ]


def top_of(results, row):
    return [part.tolist() for part in results.tops.get(row, NO_TOP)]
