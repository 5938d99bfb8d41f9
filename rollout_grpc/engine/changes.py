"""What happens between two steps, and which jobs it has to wait for."""

import enum
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from rollout_grpc.core.weights import InFlight
from rollout_grpc.engine.jobs import Job, ScoreJob
from rollout_grpc.scheduling.scheduler import Scheduler
from rollout_grpc.scheduling.sequence import NO_ROW

READER_TIMEOUT_SECONDS = 5.0
"""How long a change waits for a call whose caller has stopped reading."""


class WeightsState(enum.Enum):
    """Only a commit leads back to `SERVED`."""

    SERVED = enum.auto()
    OVERWRITING = enum.auto()
    """An update is being written in place. Requests wait."""
    SPOILED = enum.auto()
    """That update has failed. Requests are refused."""
    FREED = enum.auto()
    """The engine is in its deeper sleep. Requests wait."""


@dataclass(frozen=True)
class Change:
    apply: Callable[[], Any]
    in_flight: InFlight
    adapter: str | None
    """None: it concerns every job."""
    is_update: bool
    result: Future[Any] = field(default_factory=Future)

    def concerns(self, job: Job) -> bool:
        return self.adapter in (None, job.namespace)

    def drains(self, job: Job) -> bool:
        # One version scores a whole call, so scoring that has begun is always drained.
        drained = self.in_flight is InFlight.DRAIN or isinstance(job, ScoreJob)
        return drained and job.under_way and self.concerns(job)

    def waits_for(self, job: Job) -> bool:
        # Else a prefill that takes longer than the time between two updates would never end.
        restarted = job.restarted and job.row != NO_ROW and job.outbox.full_since is None
        return self.drains(job) or (restarted and self.is_update and self.concerns(job))


class Changes:
    """The changes that are due, in order. The first may be waiting for some jobs."""

    def __init__(self, scheduler: Scheduler[Job]) -> None:
        self.queue: deque[Change] = deque()
        self._scheduler = scheduler
        self._awaited: list[Job] | None = None

    def pop(self) -> Change:
        self._awaited = None
        return self.queue.popleft()

    def note_arrival(self, job: Job) -> None:
        if self._awaited is not None and self.queue[0].waits_for(job):
            self._awaited.append(job)

    def awaited(self) -> list[Job]:
        """What the first change waits for. The whole queue of jobs is looked at only once."""
        change, scheduler = self.queue[0], self._scheduler
        jobs = scheduler if self._awaited is None else self._awaited
        self._awaited = [job for job in jobs if change.waits_for(job) and job in scheduler]
        return [] if change.result.cancelled() else self._awaited

    def make_way(self, awaited: list[Job]) -> None:
        """A job that a change waits for must not wait for the room of one that it holds up."""
        scheduler, change = self._scheduler, self.queue[0]
        if stuck := [j for j in awaited if j.row == NO_ROW and j.outbox.full_since is None]:
            others = [job for job in scheduler.running if not change.waits_for(job)]
            for job in reversed(stuck + others):
                scheduler.preempt(job)


def has_stopped_reading(job: Job) -> bool:
    since = job.outbox.full_since
    return since is not None and time.monotonic() - since > READER_TIMEOUT_SECONDS
