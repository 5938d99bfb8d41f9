"""Gives running samples as many drafted tokens as make the next step yield most for its time."""

from __future__ import annotations

import time
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

import numpy as np

from rollout_grpc.engine.jobs import Job, SampleJob
from rollout_grpc.scheduling.scheduler import Scheduler
from rollout_grpc.speculation.estimates import Acceptance, StepCost
from rollout_grpc.speculation.history import History
from rollout_grpc.speculation.lookup import MAX_DRAFT, MAX_MATCH, Corpus, Evidence, Guess

# A lookup reads no more than the last so many tokens of the prompt, and of all its samples.
_PROMPT_TOKENS, _SAMPLE_TOKENS = 16_384, 49_152
_FORCED = Evidence(8 * MAX_MATCH, repeated=False, disputed=False)
_LEAST_CHANCE, _LEAST_GAIN = 0.05, 1.02
# In steps: what lookups may cost in each beyond what they save, and the limits of that balance.
_ALLOWANCE, _LEAST_BALANCE, _MOST_BALANCE = 0.01, -1.0, 5.0


class Speculator:
    """A draft changes no sample, so nothing that it holds is outdated by an update."""

    def __init__(self, scheduler: Scheduler[Job], cost: StepCost, *, overlap: bool) -> None:
        self._scheduler, self._cost, self._overlap = scheduler, cost, overlap
        self._history, self._acceptance = History(), Acceptance()
        self._unchecked: list[tuple[SampleJob, int, list[Guess]]] = []
        self._balance, self._step_seconds = _MOST_BALANCE, 1.0
        self._queue: tuple[int, int] | None = None
        """Before the last step: the arrival of the first job that waited, and how many ran."""

    def is_due(self) -> bool:
        """Asked once before each step. One that holds a prefill has no idle time to fill."""
        scheduler, before = self._scheduler, self._queue
        first = next(iter(scheduler.waiting), None)
        self._queue = (first.arrival, len(scheduler.running)) if first else None
        # A job for which the last step had no room goes on waiting until another one leaves.
        may_admit = first is not None and self._queue != before
        return (
            self._balance > 0
            and not (may_admit and len(scheduler.running) < scheduler.limits.sequences)
            and all(job.computed >= job.prefill_end or job.held for job in scheduler.running)
        )

    def propose(self) -> None:
        """No step may be in flight."""
        began = time.perf_counter()
        jobs = [j for j in self._scheduler.running if isinstance(j, SampleJob) and not j.held]
        if not jobs:
            return
        self._unchecked, owners, chances = [], [], []
        for job, guesses in self._guesses(jobs):
            kept, chance = [], 1.0
            for guess in guesses:
                kept.append(guess)  # Even an unlikely one is checked, which costs no row.
                if (chance := chance * self._acceptance[guess.evidence]) < _LEAST_CHANCE:
                    break
                owners.append(job)
                chances.append(chance)
            self._unchecked.append((job, len(job.token_ids), kept))
        chosen, saved = self._choose(len(jobs), chances)
        counts = Counter(owners[index] for index in chosen)
        for job, _, kept in self._unchecked:
            job.propose([guess.token_id for guess in kept[: counts[job]]])
        self._earn(saved - (time.perf_counter() - began) / self._step_seconds)

    def observe(self, decode_rows: int, seconds: float, *, serial: bool) -> None:
        """After each step. One that did more than decode has no `decode_rows`."""
        for job, position, guesses in self._unchecked:
            for guess, token in zip(guesses, job.token_ids[position:], strict=False):
                self._acceptance.observe(guess.evidence, guess.token_id == token)
                if guess.token_id != token:
                    break
        self._unchecked = []
        self._earn(_ALLOWANCE)
        if decode_rows:
            self._step_seconds = seconds
            self._cost.observe(decode_rows, seconds, serial=serial)
        else:
            self._cost.interrupt()

    def remember(self, job: SampleJob) -> None:
        """For the later samples of its prompt."""
        self._history.add(job.prompt_key, _completion(job, _SAMPLE_TOKENS))

    def _guesses(self, jobs: list[SampleJob]) -> Iterator[tuple[SampleJob, Iterable[Guess]]]:
        groups: dict[int, list[SampleJob]] = defaultdict(list)
        # A wrong token could be what overflows, for a job that has had logits that were not finite.
        for job in (job for job in jobs if not job.isolated):
            groups[job.prompt_key].append(job)
        for key, group in groups.items():
            finished, end = self._history[key], group[0].prompt_tokens
            share = max(1, _SAMPLE_TOKENS // (len(finished) + len(group)))
            prompt = group[0].token_ids[max(0, end - _PROMPT_TOKENS) : end]
            corpus = Corpus(
                [prompt, *(t[-share:] for t in finished), *(_completion(j, share) for j in group)]
            )
            for job in group:
                forced = [Guess(token, _FORCED) for token in job.forced_tokens()[:MAX_DRAFT]]
                yield job, forced or corpus.guesses(job.token_ids)

    def _choose(self, rows: int, chances: list[float]) -> tuple[list[int], float]:
        """The likeliest guesses that pay for their rows, and the steps that they should save."""
        order = np.argsort(np.negative(chances), kind="stable")
        tokens = rows + np.append(0, np.take(chances, order).cumsum())
        speeds = tokens / self._cost(rows + np.arange(len(tokens)), serial=True)
        count = int(speeds.argmax()) if speeds.max() > _LEAST_GAIN * speeds[0] else 0
        without = rows / self._cost(rows, serial=not self._overlap)
        return order[:count].tolist(), float(speeds[count] / without) - 1

    def _earn(self, steps: float) -> None:
        self._balance = min(max(self._balance + steps, _LEAST_BALANCE), _MOST_BALANCE)


def _completion(job: SampleJob, longest: int) -> array[int]:
    """It begins with the prompt's end, so that a sibling's first tokens can be guessed too."""
    return job.token_ids[max(0, job.prompt_tokens - MAX_MATCH, len(job.token_ids) - longest) :]
