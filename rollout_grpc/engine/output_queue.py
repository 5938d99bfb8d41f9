"""Carries one call's outputs from the engine's thread to the event loop."""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import Callable
from typing import Protocol

from rollout_grpc.core.errors import RolloutError
from rollout_grpc.core.sizes import NUMBERS_PER_PIECE
from rollout_grpc.engine.outputs import Output

CAPACITY = 1 << 18
"""In numbers, under 10 MB. A call with more than that unread is held back."""
PIECE_NUMBERS = CAPACITY // 8
"""A piece grows no further once it has so many."""
PIECES_PER_SECOND = 1000
"""Streamed by one engine. Sending more would take the interpreter from the engine's thread."""
_BURST_SECONDS = 0.1
MAX_WAIT_SECONDS = 1.0
"""First and last pieces do not wait, so a flood of short samples could book turns without end."""


class Pacer:
    """Spaces out the streamed pieces of all calls. It belongs to one event loop."""

    def __init__(self) -> None:
        self._booked_until = 0.0

    def book(self) -> float:
        """Counts a piece. Gives the time, by the monotonic clock, when its call may have more."""
        now = time.monotonic()
        turn = max(self._booked_until, now - _BURST_SECONDS) + 1 / PIECES_PER_SECOND
        self._booked_until = min(turn, now + MAX_WAIT_SECONDS)
        return self._booked_until


class Outbox(Protocol):
    """The engine's side. No member blocks."""

    @property
    def wants_more(self) -> bool:
        """The caller streams, and has had all that was delivered. Until then, tokens gather."""

    @property
    def full_since(self) -> float | None:
        """When the caller fell behind, by the monotonic clock, or None while it keeps up."""

    def deliver(self, output: Output | RolloutError) -> None: ...


class OutputQueue:
    """Implements `Outbox`. A call that streams has a `pacer`."""

    def __init__(self, pacer: Pacer | None = None) -> None:
        self.on_change: Callable[[], None] | None = None
        """Called, on either thread, when the call fills up, has room again, or wants more."""
        self.wants_more = pacer is not None
        self._loop, self._pacer = asyncio.get_running_loop(), pacer
        self._outputs: deque[Output | RolloutError] = deque()
        self._wake = asyncio.Event()
        self._reader_waits = False
        # Each has one writer, so neither needs a lock.
        self._delivered = self._received = 0
        self._last_read = self._filled = self._next_turn = time.monotonic()

    @property
    def full_since(self) -> float | None:
        full = self._delivered - self._received > CAPACITY
        return max(self._filled, self._last_read) if full else None

    def deliver(self, output: Output | RolloutError) -> None:
        numbers = 0 if isinstance(output, RolloutError) else NUMBERS_PER_PIECE + output.numbers
        if self._delivered - self._received <= CAPACITY:
            self._filled = time.monotonic()
        self._delivered += numbers
        self.wants_more = False
        self._outputs.append(output)
        if CAPACITY < self._delivered - self._received <= CAPACITY + numbers:
            self._tell_engine()
        if self._reader_waits:
            self._reader_waits = False
            with contextlib.suppress(RuntimeError):  # The loop has closed, and the caller with it.
                self._loop.call_soon_threadsafe(self._wake.set)

    async def receive(self) -> Output:
        if not self._outputs:
            await self._wait()
        output = self._outputs.popleft()
        if isinstance(output, RolloutError):
            raise output
        if self._pacer:
            self._next_turn = self._pacer.book()
        self._last_read, numbers = time.monotonic(), NUMBERS_PER_PIECE + output.numbers
        self._received += numbers
        if CAPACITY - numbers < self._delivered - self._received <= CAPACITY:
            self._tell_engine()
        return output

    async def _wait(self) -> None:
        turn = self._pacer and self._loop.call_later(self._next_turn - time.monotonic(), self._ask)
        try:
            while not self._outputs:
                self._wake.clear()
                self._reader_waits = True
                if not self._outputs:
                    await self._wake.wait()
        finally:
            if turn:
                turn.cancel()

    def _ask(self) -> None:
        self.wants_more = True
        self._tell_engine()

    def _tell_engine(self) -> None:
        if on_change := self.on_change:
            on_change()
