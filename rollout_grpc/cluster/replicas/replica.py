"""The actor: one engine, and the far end of a `Link`."""

from __future__ import annotations

import asyncio
import logging
import os
import socket
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from rollout_grpc.cluster.replicas.buckets import Store
from rollout_grpc.cluster.replicas.messages import (
    WINDOW,
    Call,
    Cancel,
    Greeting,
    Order,
    Reply,
    size_of,
)
from rollout_grpc.cluster.replicas.operations import Operations
from rollout_grpc.core.errors import RolloutError, ServerError, StartupError, UnavailableError
from rollout_grpc.engine.options import EngineOptions

if TYPE_CHECKING:  # It imports torch, which waits until the replica is started.
    from rollout_grpc.local_backend import LocalBackend

_log = logging.getLogger(__name__)
# A failing engine fails its requests a moment before it says that it has failed.
_VERDICT_SECONDS = 0.25


@dataclass
class _Running:
    task: asyncio.Task[None]
    credit: int = WINDOW
    credited: asyncio.Event = field(default_factory=asyncio.Event)


class Replica:
    """It is started once. After any trouble, a new process takes its place."""

    def __init__(self, load: Callable[[EngineOptions], LocalBackend], store: Store) -> None:
        self._load, self._store = load, store
        self._used = False
        self._running: dict[int, _Running] = {}
        self._replies: list[Reply] = []
        self._has_news = asyncio.Event()

    async def exit_if_used(self) -> None:
        if self._used:
            os._exit(1)

    async def start(self, options: EngineOptions) -> Greeting | RolloutError:
        self._used = True
        try:
            backend = await asyncio.to_thread(self._load, options)
        except StartupError as error:
            return error
        self._operations = Operations(backend, self._store)
        self._failure = asyncio.create_task(backend.failure())
        self._failure.add_done_callback(lambda _: self._has_news.set())
        info = await backend.info()
        return Greeting(socket.gethostname(), os.getpid(), backend.description, info)

    async def send(self, orders: list[Order]) -> None:
        for order in orders:
            if isinstance(order, Call):
                task = asyncio.create_task(self._answer(order))
                self._running[order.number] = _Running(task)
            elif isinstance(order, Cancel):
                if cancelled := self._running.pop(order.number, None):
                    cancelled.task.cancel()
            elif running := self._running.get(order.number):
                running.credit += order.size
                running.credited.set()

    async def receive(self) -> list[Reply]:
        await self._has_news.wait()
        if self._failure.done():
            raise self._failure.result()
        self._has_news.clear()
        replies, self._replies = self._replies, []
        return replies

    async def _answer(self, call: Call) -> None:
        try:
            work = getattr(self._operations, call.method)(*call.arguments)
            streams = isinstance(work, AsyncGenerator)
            result = await (self._forward(call.number, work) if streams else work)
        except (ServerError, UnavailableError) as error:
            # If the engine is the cause, the caller is better served by another replica.
            await asyncio.wait([self._failure], timeout=_VERDICT_SECONDS)
            result = error
        except RolloutError as error:
            result = error
        except Exception as error:
            _log.exception("%s failed", call.method)
            result = ServerError(f"{call.method} failed on a replica: {error!r}")
        self._running.pop(call.number, None)
        self._reply(Reply(call.number, result))

    async def _forward(self, number: int, pieces: AsyncGenerator[Any, None]) -> None:
        running = self._running[number]
        async with aclosing(pieces):
            async for piece in pieces:
                size = size_of(piece)
                self._reply(Reply(number, piece, size))
                running.credit -= size
                while running.credit <= 0:
                    running.credited.clear()
                    await running.credited.wait()

    def _reply(self, reply: Reply) -> None:
        self._replies.append(reply)
        self._has_news.set()
