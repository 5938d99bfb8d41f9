"""Carries one call's outputs from the engine's thread to the event loop."""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import Callable
from typing import Protocol

from rollout_grpc.core.errors import RolloutError
from rollout_grpc.core.sizes import NUMBERS_PER_PIECE
from rollout_grpc.engine.outputs import Output, SampleOutput

CAPACITY = 1 << 18
"""In numbers, under 10 MB. A call with more than that unread is held back."""
PIECE_NUMBERS = CAPACITY // 8
"""A piece grows no further once it has so many."""
PIECES_PER_SECOND = 2000
"""Streamed by one engine. Sending more would take the interpreter from the engine's thread."""
_BURST_SECONDS = 0.1


class Pacer:
    """Spaces out the streamed pieces of all calls. It belongs to one event loop."""

    def __init__(self) -> None:
        self._booked_until = 0.0

    def book(self) -> float:
        """How many seconds the next piece is to wait."""
        now = time.monotonic()
        self._booked_until = max(self._booked_until, now - _BURST_SECONDS) + 1 / PIECES_PER_SECOND
        return self._booked_until - now


class Outbox(Protocol):
    """The engine's side. Neither member blocks."""

    @property
    def full_since(self) -> float | None:
        """When the caller fell behind, by the monotonic clock, or None while it keeps up."""

    def deliver(self, output: Output | RolloutError) -> None: ...


class OutputQueue:
    """Implements `Outbox`. While the reader is behind, the pieces of each sample are joined."""

    def __init__(self, pacer: Pacer) -> None:
        self.on_change: Callable[[], None] | None = None
        """Called, on either thread, when the caller falls behind and when it has caught up."""
        self._loop = asyncio.get_running_loop()
        self._arrived: deque[Output | RolloutError] = deque()
        self._wake = asyncio.Event()
        self._pacer = pacer
        self._reader_waits = self._reader_rests = False
        self._urgent = True
        """There is something unread that the pacer may not hold up, such as a sample's end."""
        # The reader's own: what it has taken over, and each sample's latest piece among that.
        self._unread: deque[Output | RolloutError] = deque()
        self._latest: dict[int, SampleOutput] = {}
        # Each has one writer, so neither needs a lock.
        self._delivered = self._received = 0
        self._last_read = self._filled = time.monotonic()

    @property
    def full_since(self) -> float | None:
        full = self._delivered - self._received > CAPACITY
        return max(self._filled, self._last_read) if full else None

    def deliver(self, output: Output | RolloutError) -> None:
        numbers = 0 if isinstance(output, RolloutError) else NUMBERS_PER_PIECE + output.numbers
        if self._delivered - self._received <= CAPACITY:
            self._filled = time.monotonic()
        self._delivered += numbers
        self._arrived.append(output)
        if CAPACITY < (backlog := self._delivered - self._received) <= CAPACITY + numbers:
            self._tell_engine()
        if not isinstance(output, SampleOutput) or output.finish_reason or backlog > CAPACITY // 2:
            self._urgent = True
        if self._reader_waits or (self._urgent and self._reader_rests):
            self._reader_waits = self._reader_rests = False
            with contextlib.suppress(RuntimeError):  # The loop has closed, and the caller with it.
                self._loop.call_soon_threadsafe(self._wake.set)

    async def receive(self) -> Output:
        while not (self._unread or self._arrived):
            self._wake.clear()
            self._reader_waits = True
            if not self._arrived:
                await self._wake.wait()
        if not self._urgent and (seconds := self._pacer.book()) > 0:
            await self._rest(seconds)
        self._urgent, urgent = False, self._urgent
        freed = self._take_over()
        output = self._unread.popleft()
        if urgent and self._unread:
            self._urgent = True
        if isinstance(output, RolloutError):
            raise output
        if isinstance(output, SampleOutput) and self._latest.get(output.index) is output:
            del self._latest[output.index]
        freed += NUMBERS_PER_PIECE + output.numbers
        self._last_read = time.monotonic()
        self._received += freed
        if CAPACITY - freed < self._delivered - self._received <= CAPACITY:
            self._tell_engine()
        return output

    async def _rest(self, seconds: float) -> None:
        self._wake.clear()
        self._reader_rests, alarm = True, self._loop.call_later(seconds, self._wake.set)
        try:
            if not self._urgent:
                await self._wake.wait()
        finally:
            self._reader_rests = False
            alarm.cancel()

    def _tell_engine(self) -> None:
        if on_change := self.on_change:
            on_change()

    def _take_over(self) -> int:
        """Returns how many numbers joining has saved."""
        saved = 0
        for _ in range(len(self._arrived)):
            output = self._arrived.popleft()
            if isinstance(output, SampleOutput):
                earlier = self._latest.get(output.index)
                if earlier and earlier.numbers < PIECE_NUMBERS:
                    earlier.extend(output)
                    saved += NUMBERS_PER_PIECE
                    continue
                self._latest[output.index] = output
            self._unread.append(output)
        return saved
