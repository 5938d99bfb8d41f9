"""The loop that owns the model: it runs steps, and commits new weights between them."""

import logging
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple

from rollout_grpc.core.errors import RolloutError, ServerError, UnavailableError
from rollout_grpc.core.plan import Span
from rollout_grpc.core.weights import InFlight
from rollout_grpc.engine.jobs import Job, Result, SampleJob, ScoreJob
from rollout_grpc.model.runner import Runner
from rollout_grpc.model.sampling import draw
from rollout_grpc.scheduling.scheduler import Scheduler

_log = logging.getLogger(__name__)


class _Commit(NamedTuple):
    swap: Callable[[], None]
    policy_version: int | None
    in_flight: InFlight
    result: Future[tuple[int, float]]

    def waits_for(self, job: Job) -> bool:
        # One version scores a whole call, so scoring that has begun is always drained.
        return job.started and (self.in_flight is InFlight.DRAIN or isinstance(job, ScoreJob))


class Engine:
    """`run` and `step` belong to one thread. Any thread may call the other public methods."""

    def __init__(self, runner: Runner, scheduler: Scheduler[Job]) -> None:
        self.policy_version = 0
        self.scheduler = scheduler
        self._runner = runner
        self._commands: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._commits: deque[_Commit] = deque()
        self._gate = threading.Lock()
        self._stopped: RolloutError | None = None

    def submit(self, jobs: Iterable[Job]) -> None:
        self._send(lambda: [self.scheduler.add(job) for job in jobs])

    def cancel(self, jobs: Iterable[Job]) -> None:
        self._commands.put(lambda: [self.scheduler.remove(job) for job in jobs])

    def commit(
        self, swap: Callable[[], None], policy_version: int | None, in_flight: InFlight
    ) -> Future[tuple[int, float]]:
        """Runs `swap` between two steps. Gives the new version and the seconds that it took.

        If cancelling the future succeeds, `swap` never runs.
        """
        commit = _Commit(swap, policy_version, in_flight, Future())
        self._send(partial(self._commits.append, commit))
        return commit.result

    def stop(self) -> None:
        self._refuse(UnavailableError("The server is stopping."))

    def run(self) -> None:
        """Steps until `stop`, then fails whatever is left."""
        try:
            while self._stopped is None:
                if not self.step():
                    self._commands.get()()
        except BaseException as error:
            self._refuse(ServerError(f"The engine has failed: {error!r}"))
            raise
        finally:
            self._fail_everything()

    def step(self) -> bool:
        """Returns whether there was anything to compute."""
        self._apply_commands()
        self._apply_commits()
        plan = self.scheduler.plan(self.policy_version, admit_new=not self._commits)
        if not plan:
            return False
        try:
            self._execute(plan)
        except Exception:
            _log.exception("A step failed. Its sequences are run again, one at a time.")
            self._execute_singly(plan)
        return True

    def _execute(self, plan: dict[Job, Span]) -> None:
        """If it raises, no job has advanced."""
        samplers = [j for j, span in plan.items() if span.logits and isinstance(j, SampleJob)]
        others = [j for j, span in plan.items() if not span.logits or isinstance(j, ScoreJob)]
        logits = self._runner.forward([plan[job] for job in (*samplers, *others)])
        sampled, *scored = logits.split([len(samplers), *(plan[job].logits for job in others)])
        draws = draw(sampled, [job.draw_request() for job in samplers]) if samplers else []
        for sampler, drawn in zip(samplers, draws, strict=True):
            self._advance(sampler, partial(sampler.advance, drawn))
        for job, rows in zip(others, scored, strict=True):
            if isinstance(job, ScoreJob) and len(rows):
                self._advance(job, partial(job.advance, rows))

    def _execute_singly(self, plan: dict[Job, Span]) -> None:
        for job, span in plan.items():
            try:
                self._execute({job: span})
            except Exception as error:
                self._finish(job, _as_server_error(error))
                # Later spans may rely on slots that this one was to fill.
                self.scheduler.reset()
                return

    def _advance(self, job: Job, advance: Callable[[int], Result | None]) -> None:
        try:
            result = advance(self.policy_version)
        except Exception as error:
            self._finish(job, _as_server_error(error))
            return
        if job.done:
            self.scheduler.remove(job)
        if result is not None:
            job.deliver(result)

    def _finish(self, job: Job, result: Result) -> None:
        self.scheduler.remove(job)
        job.deliver(result)

    def _apply_commands(self) -> None:
        # Only those that are here already, so that a stream of arrivals cannot hold up the step.
        for _ in range(self._commands.qsize()):
            self._commands.get()()

    def _apply_commits(self) -> None:
        while self._commits:
            commit = self._commits[0]
            if not commit.result.cancelled() and any(map(commit.waits_for, self.scheduler)):
                return
            if commit.result.set_running_or_notify_cancel():
                self._swap(commit)
            self._commits.popleft()

    def _swap(self, commit: _Commit) -> None:
        began = time.perf_counter()
        commit.swap()
        if commit.in_flight is InFlight.ABORT:
            for job in self.scheduler:
                if job.started and isinstance(job, SampleJob):
                    self._finish(job, job.abort())
        self.scheduler.reset(keep_started=commit.in_flight is InFlight.KEEP)
        label = commit.policy_version
        self.policy_version = (self.policy_version + 1) % 2**64 if label is None else label
        commit.result.set_result((self.policy_version, time.perf_counter() - began))

    def _send(self, command: Callable[[], object]) -> None:
        with self._gate:
            if self._stopped is not None:
                raise self._reason()
            self._commands.put(command)

    def _refuse(self, reason: RolloutError) -> None:
        with self._gate:
            self._stopped = self._stopped or reason
            self._commands.put(lambda: None)

    def _reason(self) -> RolloutError:
        """A new instance each time, since every raise adds to an exception's traceback."""
        assert self._stopped is not None
        return type(self._stopped)(*self._stopped.args)

    def _fail_everything(self) -> None:
        self._apply_commands()
        for job in self.scheduler:
            self._finish(job, self._reason())
        for commit in self._commits:
            if commit.result.running() or commit.result.set_running_or_notify_cancel():
                commit.result.set_exception(self._reason())


def _as_server_error(error: Exception) -> RolloutError:
    if isinstance(error, RolloutError):
        return error
    _log.error("A request failed.", exc_info=error)
    return ServerError(f"The request failed in the engine: {error!r}")
