"""Carries one call's results from the engine's thread to the event loop."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from typing import Protocol

from rollout_grpc.core.errors import RolloutError
from rollout_grpc.core.generation import Sample
from rollout_grpc.core.scoring import Scores

Result = Sample | Scores | RolloutError

CAPACITY = 1 << 18
"""In numbers, some 10 MB of Python objects. A call with more than that unread is held back."""
_NUMBERS_PER_PIECE = 32


class Outbox(Protocol):
    """The engine's side. Neither member blocks."""

    @property
    def full_since(self) -> float | None:
        """When the caller fell behind, by the monotonic clock, or None while it keeps up."""

    def deliver(self, result: Result, numbers: int = 0) -> None:
        """`numbers` is about how many the result holds."""


class OutputQueue:
    """Implements `Outbox`. `on_room` is called when a caller that fell behind has caught up."""

    def __init__(self, on_room: Callable[[], None]) -> None:
        self._loop = asyncio.get_running_loop()
        self._results: asyncio.Queue[tuple[Result, int]] = asyncio.Queue()
        self._on_room = on_room
        # Each has one writer, so neither needs a lock.
        self._delivered = self._received = 0
        self._last_read = self._filled = time.monotonic()

    @property
    def full_since(self) -> float | None:
        full = self._delivered - self._received > CAPACITY
        return max(self._filled, self._last_read) if full else None

    def deliver(self, result: Result, numbers: int = 0) -> None:
        numbers += _NUMBERS_PER_PIECE
        if self.full_since is None:
            self._filled = time.monotonic()
        self._delivered += numbers
        with contextlib.suppress(RuntimeError):  # The loop has closed, and the caller with it.
            self._loop.call_soon_threadsafe(self._results.put_nowait, (result, numbers))

    async def receive(self) -> Sample | Scores:
        result, numbers = await self._results.get()
        self._last_read = time.monotonic()
        self._received += numbers
        if self._delivered - self._received in range(CAPACITY - numbers + 1, CAPACITY + 1):
            self._on_room()
        if isinstance(result, RolloutError):
            raise result
        return result
