"""The loop that owns the model: it runs steps, and changes weights and state between them."""

import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NoReturn, TypeVar

from rollout_grpc.core.control import SleepLevel
from rollout_grpc.core.errors import (
    DeadlineExceededError,
    PreconditionError,
    RolloutError,
    ServerError,
    UnavailableError,
)
from rollout_grpc.core.info import Counters
from rollout_grpc.core.weights import InFlight
from rollout_grpc.engine.commands import Commands, settle
from rollout_grpc.engine.executor import Executor
from rollout_grpc.engine.jobs import Job, SampleJob, ScoreJob
from rollout_grpc.engine.policies import BASE, Policies
from rollout_grpc.model.lora import Lora
from rollout_grpc.runners.interface import Runner
from rollout_grpc.scheduling.scheduler import Scheduler
from rollout_grpc.weights.memory import empty_caches

T = TypeVar("T")

READER_PATIENCE_SECONDS = 5.0
"""How long a change waits for a call whose caller has stopped reading."""
_CLOCK_SECONDS = 0.05


@dataclass(frozen=True)
class _Change:
    """Something that happens between two steps, once the jobs that it would spoil have ended."""

    apply: Callable[[], Any]
    in_flight: InFlight
    adapter: str | None
    """None: it concerns every job."""
    result: Future[Any] = field(default_factory=Future)

    def concerns(self, job: Job) -> bool:
        return self.adapter in (None, job.namespace)

    def waits_for(self, job: Job) -> bool:
        # One version scores a whole call, so scoring that has begun is always drained.
        drained = self.in_flight is InFlight.DRAIN or isinstance(job, ScoreJob)
        return drained and job.under_way and self.concerns(job)


