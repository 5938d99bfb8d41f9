"""The loop that owns the model: it runs steps, and changes weights and state between them."""

import time
from collections.abc import Callable, Collection
from concurrent.futures import Future
from functools import partial
from typing import NoReturn, TypeVar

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
from rollout_grpc.engine.changes import Change, Changes, WeightsState, has_stopped_reading
from rollout_grpc.engine.commands import Commands, settle
from rollout_grpc.engine.executor import Executor
from rollout_grpc.engine.jobs import Job, SampleJob
from rollout_grpc.engine.policies import BASE, Policies
from rollout_grpc.model.devices import raise_if_gpu_lost
from rollout_grpc.model.lora import Lora
from rollout_grpc.runners.interface import Runner
from rollout_grpc.sampling.sampler import Sampler
from rollout_grpc.scheduling.scheduler import Scheduler
from rollout_grpc.scheduling.sequence import NO_ROW
from rollout_grpc.speculation.estimates import StepCost
from rollout_grpc.weights.memory import empty_caches

T = TypeVar("T")

_CLOCK_SECONDS = 0.05


class Engine:
    """`run` and `step` belong to one thread. Any thread may call the other public methods.

    Where one returns a future, cancelling it successfully means that nothing happens.
    """

    def __init__(
        self,
        runner: Runner,
        scheduler: Scheduler[Job],
        sampler: Sampler,
        cost: StepCost | None,
        *,
        overlap: bool,
    ) -> None:
        self.scheduler = scheduler
        self.policies = Policies()
        self.weights_state = WeightsState.SERVED
        self._runner = runner
        self._executor = Executor(runner, scheduler, self.policies, sampler, cost, overlap=overlap)
        self._commands = Commands()
        self._changes = Changes(scheduler)
        self._has_cache = True
        self._paused_until = 0.0
        self._pause_holds = False
        """The pause, as the jobs were last reviewed under it."""
        self._review_due = False
        self._refusal = ""
        """What requests are told while the weights are `SPOILED`."""
        self._suspended_at = 0.0

    @property
    def policy_version(self) -> int:
        return self.policies[BASE].version

    @property
    def paused(self) -> bool:
        return time.monotonic() < self._paused_until

    @property
    def sleep_level(self) -> SleepLevel:
        if self.weights_state is WeightsState.FREED:
            return SleepLevel.WEIGHTS
        return SleepLevel.AWAKE if self._has_cache else SleepLevel.CACHE

    @property
    def counters(self) -> Counters:
        return self._executor.stats.read(self.scheduler.preemptions)

    def run(self) -> None:
        """Steps until `stop`, then fails whatever is left."""
        try:
            while not self._commands.closed:
                if not self.step():
                    watches_the_clock = self._pause_holds or self._changes.queue
                    self._commands.run_next(_CLOCK_SECONDS if watches_the_clock else None)
        except BaseException as error:
            self._commands.close(ServerError(f"The engine has failed: {error!r}"))
            raise
        finally:
            self._fail_everything()

    def step(self) -> bool:
        """Returns whether there was anything to compute."""
        self._commands.run_pending()
        self._apply_changes()
        self._review_jobs()
        return self._can_compute and self._executor.step()

    def stop(self) -> None:
        self._commands.close(UnavailableError("The server is stopping."))

    # Requests

    def submit(self, jobs: Collection[Job]) -> None:
        self._commands.send(partial(self._accept, jobs))

    def cancel(self, jobs: Collection[Job]) -> None:
        def remove() -> None:
            for job in jobs:
                self.scheduler.remove(job)

        self._commands.offer(remove)

    def review(self, jobs: Collection[Job]) -> None:
        """Their caller has fallen behind, has caught up, or wants its next pieces."""

        def apply() -> None:
            for job in [job for job in jobs if job.outbox.wants_more]:
                job.flush()
            self.scheduler.review(jobs, self._may_run)

        self._commands.offer(apply)

    def abort(self, request_id: str | None) -> Future[int]:
        return self._call(
            lambda: self._abort(lambda job: request_id in (None, job.request.request_id))
        )

    # Weights

    def commit(
        self, swap: Callable[[], None], policy_version: int | None, in_flight: InFlight
    ) -> Future[tuple[int, float]]:
        """Runs `swap` between two steps. Gives the new version, and the seconds of stall."""

        def apply() -> tuple[int, float]:
            overwritten = self.weights_state is WeightsState.OVERWRITING
            began = self._suspended_at if overwritten else time.perf_counter()
            if self.weights_state is WeightsState.FREED:
                self._wake()
            swap()
            self._outdate(None, in_flight)
            self.weights_state = WeightsState.SERVED
            return self.policies.advance(BASE, policy_version), time.perf_counter() - began

        return self._change(apply, in_flight, is_update=True)

    def commit_adapter(
        self, name: str, lora: Lora, policy_version: int | None, in_flight: InFlight
    ) -> Future[tuple[int, float]]:
        """Like `commit`. Other adapters' sequences and prefixes are left as they are."""

        def apply() -> tuple[int, float]:
            began = time.perf_counter()
            self._outdate(name, in_flight)
            return self.policies.advance(name, policy_version, lora), time.perf_counter() - began

        return self._change(apply, in_flight, name, is_update=True)

    def unload_adapter(self, name: str) -> Future[None]:
        def apply() -> None:
            if name == BASE or name not in self.policies:
                raise self.policies.unknown(name)
            self._abort(lambda job: job.namespace == name)
            self._reset(name)
            del self.policies[name]

        return self._change(apply, InFlight.ABORT, name)

    def suspend(self, in_flight: InFlight) -> Future[None]:
        """Once it is done, nothing reads the weights until the next `commit`. Requests wait."""

        def apply() -> None:
            self._outdate(None, in_flight)
            self.weights_state, self._suspended_at = WeightsState.OVERWRITING, time.perf_counter()

        return self._change(apply, in_flight, is_update=True)

    def refuse(self, reason: str) -> None:
        """Fails every request, present and future, until the next `commit`."""

        def apply() -> None:
            self.weights_state, self._refusal = WeightsState.SPOILED, reason
            for job in self.scheduler:
                self._executor.fail(job, PreconditionError(reason))

        self._commands.offer(apply)

    def check_gpu(self) -> None:
        """Ends the engine if another thread's failure has cost the process its GPU."""
        self._commands.offer(raise_if_gpu_lost)

    def reset_prefix_cache(self) -> Future[None]:
        # The weights stay, so a prefill that would be dropped a second time can go on instead.
        return self._call(partial(self._reset, None, lambda job: job.started or job.restarted))

    # Pausing and sleeping

    def pause(self, seconds: float) -> Future[None]:
        """For so long from now on. 0 ends a pause."""

        def apply() -> None:
            self._paused_until = time.monotonic() + seconds

        return self._call(apply)

    def sleep(self, level: SleepLevel) -> Future[None]:
        """Frees the cache. At the deeper level, the caller goes on to free the weights."""

        def apply() -> None:
            self._reset()
            self._runner.allocate(1)
            empty_caches()
            self._has_cache = False
            if level is SleepLevel.WEIGHTS:
                self.weights_state = WeightsState.FREED

        return self._change(apply, InFlight.RECOMPUTE)

    def wake(self) -> Future[None]:
        def apply() -> None:
            if self.weights_state is WeightsState.FREED:
                raise PreconditionError(
                    "The server freed its weights when it went to sleep. "
                    "Send it a whole update, which wakes it."
                )
            self._wake()

        return self._change(apply, InFlight.KEEP, BASE)

    # On the engine's thread

    @property
    def _can_compute(self) -> bool:
        return self._has_cache and self.weights_state is WeightsState.SERVED

    def _accept(self, jobs: Collection[Job]) -> None:
        for job in jobs:
            if self.weights_state is WeightsState.SPOILED:
                job.outbox.deliver(PreconditionError(self._refusal))
            elif job.namespace not in self.policies and not job.request.min_policy_version:
                job.outbox.deliver(self.policies.unknown(job.namespace))
            else:
                self.scheduler.add(job, held=not self._may_run(job))
                self._changes.note_arrival(job)

    def _may_run(self, job: Job) -> bool:
        changes = self._changes.queue
        if job.outbox.full_since is not None:
            return False
        if changes and any(change.waits_for(job) for change in changes):
            return True
        if job.under_way:
            return not self._pause_holds
        if self._pause_holds or (changes and any(change.concerns(job) for change in changes)):
            return False
        return self.policies.reached(job.namespace, job.request.min_policy_version)

    def _review_jobs(self) -> None:
        """Jobs that wait are looked at only when something has happened that they depend on."""
        paused = self.paused
        if self._review_due or paused != self._pause_holds:
            self._review_due, self._pause_holds = False, paused
            self.scheduler.review(self.scheduler, self._may_run)
        elif self._changes.queue:
            self.scheduler.review(self.scheduler.running, self._may_run)

    def _call(self, work: Callable[[], T]) -> Future[T]:
        """Runs `work` with no step in flight."""

        def settled() -> T:
            self._executor.collect()
            return work()

        return self._commands.call(settled)

    def _change(
        self,
        apply: Callable[[], T],
        in_flight: InFlight,
        adapter: str | None = None,
        *,
        is_update: bool = False,
    ) -> Future[T]:
        change = Change(apply, in_flight, adapter, is_update)

        def enqueue() -> None:
            self._changes.queue.append(change)
            self._review_due = True

        self._commands.send(enqueue)
        return change.result

    def _apply_changes(self) -> None:
        while self._changes.queue:
            self._executor.collect()
            for job in filter(has_stopped_reading, self._changes.awaited()):
                reason = "The caller stopped reading its replies while an update waited for it."
                self._executor.fail(job, DeadlineExceededError(reason))
            if (awaited := self._changes.awaited()) and self._can_compute:
                self._changes.make_way(awaited)
                return
            change, self._review_due = self._changes.pop(), True
            stuck = any(map(change.drains, awaited))
            settle(change.result, _cannot_drain if stuck else change.apply)

    def _outdate(self, adapter: str | None, in_flight: InFlight) -> None:
        if in_flight is InFlight.ABORT:
            self._abort(
                lambda j: (
                    j.under_way and isinstance(j, SampleJob) and adapter in (None, j.namespace)
                )
            )
        self._reset(adapter, lambda job: job.started and in_flight is not InFlight.RECOMPUTE)

    def _reset(
        self, adapter: str | None = None, keeps: Callable[[Job], bool] = lambda _: False
    ) -> None:
        prefills = self.scheduler.unfinished_prefills()
        self._runner.forget()
        self.scheduler.reset(adapter, keeps)
        for job in prefills:
            job.restarted |= job.row == NO_ROW

    def _abort(self, chosen: Callable[[Job], bool]) -> int:
        jobs = list(filter(chosen, self.scheduler))
        for job in jobs:
            self._executor.abort(job)
        return len(jobs)

    def _wake(self) -> None:
        if self._has_cache:
            return
        capacity = self.scheduler.cache.capacity
        try:
            self._runner.allocate(capacity, self.scheduler.cache.states)
        except (MemoryError, RuntimeError):
            raise_if_gpu_lost()
            raise PreconditionError(
                f"There is no room for the cache of {capacity:,} tokens, so the server sleeps on. "
                "Free some of the device's memory, and try again."
            ) from None
        self._has_cache = True

    def _fail_everything(self) -> None:
        self._executor.abandon()
        self._commands.run_pending()
        for job in self.scheduler:
            self._executor.fail(job, self._commands.reason())
        for change in self._changes.queue:
            settle(change.result, partial(_raise, self._commands.reason()))


def _cannot_drain() -> NoReturn:
    raise PreconditionError(
        "Samples cannot be drained while the server sleeps or lacks weights. "
        "Choose another in-flight mode, or abort them first."
    )


def _raise(error: RolloutError) -> NoReturn:
    raise error
