"""The front door's line to one life of one replica."""

import asyncio
import itertools
from collections.abc import AsyncGenerator
from typing import Any, Protocol

from rollout_grpc.cluster.replicas.messages import (
    WINDOW,
    Call,
    Cancel,
    Credit,
    Greeting,
    Order,
    Reply,
)
from rollout_grpc.core.errors import RolloutError, UnavailableError
from rollout_grpc.engine.options import EngineOptions

SILENT_SECONDS = 60
"""A replica that answers nothing for so long is taken for dead."""


class Actor(Protocol):
    """A `Replica` in a process that is started again whenever it dies. Calls may raise anything."""

    async def reach(self) -> None:
        """Returns once a process is there that has not been started."""

    async def start(self, options: EngineOptions) -> Greeting | RolloutError: ...

    async def send(self, orders: list[Order]) -> None: ...

    async def receive(self) -> list[Reply]: ...


class ReplicaLostError(UnavailableError):
    """The call may be made again on another replica."""


class Link:
    """Any number of calls share two calls to the actor, so a step's pieces cost one message.

    Once closed, it sends nothing and delivers nothing, whatever the replica goes on doing.
    """

    def __init__(self, index: int, actor: Actor, greeting: Greeting) -> None:
        self.index, self.greeting, self.info = index, greeting, greeting.info
        self.load = 0
        """The unfinished sequences that were routed here."""
        self.closed: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._actor = actor
        self._numbers = itertools.count()
        self._orders: list[Order] = []
        self._has_orders = asyncio.Event()
        self._open: dict[int, asyncio.Future[Any] | asyncio.Queue[Reply]] = {}
        self._marked: set[int] = set()
        self._tasks = [asyncio.create_task(f()) for f in (self._send, self._receive, self._watch)]
        for task in self._tasks:
            task.add_done_callback(self._close_on_failure)

    def call(self, method: str, *arguments: Any) -> asyncio.Future[Any]:
        """Takes its place in the order at once. Cancelling the future does not stop the work."""
        result = asyncio.get_running_loop().create_future()
        self._begin(method, arguments, result)
        return result

    async def stream(self, method: str, *arguments: Any) -> AsyncGenerator[Any, None]:
        replies: asyncio.Queue[Reply] = asyncio.Queue()
        number = self._begin(method, arguments, replies)
        taken = 0
        try:
            while (reply := await replies.get()).size:
                taken += reply.size
                if taken >= WINDOW // 2:
                    self._order(Credit(number, taken))
                    taken = 0
                yield reply.value
            if isinstance(reply.value, RolloutError):
                raise reply.value
        finally:
            if self._open.pop(number, None):
                self._order(Cancel(number))

    def mark_streams(self) -> None:
        self._marked = {n for n, each in self._open.items() if isinstance(each, asyncio.Queue)}

    @property
    def has_marked_streams(self) -> bool:
        return not self._marked.isdisjoint(self._open)

    def refresh(self) -> asyncio.Future[Any]:
        """Brings `info` up to date."""
        reading = self.call("info")
        reading.add_done_callback(self._take_info)
        return reading

    def close(self, reason: str) -> None:
        if self.closed.done():
            return
        self.closed.set_result(reason)
        for task in self._tasks:
            task.cancel()
        for number in list(self._open):
            self._fail(number)

    def _begin(
        self,
        method: str,
        arguments: tuple[Any, ...],
        listener: asyncio.Future[Any] | asyncio.Queue[Reply],
    ) -> int:
        number = next(self._numbers)
        self._open[number] = listener
        if self.closed.done():
            self._fail(number)
        self._order(Call(number, method, arguments))
        return number

    def _order(self, order: Order) -> None:
        if not self.closed.done():
            self._orders.append(order)
            self._has_orders.set()

    def _fail(self, number: int) -> None:
        error = ReplicaLostError(f"Replica {self.index} is gone: {self.closed.result()}")
        self._deliver(Reply(number, error))

    def _deliver(self, reply: Reply) -> None:
        listener = self._open.get(reply.number)
        if not reply.size:
            self._open.pop(reply.number, None)
        if isinstance(listener, asyncio.Queue):
            listener.put_nowait(reply)
        elif listener is None or listener.done():
            return
        elif isinstance(reply.value, RolloutError):
            listener.set_exception(reply.value)
            listener.exception()  # Some calls are made with nobody to wait for them.
        else:
            listener.set_result(reply.value)

    def _take_info(self, reading: asyncio.Future[Any]) -> None:
        if not (reading.cancelled() or reading.exception()):
            self.info = reading.result()

    async def _send(self) -> None:
        # One at a time, because Ray does not keep the order of an async actor's calls.
        while await self._has_orders.wait():
            self._has_orders.clear()
            orders, self._orders = self._orders, []
            await self._actor.send(orders)

    async def _receive(self) -> None:
        while True:
            for reply in await self._actor.receive():
                self._deliver(reply)

    async def _watch(self) -> None:
        while True:
            reading = self.refresh()
            # Counted, not timed: a front door that was itself suspended must not blame the replica.
            for _ in range(SILENT_SECONDS):
                await asyncio.sleep(1)
                if reading.done():
                    break
            else:
                raise TimeoutError(f"It has not answered for {SILENT_SECONDS} s.")

    def _close_on_failure(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled():
            self.close(str(task.exception()))