class Engine:
    """`run` and `step` belong to one thread. Any thread may call the other public methods.

    Where one returns a future, cancelling it successfully means that nothing happens.
    """

    def __init__(self, runner: Runner, scheduler: Scheduler[Job]) -> None:
        self.scheduler = scheduler
        self.policies = Policies()
        self.sleep_level = SleepLevel.AWAKE
        self.suspended = False
        """The weights are absent or being overwritten, until the next commit."""
        self._runner = runner
        self._executor = Executor(runner, scheduler, self.policies)
        self._commands = Commands()
        self._changes: deque[_Change] = deque()
        self._paused_until = 0.0
        self._refusal: str | None = None

    @property
    def policy_version(self) -> int:
        return self.policies[BASE].version

    @property
    def paused(self) -> bool:
        return time.monotonic() < self._paused_until

    @property
    def counters(self) -> Counters:
        return self._executor.tally.read(self.scheduler.preemptions)

    def run(self) -> None:
        """Steps until `stop`, then fails whatever is left."""
        try:
            while not self._commands.closed:
                watching_the_clock = self.paused
                if not self.step():
                    waits = watching_the_clock or self.paused or self._changes
                    self._commands.run_next(_CLOCK_SECONDS if waits else None)
        except BaseException as error:
            self._commands.close(ServerError(f"The engine has failed: {error!r}"))
            raise
        finally:
            self._fail_everything()

    def step(self) -> bool:
        """Returns whether there was anything to compute."""
        self._commands.run_pending()
        self._set_aside_unread()
        self._apply_changes()
        self._make_way()
        if self.suspended or self.sleep_level:
            return False
        if plan := self.scheduler.plan(partial(self._may_run, self.paused)):
            self._executor.execute(plan)
        return bool(plan)

    def stop(self) -> None:
        self._commands.close(UnavailableError("The server is stopping."))

    # Requests

    def submit(self, jobs: Iterable[Job]) -> None:
        self._commands.send(partial(self._accept, jobs))

    def cancel(self, jobs: Iterable[Job]) -> None:
        def remove() -> None:
            for job in jobs:
                self.scheduler.remove(job)

        self._commands.offer(remove)

    def nudge(self) -> None:
        """Makes an idle engine look at its jobs again."""
        self._commands.offer()

    def abort(self, request_id: str | None) -> Future[int]:
        return self._commands.call(
            lambda: self._abort(lambda job: request_id in (None, job.request.request_id))
        )

    # Weights

    def commit(
        self, swap: Callable[[], None], policy_version: int | None, in_flight: InFlight
    ) -> Future[tuple[int, float]]:
        """Runs `swap` between two steps. Gives the new version and the seconds that it took."""

        def apply() -> tuple[int, float]:
            began = time.perf_counter()
            swap()
            self._outdate(None, in_flight)
            self.suspended, self._refusal = False, None
            if self.sleep_level is SleepLevel.WEIGHTS:
                self._wake()
            return self.policies.advance(BASE, policy_version), time.perf_counter() - began

        return self._change(apply, in_flight)

    def commit_adapter(
        self, name: str, lora: Lora, policy_version: int | None, in_flight: InFlight
    ) -> Future[tuple[int, float]]:
        """Like `commit`. Other adapters' sequences and prefixes are left as they are."""

        def apply() -> tuple[int, float]:
            began = time.perf_counter()
            self._outdate(name, in_flight)
            return self.policies.advance(name, policy_version, lora), time.perf_counter() - began

        return self._change(apply, in_flight, name)

    def unload_adapter(self, name: str) -> Future[None]:
        def apply() -> None:
            if name == BASE or name not in self.policies:
                raise self.policies.unknown(name)
            self._abort(lambda job: job.namespace == name)
            self.scheduler.reset(name)
            del self.policies[name]

        return self._change(apply, InFlight.ABORT, name)

    def suspend(self, in_flight: InFlight) -> Future[None]:
        """Once it is done, nothing reads the weights until the next `commit`. Requests wait."""

        def apply() -> None:
            self._outdate(None, in_flight)
            self.suspended = True

        return self._change(apply, in_flight)

    def refuse(self, reason: str) -> None:
        """Fails every request, present and future, until the next `commit`."""

        def apply() -> None:
            self._refusal = reason
            for job in self.scheduler:
                self._executor.fail(job, PreconditionError(reason))

        self._commands.offer(apply)

    def reset_prefix_cache(self) -> Future[None]:
        return self._commands.call(partial(self.scheduler.reset, keep_started=True))

    # Pausing and sleeping

    def pause(self, seconds: float) -> Future[None]:
        """For so long from now on. 0 ends a pause."""

        def apply() -> None:
            self._paused_until = time.monotonic() + seconds

        return self._commands.call(apply)

    def sleep(self, level: SleepLevel) -> Future[None]:
        """Frees the cache. At the deeper level, the caller goes on to free the weights."""

        def apply() -> None:
            self.scheduler.reset()
            self._runner.allocate(1)
            empty_caches("empty_cache")
            self.sleep_level = max(self.sleep_level, level)
            self.suspended |= level is SleepLevel.WEIGHTS

        return self._change(apply, InFlight.RECOMPUTE)

    def wake(self) -> Future[None]:
        def apply() -> None:
            if self.sleep_level is SleepLevel.WEIGHTS:
                raise PreconditionError(
                    "The server freed its weights when it went to sleep. "
                    "Send it a whole update, which wakes it."
                )
            if self.sleep_level:
                self._wake()

        return self._change(apply, InFlight.KEEP, BASE)

    # On the engine's thread

    def _accept(self, jobs: Iterable[Job]) -> None:
        for job in jobs:
            if self._refusal:
                job.outbox.deliver(PreconditionError(self._refusal))
            elif job.namespace not in self.policies and not job.request.min_policy_version:
                job.outbox.deliver(self.policies.unknown(job.namespace))
            else:
                self.scheduler.add(job)

    def _may_run(self, paused: bool, job: Job) -> bool:
        if job.outbox.full_since is not None:
            return False
        if job.under_way:
            return not paused or any(change.waits_for(job) for change in self._changes)
        if paused or any(change.concerns(job) for change in self._changes):
            return False
        return self.policies.reached(job.namespace, job.request.min_policy_version)

    def _set_aside_unread(self) -> None:
        """A caller that does not read may hold neither room in the batch nor a change."""
        for job in [job for job in self.scheduler.running if job.outbox.full_since is not None]:
            self.scheduler.preempt(job)
        for job in filter(self._changes[0].waits_for, self.scheduler) if self._changes else ():
            since = job.outbox.full_since
            if since is not None and time.monotonic() - since > READER_PATIENCE_SECONDS:
                reason = "The caller stopped reading its replies while an update waited for it."
                self._executor.fail(job, DeadlineExceededError(reason))

    def _make_way(self) -> None:
        """A job that a change waits for must not wait for the room of one that it holds up."""
        if not self._changes:
            return
        awaited = self._changes[0].waits_for
        stuck = [j for j in self.scheduler.waiting if awaited(j) and j.outbox.full_since is None]
        others = [job for job in self.scheduler.running if not awaited(job)]
        for job in reversed(stuck + others) if stuck else ():
            self.scheduler.preempt(job)

    def _change(
        self, apply: Callable[[], T], in_flight: InFlight, adapter: str | None = None
    ) -> Future[T]:
        change = _Change(apply, in_flight, adapter)
        self._commands.send(partial(self._changes.append, change))
        return change.result

    def _apply_changes(self) -> None:
        while self._changes:
            change = self._changes[0]
            apply = change.apply
            if not change.result.cancelled() and any(map(change.waits_for, self.scheduler)):
                if not (self.suspended or self.sleep_level):
                    return
                apply = _cannot_drain
            settle(self._changes.popleft().result, apply)

    def _outdate(self, adapter: str | None, in_flight: InFlight) -> None:
        if in_flight is InFlight.ABORT:
            self._abort(
                lambda j: (
                    j.under_way and isinstance(j, SampleJob) and adapter in (None, j.namespace)
                )
            )
        self.scheduler.reset(adapter, keep_started=in_flight is not InFlight.RECOMPUTE)

    def _abort(self, chosen: Callable[[Job], bool]) -> int:
        jobs = list(filter(chosen, self.scheduler))
        for job in jobs:
            self._executor.abort(job)
        return len(jobs)

    def _wake(self) -> None:
        self._runner.allocate(self.scheduler.pool.capacity)
        self.sleep_level = SleepLevel.AWAKE

    def _fail_everything(self) -> None:
        self._commands.run_pending()
        for job in self.scheduler:
            self._executor.fail(job, self._commands.reason())
        for change in self._changes:
            settle(change.result, partial(_raise, self._commands.reason()))


def _cannot_drain() -> NoReturn:
    raise PreconditionError(
        "Samples cannot be drained while the server sleeps or lacks weights. "
        "Choose another in-flight mode, or abort them first."
    )


def _raise(error: RolloutError) -> NoReturn:
    raise error
