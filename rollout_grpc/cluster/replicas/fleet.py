"""Keeps the replicas running, and lets only those serve that are in the desired state."""

import asyncio
import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import TypeVar, TypeVarTuple

from rollout_grpc.cluster.replicas.catch_up import catch_up
from rollout_grpc.cluster.replicas.desired_state import DesiredState
from rollout_grpc.cluster.replicas.link import Actor, Link, ReplicaLostError
from rollout_grpc.cluster.replicas.messages import Handshake
from rollout_grpc.cluster.replicas.operations import Operations
from rollout_grpc.cluster.replicas.routing import RoutingPolicy
from rollout_grpc.cluster.replicas.summary import Member
from rollout_grpc.core.control import SleepLevel
from rollout_grpc.core.errors import RolloutError, ServerError, StartupError, UnavailableError
from rollout_grpc.engine.options import EngineOptions

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

_log = logging.getLogger(__name__)

READY_TIMEOUT_SECONDS = 120.0
"""How long a call waits while no replica is ready."""
_FAILED_STARTS = 3


class Fleet:
    def __init__(self, actors: Sequence[Actor], options: EngineOptions) -> None:
        self.desired = DesiredState()
        self.routing = RoutingPolicy(options.max_sequences)
        self.members = [Member(index) for index in range(len(actors))]
        self.barriers: Counter[str] = Counter()
        """By adapter, or "" for the model: how many `drain` and `abort` commits there were."""
        self.staging = asyncio.Lock()
        """No replica joins while it is held. Take it before `changing`."""
        self.changing = asyncio.Lock()
        """Held for what the replicas must all do in the same order, and may take time over."""
        self.committing = asyncio.Lock()
        """Held while the replicas may differ in their weights. Take it after `changing`."""
        self.failure: asyncio.Future[RolloutError] = asyncio.get_running_loop().create_future()
        self._actors, self._options = actors, options
        self._changed = asyncio.Event()
        self._supervisors: list[asyncio.Task[None]] = []

    @property
    def ready(self) -> list[Link]:
        return [
            member.link for member in self.members if member.link and not member.link.closed.done()
        ]

    @property
    def sleeps_on_open_requests(self) -> bool:
        """Whether it sleeps on requests that it had begun."""
        return bool(self.desired.sleep_level) and any(
            link.has_marked_streams for link in self.ready
        )

    async def open(self) -> list[Handshake]:
        """Returns once every replica serves."""
        handshakes = await asyncio.gather(*map(self._start, self._actors))
        if len(kinds := {(g.info.dtype.value, g.info.max_model_len) for g in handshakes}) > 1:
            raise StartupError(
                f"The replicas chose different dtypes or context lengths: {sorted(kinds)}. "
                "Set --dtype and --max-model-len."
            )
        info = handshakes[0].info
        self._options = replace(self._options, dtype=info.dtype, max_model_len=info.max_model_len)
        for member, actor, handshake in zip(self.members, self._actors, handshakes, strict=True):
            member.link = Link(member.index, actor, handshake)
            self._supervisors.append(asyncio.create_task(self._supervise(member, actor)))
        return handshakes

    async def close(self) -> None:
        self._give_up(UnavailableError("The server is stopping."))
        for supervisor in self._supervisors:
            supervisor.cancel()
        for link in self.ready:
            link.close("The server is stopping.")
        await asyncio.gather(*self._supervisors, return_exceptions=True)

    async def wait_for_replica(self, unless: Callable[[], bool] = lambda: False) -> None:
        """`unless` is looked at again after each `notify`."""
        if self.ready:
            return
        try:
            async with asyncio.timeout(READY_TIMEOUT_SECONDS):
                while not (self.ready or unless() or self.failure.done()):
                    await self._changed.wait()
        except TimeoutError:
            raise UnavailableError(
                f"No replica has been ready for {READY_TIMEOUT_SECONDS:.0f} s. See the server's "
                "log, and check that the Ray cluster has room for them."
            ) from None
        if self.failure.done():
            raise UnavailableError(str(self.failure.result()))

    def notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def call_all(
        self, method: Callable[[Operations, *Arguments], Awaitable[T]], *arguments: *Arguments
    ) -> list[T]:
        """The answers of those that live to give one."""
        calls = [link.call(method, *arguments) for link in self.ready]
        await asyncio.gather(*calls, return_exceptions=True)
        return [c.result() for c in calls if not isinstance(c.exception(), ReplicaLostError)]

    async def sleep(self, level: SleepLevel) -> None:
        async with self.changing:
            if not self.desired.sleep_level:
                for link in self.ready:
                    link.mark_streams()
            self.desired.sleep_level = max(self.desired.sleep_level, level)
            self.routing.forget()
            await self.call_all(Operations.sleep, level)

    def check_weights(self) -> None:
        if not self.ready and not self.failure.done() and self.desired.lose_weights():
            _log.error("No replica holds the current weights any more. Waiting for a whole update.")
            self.notify()

    async def _supervise(self, member: Member, actor: Actor) -> None:
        while member.link:
            reason = await asyncio.shield(member.link.closed)
            _log.warning("Replica %d is gone, and will be started again: %s", member.index, reason)
            member.record_death()
            self.routing.forget(member.index)
            self.check_weights()
            while not await self._try_to_restart(member, actor):
                if all(other.failed_starts >= _FAILED_STARTS for other in self.members):
                    return self._give_up(ServerError("No replica can be started again."))
                await asyncio.sleep(min(30, 2**member.failed_starts / 4))

    async def _try_to_restart(self, member: Member, actor: Actor) -> bool:
        link = None
        try:
            link = Link(member.index, actor, await self._start(actor))
            async with self.staging, self.changing:
                await catch_up(link, self.desired, self._source)
                member.link, member.failed_starts = link, 0
        except RolloutError as error:
            _log.warning("Replica %d did not start: %s", member.index, error)
            member.failed_starts += 1
            return False
        finally:
            if link and not member.link:
                link.close("It did not catch up.")
        _log.info("Replica %d is back.", member.index)
        self.notify()
        return True

    async def _start(self, actor: Actor) -> Handshake:
        try:
            await actor.reach()
            return await actor.start(self._options)
        except StartupError:
            raise
        except Exception as error:
            raise StartupError(f"A replica ended while it was starting: {error}") from error

    def _source(self) -> Link | None:
        self.check_weights()
        return min(self.ready, key=lambda link: link.load, default=None)

    def _give_up(self, reason: RolloutError) -> None:
        if not self.failure.done():
            self.failure.set_result(reason)
        self.notify()
