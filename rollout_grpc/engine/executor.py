"""Runs one planned step, and keeps a failure to the requests that it concerns."""

import logging
from collections.abc import Callable
from functools import partial

from rollout_grpc.core.errors import RolloutError, ServerError
from rollout_grpc.engine.jobs import Job, SampleJob, ScoreJob
from rollout_grpc.engine.policies import Policies
from rollout_grpc.engine.stats import Stats
from rollout_grpc.runners.interface import Runner
from rollout_grpc.sampling.sampler import draw
from rollout_grpc.sampling.scoring import score
from rollout_grpc.scheduling.plan import Span
from rollout_grpc.scheduling.scheduler import Scheduler

_log = logging.getLogger(__name__)


class Executor:
    def __init__(self, runner: Runner, scheduler: Scheduler[Job], policies: Policies) -> None:
        self._runner, self._scheduler, self._policies = runner, scheduler, policies
        self.tally = Stats()

    def execute(self, plan: dict[Job, Span]) -> None:
        try:
            self._execute(plan)
        except Exception:
            _log.exception("A step failed. Its sequences are run again, one at a time.")
        else:
            return
        # Outside the handler, whose traceback would hold the failed step's memory.
        self._execute_singly(plan)

    def fail(self, job: Job, error: RolloutError) -> None:
        self._scheduler.remove(job)
        job.outbox.deliver(error)

    def abort(self, job: Job) -> None:
        self._scheduler.remove(job)
        job.abort()

    def _execute(self, plan: dict[Job, Span]) -> None:
        """If it raises, no job has advanced."""
        samplers = [j for j, span in plan.items() if span.logits and isinstance(j, SampleJob)]
        scorers = [j for j, span in plan.items() if span.logits and isinstance(j, ScoreJob)]
        jobs = [*samplers, *scorers, *(job for job, span in plan.items() if not span.logits)]
        for job in jobs:
            job.context.lora = self._policies[job.namespace].lora
        logits = self._runner.forward([plan[job] for job in jobs], [job.context for job in jobs])
        sampled, scored = logits[: len(samplers)], logits[len(samplers) :]
        draws = draw(sampled, [job.draw_request() for job in samplers]) if samplers else []
        scores = (
            score(scored, [job.targets(plan[job].logits) for job in scorers]) if scorers else []
        )
        for sampler, drawn in zip(samplers, draws, strict=True):
            if drawn or not self._scheduler.isolate(sampler):
                self._advance(sampler, partial(sampler.advance, drawn))
        for scorer, positions in zip(scorers, scores, strict=True):
            if positions or not self._scheduler.isolate(scorer):
                self._advance(scorer, partial(scorer.advance, plan[scorer].logits, positions))

    def _execute_singly(self, plan: dict[Job, Span]) -> None:
        for job, span in plan.items():
            try:
                self._execute({job: span})
            except Exception as error:
                self.fail(job, _as_server_error(error))
                # Later spans may rely on slots that this one was to fill.
                self._scheduler.reset()
                return

    def _advance(self, job: Job, advance: Callable[[int], None]) -> None:
        first, before = not job.started, job.logits_from
        if first:
            job.cached_tokens += job.context.borrowed_tokens
        try:
            advance(self._policies[job.namespace].version)
            # A caller that has its last piece must find the load and the counters settled.
            self.tally.count(job, job.logits_from - before, first=first)
            if job.done:
                self._scheduler.remove(job)
            job.publish()
        except Exception as error:
            self.fail(job, _as_server_error(error))


def _as_server_error(error: Exception) -> RolloutError:
    if isinstance(error, RolloutError):
        return error
    _log.error("A request failed.", exc_info=error)
    return ServerError(f"The request failed in the engine: {error!r}")
