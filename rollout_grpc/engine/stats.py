"""Counts the work that an engine has done."""

import bisect
import time

from rollout_grpc.core.info import FIRST_TOKEN_BOUNDS, Counters
from rollout_grpc.engine.jobs import Job, SampleJob


class Stats:
    """The engine's thread writes it, and any thread may read it."""

    def __init__(self) -> None:
        self._generated = self._scored = self._prompts = self._cached = self._finished = 0
        self._drafted = self._accepted = 0
        self._first_token_counts = list(Counters().first_token_counts)
        self._first_token_seconds = 0.0

    def count(self, positions: int, *, scored: bool) -> None:
        if scored:
            self._scored += positions
        else:
            self._generated += positions

    def count_draft(self, drafted: int, accepted: int) -> None:
        self._drafted += drafted
        self._accepted += accepted

    def count_start(self, job: Job) -> None:
        self._prompts += job.prompt_tokens
        self._cached += min(job.cached_tokens, job.prompt_tokens)
        if isinstance(job, SampleJob):
            wait = time.monotonic() - job.arrived
            self._first_token_counts[bisect.bisect_left(FIRST_TOKEN_BOUNDS, wait)] += 1
            self._first_token_seconds += wait

    def count_end(self, job: Job) -> None:
        self._finished += isinstance(job, SampleJob)

    def read(self, preemptions: int) -> Counters:
        return Counters(
            generated_tokens=self._generated,
            scored_positions=self._scored,
            prompt_tokens=self._prompts,
            cached_prompt_tokens=self._cached,
            finished_samples=self._finished,
            preemptions=preemptions,
            first_token_counts=tuple(self._first_token_counts),
            first_token_seconds=self._first_token_seconds,
            drafted_tokens=self._drafted,
            accepted_tokens=self._accepted,
        )
