"""The router's connection to one process of one replica."""

import asyncio
import itertools
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Any, Protocol, TypeVar, TypeVarTuple

from rollout_grpc.cluster.replicas.messages import (
    WINDOW,
    Call,
    Cancel,
    Command,
    Credit,
    Handshake,
    Piece,
    Raised,
    Reply,
)
from rollout_grpc.cluster.replicas.operations import Operations
from rollout_grpc.core.errors import UnavailableError
from rollout_grpc.core.info import ServerInfo
from rollout_grpc.engine.options import EngineOptions

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

SILENT_SECONDS = 60
"""A replica that answers nothing for so long is taken for dead."""


class Actor(Protocol):
    """A `Replica` in a process that is started again whenever it dies. Calls may raise anything."""

    async def reach(self) -> None:
        """Returns once a process is there that has not been started."""

    async def start(self, options: EngineOptions) -> Handshake:
        """Raises `StartupError` if the model cannot be served."""

    async def send(self, commands: list[Command]) -> None: ...

    async def receive(self) -> list[Reply]: ...


class ReplicaLostError(UnavailableError):
    """The call may be made again on another replica."""


class Link:
    """Any number of calls share two calls to the actor, so a step's pieces cost one message.

    Once closed, it sends nothing and delivers nothing, whatever the replica goes on doing.
    """

    def __init__(self, index: int, actor: Actor, handshake: Handshake) -> None:
        self.index, self.handshake, self.info = index, handshake, handshake.info
        self.load = 0
        """The unfinished sequences that were routed here."""
        self.closed: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._actor = actor
        self._numbers = itertools.count()
        self._commands: list[Command] = []
        self._has_commands = asyncio.Event()
        self._open: dict[int, asyncio.Future[Any] | asyncio.Queue[Reply]] = {}
        self._marked: set[int] = set()
        self._tasks = [asyncio.create_task(f()) for f in (self._send, self._receive, self._watch)]
        for task in self._tasks:
            task.add_done_callback(self._close_on_failure)

    def call(
        self, method: Callable[[Operations, *Arguments], Awaitable[T]], *arguments: *Arguments
    ) -> asyncio.Future[T]:
        """Takes its place in the order at once. Cancelling the future does not stop the work."""
        result: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._begin(method, arguments, result)
        return result

    async def stream(
        self,
        method: Callable[[Operations, *Arguments], AsyncGenerator[T, None]],
        *arguments: *Arguments,
    ) -> AsyncGenerator[T, None]:
        """Closing it stops the work."""
        replies: asyncio.Queue[Reply] = asyncio.Queue()
        number = self._begin(method, arguments, replies)
        taken = 0
        try:
            while isinstance(reply := await replies.get(), Piece):
                taken += reply.size
                if taken >= WINDOW // 2:
                    self._enqueue(Credit(number, taken))
                    taken = 0
                yield reply.value
            if isinstance(reply, Raised):
                raise reply.error
        finally:
            if self._open.pop(number, None):
                self._enqueue(Cancel(number))

    def mark_streams(self) -> None:
        self._marked = {n for n, each in self._open.items() if isinstance(each, asyncio.Queue)}

    @property
    def has_marked_streams(self) -> bool:
        return not self._marked.isdisjoint(self._open)

    def refresh(self) -> asyncio.Future[ServerInfo]:
        """Brings `info` up to date."""
        reading = self.call(Operations.info)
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
        method: Callable[..., Any],
        arguments: tuple[Any, ...],
        listener: asyncio.Future[Any] | asyncio.Queue[Reply],
    ) -> int:
        number = next(self._numbers)
        self._open[number] = listener
        if self.closed.done():
            self._fail(number)
        self._enqueue(Call(number, method, arguments))
        return number

    def _enqueue(self, command: Command) -> None:
        if not self.closed.done():
            self._commands.append(command)
            self._has_commands.set()

    def _fail(self, number: int) -> None:
        error = ReplicaLostError(f"Replica {self.index} is gone: {self.closed.result()}")
        self._deliver(Raised(number, error))

    def _deliver(self, reply: Reply) -> None:
        listener = self._open.get(reply.number)
        if not isinstance(reply, Piece):
            self._open.pop(reply.number, None)
        if isinstance(listener, asyncio.Queue):
            listener.put_nowait(reply)
        elif listener is None or listener.done():
            return
        elif isinstance(reply, Raised):
            listener.set_exception(reply.error)
            listener.exception()  # Some calls are made with nobody to wait for them.
        else:
            listener.set_result(reply.value)

    def _take_info(self, reading: asyncio.Future[ServerInfo]) -> None:
        if not (reading.cancelled() or reading.exception()):
            self.info = reading.result()

    async def _send(self) -> None:
        # One at a time, because Ray does not keep the order of an async actor's calls.
        while await self._has_commands.wait():
            self._has_commands.clear()
            commands, self._commands = self._commands, []
            await self._actor.send(commands)

    async def _receive(self) -> None:
        while True:
            for reply in await self._actor.receive():
                self._deliver(reply)

    async def _watch(self) -> None:
        while True:
            reading = self.refresh()
            # Counted, not timed: a router that was itself suspended must not blame the replica.
            for _ in range(SILENT_SECONDS):
                await asyncio.sleep(1)
                if reading.done():
                    break
            else:
                raise TimeoutError(f"It has not answered for {SILENT_SECONDS} s.")

    def _close_on_failure(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled():
            self.close(str(task.exception()))
