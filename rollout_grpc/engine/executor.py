"""Launches steps and collects their results. It keeps a failure to the requests that cause it."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import torch

from rollout_grpc.core.errors import RolloutError, ServerError
from rollout_grpc.engine.jobs import Job, SampleJob, ScoreJob
from rollout_grpc.engine.policies import Policies
from rollout_grpc.engine.speculator import Speculator
from rollout_grpc.engine.stats import Stats
from rollout_grpc.model.devices import marker, raise_if_gpu_lost
from rollout_grpc.runners.interface import Runner
from rollout_grpc.sampling.randomness import uniforms
from rollout_grpc.sampling.sampler import QueuedSampling, Sampler
from rollout_grpc.sampling.scoring import ScoredTokens, Scoring
from rollout_grpc.scheduling.plan import Span
from rollout_grpc.scheduling.scheduler import Scheduler
from rollout_grpc.scheduling.sequence import NO_ROW
from rollout_grpc.speculation.estimates import StepCost

_log = logging.getLogger(__name__)


@dataclass(slots=True)
class _Step:
    """A step that was launched, and whose results have not been read."""

    versions: dict[str, int]
    """By adapter, as they were at the launch."""
    began: float
    serial: bool
    """No other step was in flight at its launch."""
    decode_rows: int = 0
    """Its rows, if it does nothing but decode."""
    has_drafts: bool = False
    samplers: dict[SampleJob, Span] = field(default_factory=dict)
    scorers: dict[ScoreJob, Span] = field(default_factory=dict)
    sampling: QueuedSampling | None = None
    scoring: Scoring | None = None
    wait: Callable[[], None] = lambda: None


class Executor:
    """With `overlap`, a step stays in flight while the next one is planned and launched.

    The order is then: launch the next forward pass, collect this step, launch the next sampling.
    So the device always has work, and yet a logits processor knows the token before its own.
    A draft follows from a sample's last token, so a step with drafts overlaps with no other.
    """

    def __init__(
        self,
        runner: Runner,
        scheduler: Scheduler[Job],
        policies: Policies,
        sampler: Sampler,
        cost: StepCost | None,
        *,
        overlap: bool,
    ) -> None:
        """It drafts only if it is given a `cost` to learn."""
        self._runner, self._scheduler, self._policies = runner, scheduler, policies
        self._sampler = sampler
        self._overlap = overlap and runner.capabilities.takes_future_tokens
        self._speculator = cost and Speculator(scheduler, cost, overlap=self._overlap)
        self._in_flight: _Step | None = None
        self._collected_at = 0.0
        self.stats = Stats()

    def step(self) -> bool:
        """Returns whether there was anything to launch or to collect."""
        was_busy = self._in_flight is not None
        if self._speculator and self._speculator.is_due():
            self.collect()
            self._speculator.propose()
        plan, earlier = self._scheduler.plan(), self._in_flight
        future_tokens = earlier.sampling.token_ids if earlier and earlier.sampling else None
        if plan and (error := self._launch(plan, future_tokens)):
            _log.error("A step failed. Its sequences are run again, one at a time.")
            if self._scheduler.cache.can_rewind:
                self._launch_singly(plan, future_tokens)
            else:
                self._restart(list(plan), error)
        if not (plan and self._overlap) or (self._in_flight and self._in_flight.has_drafts):
            self.collect()
        return bool(plan) or was_busy

    def collect(self) -> None:
        """Waits for the step in flight, if there is one, and hands out its results."""
        step, self._in_flight = self._in_flight, None
        if step:
            step.wait()
            if step.sampling:
                self._advance(step.samplers, step.sampling.read(), step.versions)
            if step.scoring:
                self._advance(step.scorers, step.scoring.read(), step.versions)
            began, self._collected_at = max(step.began, self._collected_at), time.perf_counter()
            if self._speculator:
                seconds = self._collected_at - began
                self._speculator.observe(step.decode_rows, seconds, serial=step.serial)

    def abandon(self) -> None:
        """Forgets the step in flight. Its jobs must be failed."""
        self._in_flight = None

    def fail(self, job: Job, error: RolloutError) -> None:
        self._scheduler.remove(job)
        job.flush()
        job.outbox.deliver(error)

    def abort(self, job: Job) -> None:
        self._scheduler.remove(job)
        job.abort()

    def _launch(
        self, plan: dict[Job, Span], future_tokens: torch.Tensor | None
    ) -> RolloutError | None:
        """Gives the failure, if there is one, less the traceback that holds the step's memory."""
        versions = {name: policy.version for name, policy in self._policies.items()}
        step = _Step(versions, time.perf_counter(), serial=self._in_flight is None)
        others: dict[Job, Span] = {}
        for job, span in plan.items():
            if job.namespace:
                job.context.lora = self._policies[job.namespace].lora
            if not span.logits:
                others[job] = span
            elif isinstance(job, SampleJob):
                step.samplers[job] = span
            else:
                step.scorers[job] = span
        # In the order of the logits' rows.
        jobs: list[Job] = [*step.samplers, *step.scorers, *others]
        spans = [*step.samplers.values(), *step.scorers.values(), *others.values()]
        contexts = [job.context for job in jobs]
        try:
            logits = self._runner.forward(spans, contexts, future_tokens)
        except Exception as error:
            return _as_rollout_error(error)
        if len(step.samplers) == len(jobs) and all(j.computed > j.prefill_end for j in jobs):
            step.decode_rows = len(logits)
        self.collect()
        try:
            self._launch_sampling(step, logits)
        except Exception as error:
            return _as_rollout_error(error)
        self._in_flight = step
        return None

    def _launch_singly(self, plan: dict[Job, Span], future_tokens: torch.Tensor | None) -> None:
        for job, span in plan.items():
            error = self._launch({job: span}, future_tokens)
            self.collect()
            if error:
                if job in self._scheduler:
                    self.fail(job, error)
                # Later spans may rely on slots that this one was to fill.
                self._scheduler.reset()
                return

    def _restart(self, jobs: list[Job], error: RolloutError) -> None:
        """Half a step has spoiled their recurrent states, so they are computed again."""
        self.collect()  # They need their last tokens, and some may end with them.
        self._scheduler.reset()
        if len(jobs) == 1 and jobs[0] in self._scheduler:
            self.fail(jobs.pop(), error)
        self._scheduler.run_alone(jobs)

    @torch.inference_mode()
    def _launch_sampling(self, step: _Step, logits: torch.Tensor) -> None:
        if self._overlap:
            logits = _without_departed(logits, [step.samplers, step.scorers])
        samplers = step.samplers
        rows = len(logits) - sum(span.logits for span in step.scorers.values())
        if rows == len(samplers):
            owners, positions = list(samplers), [job.logits_from + 1 for job in samplers]
            settings = [job.settings for job in owners]
        else:
            settings = [each for job, s in samplers.items() for each in job.settings_by_row(s)]
            step.has_drafts = True
            owners = [job for job, span in samplers.items() for _ in range(span.logits)]
            positions = [p + 1 for s in samplers.values() for p in range(s.stop - s.logits, s.stop)]
        if samplers:
            step.sampling = self._sampler(
                logits[:rows],
                settings,
                uniforms([job.random_stream for job in owners], positions),
            )
        if step.scorers:
            targets = [job.targets(span) for job, span in step.scorers.items()]
            step.scoring = Scoring(logits[rows:], targets)
        step.wait = marker(logits.device)
        row = 0
        for job, span in step.samplers.items() if self._overlap else ():
            if span.logits == 1:  # After a draft, not even the sample's length is known.
                job.expect(row)
            row += span.logits

    def _advance(self, spans: dict[Any, Span], results: Any, versions: dict[str, int]) -> None:
        """`results` are of the kind that the jobs take."""
        scheduler, row, positions, settled = self._scheduler, 0, 0, []
        for job, span in spans.items():
            first_row, row = row, row + span.logits
            if job.row == NO_ROW and job not in scheduler:
                continue
            try:
                taken = job.advance(span, results, first_row, versions[job.namespace])
                positions += taken
                if span.drafted:
                    self.stats.count_draft(span.drafted, max(0, taken - 1))
                if taken < span.logits or job.is_due or not job.started or job.restarted:
                    self._settle(job, span, taken, versions[job.namespace])
                    settled.append(job)
            except Exception as error:
                self.fail(job, _as_rollout_error(error))
        # A caller that has its last piece must find the load and the counters settled.
        self.stats.count(positions, scored=isinstance(results, ScoredTokens))
        for job in settled:
            if job.is_due:
                job.publish()

    def _settle(self, job: Job, span: Span, taken: int, version: int) -> None:
        """For a job that has done more than add a token."""
        if not taken:
            if not self._scheduler.isolate(job):
                position = job.logits_from + span.logits - 1
                raise ServerError(
                    f"The model's logits were NaN or infinite by position {position}, under "
                    f"policy version {version}. The weights may have diverged, or overflowed the "
                    "served dtype."
                )
            return
        if not job.started:
            job.cached_tokens += job.context.borrowed_tokens
            self.stats.count_start(job)
        job.started, job.restarted = True, False
        if job.done:
            self.stats.count_end(job)
            self._scheduler.remove(job)
            if self._speculator and isinstance(job, SampleJob):
                self._speculator.remember(job)
        elif taken < span.logits and job.row != NO_ROW:
            self._scheduler.cache.cut(job, job.logits_from)


def _without_departed(logits: torch.Tensor, groups: Sequence[dict[Any, Span]]) -> torch.Tensor:
    """Drops the jobs that the step before has ended, and their rows of the logits."""
    if not any(job.row == NO_ROW for spans in groups for job in spans):
        return logits
    stay = [j.row != NO_ROW for spans in groups for j, s in spans.items() for _ in range(s.logits)]
    for spans in groups:
        for job in [job for job in spans if job.row == NO_ROW]:
            del spans[job]
    # Runs of rows are joined, since indices would be one more upload.
    runs = [(stays, len(list(run))) for stays, run in groupby(stay)]
    parts = zip(logits.split([length for _, length in runs]), runs, strict=True)
    return torch.cat([logits[:0], *(part for part, (stays, _) in parts if stays)])


def _as_rollout_error(error: Exception) -> RolloutError:
    if isinstance(error, RolloutError):
        return error.with_traceback(None)
    _log.error("The engine has met an error.", exc_info=error)
    raise_if_gpu_lost()  # That ends the engine, and with it the process.
    return ServerError(f"The request failed in the engine: {error!r}")
