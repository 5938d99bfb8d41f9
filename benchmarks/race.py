"""Runs the contenders in turns on the same fresh jobs, and checks our logprobs."""

import contextlib
import json
import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from llguidance import LLMatcher
from llguidance.hf import from_tokenizer
from transformers import AutoTokenizer

from benchmarks.contenders.base import Setup
from benchmarks.contenders.rollout import CACHE_TOKENS
from benchmarks.contenders.transformers_peers import load
from benchmarks.lineup import OUTSIDERS, Entry
from benchmarks.models import random_adapter
from benchmarks.worker import Worker
from benchmarks.workloads import SCHEMA, WORKLOADS, Completion, Job, Tokens, cache_filler, warm_up
from rollout_grpc.core.generation import SamplingParams
from rollout_grpc.model.lora import adapted
from rollout_grpc.tokenization.formats import format_grammar

_CHECKED_PER_JOB = 2
_COMPARED_ALONE = 3


@dataclass
class Series:
    """One contender on one workload. The lists have one value for each round."""

    per_second: list[float] = field(default_factory=list)
    peak_bytes: list[int] = field(default_factory=list)
    logprob_errors: list[float] = field(default_factory=list)
    reused: list[float] = field(default_factory=list)
    """Of the prompt tokens that an earlier turn had computed, the share found in the cache."""
    same_alone: list[bool] = field(default_factory=list)
    """For some samples of the last round: whether, run alone, they gave the same bits."""


Results = dict[str, dict[str, Series]]
"""By workload, then by contender."""


def race(
    setup_of: Callable[[Entry], Setup],
    entries: Mapping[str, Entry],
    workloads: Sequence[str],
    rounds: int,
) -> Results:
    results: Results = {
        workload: {name: Series() for name, e in entries.items() if workload in e.workloads}
        for workload in workloads
    }
    with contextlib.ExitStack() as stack:
        workers = {
            name: stack.enter_context(_warm_worker(entry, setup_of(entry)))
            for name, entry in entries.items()
            if set(entry.workloads) & set(workloads)
        }
        # Our cache gets its pages when they are first written, and the peers' caches at the start.
        if any(name in OUTSIDERS for name in workers):
            for name in (name for name in workers if entries[name].is_ours):
                workers[name].run(cache_filler(random.Random(0), CACHE_TOKENS))
        for number in range(rounds):
            for workload, contenders in results.items():
                job = WORKLOADS[workload](random.Random(f"{workload} {number}"))
                # Every other round runs backwards, so that a drift in speed favours nobody.
                for name in list(contenders)[:: -1 if number % 2 else 1]:
                    series, outcome = contenders[name], workers[name].run(job)
                    series.per_second.append(outcome.per_second)
                    series.peak_bytes.append(outcome.peak_bytes)
                    print(f"Round {number + 1}, {workload}, {name}: {outcome.per_second:.1f}/s")
                    entry, completions = entries[name], outcome.completions
                    if entry.exact and (entry.is_ours or name in OUTSIDERS):
                        checked = random.Random(number).choices(completions, k=_CHECKED_PER_JOB)
                        series.logprob_errors.append(_largest_error(setup_of(entry), checked))
                    if not entry.is_ours:
                        continue
                    if len(job.turns) > 1:
                        series.reused.append(_reused(completions, len(job.lengths)))
                    if workload == "group" and number == rounds - 1:
                        series.same_alone = _same_alone(workers[name], job, completions)
    return results


@contextlib.contextmanager
def _warm_worker(entry: Entry, setup: Setup) -> Iterator[Worker]:
    with contextlib.closing(Worker(entry.recipe.split(), setup, entry.python)) as worker:
        worker.run(warm_up(random.Random(0), 32 if entry.compiles else 4))
        print(f"Started {entry.title}. {worker.note}")
        yield worker


def _largest_error(setup: Setup, completions: list[Completion]) -> float:
    oracle, errors = load(setup), []
    for completion in completions:
        if completion.under_schema:
            completion = replace(completion, masks=_schema_masks(setup, completion.token_ids))
        seeds = [] if completion.adapter is None else [completion.adapter]
        rows = {random_adapter(setup.model, seed): slice(None) for seed in seeds}
        with adapted(dict(oracle.named_modules()), rows):
            errors.append(_error(oracle.cpu() if rows else oracle, completion))
    return max(errors)


def _schema_masks(setup: Setup, token_ids: Tokens) -> list[Tokens]:
    tokenizer: Any = AutoTokenizer.from_pretrained(setup.model)
    source = format_grammar(SamplingParams(json_schema=json.dumps(SCHEMA))).source
    matcher, masks = LLMatcher(from_tokenizer(tokenizer), source), []
    for token in token_ids:
        masks.append(np.flatnonzero(np.frombuffer(matcher.compute_logit_bias(), np.uint8)).tolist())
        matcher.consume_token(token)
    return masks


def _error(oracle: Any, completion: Completion) -> float:
    """The largest difference from a plain forward pass."""
    count = len(completion.token_ids)
    tokens = torch.tensor([completion.prompt + completion.token_ids[:-1]], device=oracle.device)
    logits = oracle(tokens, logits_to_keep=count, use_cache=False).logits[0].cpu()
    candidates = [row[mask] for row, mask in zip(logits, completion.masks, strict=False)]
    totals = torch.stack([row.logsumexp(0) for row in candidates or logits])
    expected = logits[range(count), completion.token_ids] - totals
    return float((expected - torch.tensor(completion.logprobs)).abs().nan_to_num(math.inf).max())


def _reused(completions: list[Completion], conversations: int) -> float:
    """A turn's last token has not been through the model."""
    computed = sum(len(c.prompt) + len(c.token_ids) - 1 for c in completions[:-conversations])
    return sum(c.cached_tokens for c in completions[conversations:]) / computed


def _same_alone(worker: Worker, job: Job, in_batch: list[Completion]) -> list[bool]:
    same = []
    for index in range(_COMPARED_ALONE):
        alone = Job([[job.turns[0][index]]], [job.lengths[index]], first_seed=index)
        same.append(worker.run(alone).completions == [in_batch[index]])
    return same
