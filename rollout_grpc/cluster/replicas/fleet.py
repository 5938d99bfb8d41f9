"""Keeps the replicas running, and lets only those serve that hold what is agreed."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from rollout_grpc.cluster.replicas.catching_up import catch_up
from rollout_grpc.cluster.replicas.desired_state import DesiredState
from rollout_grpc.cluster.replicas.link import Actor, Link, ReplicaLostError
from rollout_grpc.cluster.replicas.messages import Greeting
from rollout_grpc.cluster.replicas.routing import Router
from rollout_grpc.cluster.replicas.summary import Seat
from rollout_grpc.core.control import SleepLevel
from rollout_grpc.core.errors import RolloutError, ServerError, StartupError, UnavailableError
from rollout_grpc.engine.options import EngineOptions

_log = logging.getLogger(__name__)

PATIENCE_SECONDS = 120.0
"""How long a call waits while no replica is ready."""
_FAILED_STARTS = 3


class Fleet:
    def __init__(self, actors: Sequence[Actor], options: EngineOptions) -> None:
        self.agreed = DesiredState()
        self.router = Router(options.max_sequences)
        self.seats = [Seat(index) for index in range(len(actors))]
        self.cuts: Counter[str] = Counter()
        """By adapter, or "" for the model: the commits that no sample may span."""
        self.staging = asyncio.Lock()
        """No replica joins while it is held. Take it before `changing`."""
        self.changing = asyncio.Lock()
        """Held for what the replicas must all do in the same order, and may take time over."""
        self.committing = asyncio.Lock()
        """Held while the replicas may differ in their weights. Take it after `changing`."""
        self.failure: asyncio.Future[RolloutError] = asyncio.get_running_loop().create_future()
        self._actors, self._options = actors, options
        self._news = asyncio.Event()
        self._keepers: list[asyncio.Task[None]] = []

    @property
    def ready(self) -> list[Link]:
        return [seat.link for seat in self.seats if seat.link and not seat.link.closed.done()]

    @property
    def holds_sleepers(self) -> bool:
        """Whether it sleeps on requests that it had begun."""
        return bool(self.agreed.sleep_level) and any(link.has_marked_streams for link in self.ready)

    async def open(self) -> list[Greeting]:
        """Returns once every replica serves."""
        greetings = await asyncio.gather(*map(self._start, self._actors))
        if len(kinds := {(g.info.dtype.value, g.info.max_model_len) for g in greetings}) > 1:
            raise StartupError(
                f"The replicas chose different dtypes or context lengths: {sorted(kinds)}. "
                "Set --dtype and --max-model-len."
            )
        info = greetings[0].info
        self._options = replace(self._options, dtype=info.dtype, max_model_len=info.max_model_len)
        for seat, actor, greeting in zip(self.seats, self._actors, greetings, strict=True):
            seat.link = Link(seat.index, actor, greeting)
            self._keepers.append(asyncio.create_task(self._keep(seat, actor)))
        return greetings

    async def close(self) -> None:
        self._give_up(UnavailableError("The server is stopping."))
        for keeper in self._keepers:
            keeper.cancel()
        for link in self.ready:
            link.close("The server is stopping.")
        await asyncio.gather(*self._keepers, return_exceptions=True)

    async def wait_for_replica(self, unless: Callable[[], bool] = lambda: False) -> None:
        """`unless` is looked at again after each `notify`."""
        if self.ready:
            return
        try:
            async with asyncio.timeout(PATIENCE_SECONDS):
                while not (self.ready or unless() or self.failure.done()):
                    await self._news.wait()
        except TimeoutError:
            raise UnavailableError(
                f"No replica has been ready for {PATIENCE_SECONDS:.0f} s. See the server's log, "
                "and check that the Ray cluster has room for them."
            ) from None
        if self.failure.done():
            raise UnavailableError(str(self.failure.result()))

    def notify(self) -> None:
        self._news.set()
        self._news = asyncio.Event()

    async def tell_all(self, method: str, *arguments: Any) -> list[Any]:
        """The answers of those that live to give one."""
        calls = [link.call(method, *arguments) for link in self.ready]
        answers = await asyncio.gather(*calls, return_exceptions=True)
        answers = [answer for answer in answers if not isinstance(answer, ReplicaLostError)]
        for answer in answers:
            if isinstance(answer, BaseException):
                raise answer
        return answers

    async def sleep(self, level: SleepLevel) -> None:
        async with self.changing:
            if not self.agreed.sleep_level:
                for link in self.ready:
                    link.mark_streams()
            self.agreed.sleep_level = max(self.agreed.sleep_level, level)
            self.router.forget()
            await self.tell_all("sleep", level)

    def check_weights(self) -> None:
        if not self.ready and not self.failure.done() and self.agreed.lose_weights():
            _log.error("No replica holds the current weights any more. Waiting for a whole update.")
            self.notify()

    async def _keep(self, seat: Seat, actor: Actor) -> None:
        while seat.link:
            reason = await asyncio.shield(seat.link.closed)
            _log.warning("Replica %d is gone, and will be started again: %s", seat.index, reason)
            seat.vacate()
            self.router.forget(seat.index)
            self.check_weights()
            while not await self._try_to_fill(seat, actor):
                if all(other.failed_starts >= _FAILED_STARTS for other in self.seats):
                    return self._give_up(ServerError("No replica can be started again."))
                await asyncio.sleep(min(30, 2**seat.failed_starts / 4))

    async def _try_to_fill(self, seat: Seat, actor: Actor) -> bool:
        link = None
        try:
            link = Link(seat.index, actor, await self._start(actor))
            async with self.staging, self.changing:
                await catch_up(link, self.agreed, self._donor)
                seat.link, seat.failed_starts = link, 0
        except RolloutError as error:
            _log.warning("Replica %d did not start: %s", seat.index, error)
            seat.failed_starts += 1
            return False
        finally:
            if link and not seat.link:
                link.close("It did not catch up.")
        _log.info("Replica %d is back.", seat.index)
        self.notify()
        return True

    async def _start(self, actor: Actor) -> Greeting:
        try:
            await actor.reach()
            answer = await actor.start(self._options)
        except Exception as error:
            raise StartupError(f"A replica ended while it was starting: {error}") from error
        if isinstance(answer, RolloutError):
            raise answer
        return answer

    def _donor(self) -> Link | None:
        self.check_weights()
        return min(self.ready, key=lambda link: link.load, default=None)

    def _give_up(self, reason: RolloutError) -> None:
        if not self.failure.done():
            self.failure.set_result(reason)
        self.notify()
