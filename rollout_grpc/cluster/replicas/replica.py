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

from rollout_grpc.cluster.replicas.buckets import PutBucket
from rollout_grpc.cluster.replicas.messages import (
    WINDOW,
    Call,
    Cancel,
    Command,
    Handshake,
    Piece,
    Raised,
    Reply,
    Returned,
)
from rollout_grpc.cluster.replicas.operations import Operations
from rollout_grpc.cluster.replicas.relay_port import RelayPort
from rollout_grpc.core.errors import RolloutError, ServerError, UnavailableError
from rollout_grpc.core.generation import Sample
from rollout_grpc.core.scoring import Scores
from rollout_grpc.core.sizes import piece_numbers
from rollout_grpc.engine.options import EngineOptions

if TYPE_CHECKING:  # It imports torch, which waits until the replica is started.
    from rollout_grpc.local_backend import LocalBackend

_log = logging.getLogger(__name__)
# A failing engine fails its requests a moment before it says that it has failed.
_FAILURE_GRACE_SECONDS = 0.25
# What a bucket in the object store counts as, so that an export runs four ahead of its reader.
_BUCKET_NUMBERS = WINDOW // 4


@dataclass
class _Running:
    task: asyncio.Task[None]
    credit: int = WINDOW
    credited: asyncio.Event = field(default_factory=asyncio.Event)


class Replica:
    """It is started once. After any trouble, a new process takes its place."""

    def __init__(
        self, load: Callable[[EngineOptions], LocalBackend], put: PutBucket, ip: Callable[[], str]
    ) -> None:
        """`ip` gives the address by which other machines reach this one."""
        self._load, self._put, self._ip = load, put, ip()
        self.port = RelayPort(self._ip)
        self._used = False
        self._running: dict[int, _Running] = {}
        self._replies: list[Reply] = []
        self._has_replies = asyncio.Event()

    async def exit_if_used(self) -> None:
        if self._used:
            os._exit(1)

    async def start(self, options: EngineOptions) -> Handshake:
        self._used = True
        backend = await asyncio.to_thread(self._load, options)
        self._operations = Operations(backend, self._put, self.port)
        self._failure = asyncio.create_task(backend.failure())
        self._failure.add_done_callback(lambda _: self._has_replies.set())
        info = await backend.info()
        return Handshake(socket.gethostname(), self._ip, os.getpid(), backend.description, info)

    async def send(self, commands: list[Command]) -> None:
        for command in commands:
            if isinstance(command, Call):
                task = asyncio.create_task(self._answer(command))
                self._running[command.number] = _Running(task)
            elif isinstance(command, Cancel):
                if cancelled := self._running.pop(command.number, None):
                    cancelled.task.cancel()
            elif running := self._running.get(command.number):
                running.credit += command.size
                running.credited.set()

    async def receive(self) -> list[Reply]:
        await self._has_replies.wait()
        if self._failure.done():
            raise self._failure.result()
        self._has_replies.clear()
        replies, self._replies = self._replies, []
        return replies

    async def _answer(self, call: Call) -> None:
        reply: Reply
        try:
            work = call.method(self._operations, *call.arguments)
            streams = isinstance(work, AsyncGenerator)
            result = await (self._forward(call.number, work) if streams else work)
            reply = Returned(call.number, result)
        except (ServerError, UnavailableError) as error:
            # If the engine is the cause, the caller is better served by another replica.
            await asyncio.wait([self._failure], timeout=_FAILURE_GRACE_SECONDS)
            reply = Raised(call.number, error)
        except RolloutError as error:
            reply = Raised(call.number, error)
        except Exception as error:
            name = call.method.__name__
            _log.exception("%s failed", name)
            reply = Raised(call.number, ServerError(f"{name} failed on a replica: {error!r}"))
        self._running.pop(call.number, None)
        self._reply(reply)

    async def _forward(self, number: int, pieces: AsyncGenerator[Any, None]) -> None:
        running = self._running[number]
        async with aclosing(pieces):
            async for piece in pieces:
                size = (
                    piece_numbers(piece) if isinstance(piece, Sample | Scores) else _BUCKET_NUMBERS
                )
                self._reply(Piece(number, piece, size))
                running.credit -= size
                while running.credit <= 0:
                    running.credited.clear()
                    await running.credited.wait()

    def _reply(self, reply: Reply) -> None:
        self._replies.append(reply)
        self._has_replies.set()
