"""Keeps verl's requests from the server between an abort and the resume that follows it."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable

# Half of what a server queues by default, so that requests wait here and are not refused.
_MOST_CALLS = 4096
_ABORT_AGAIN_SECONDS = 0.05


class Gate:
    def __init__(self) -> None:
        self._holds = self._rejects = False
        self._changed = asyncio.Event()
        self._places = asyncio.Semaphore(_MOST_CALLS)
        self._calls = 0

    @contextlib.asynccontextmanager
    async def passage(self) -> AsyncIterator[bool]:
        """Waits while requests are held, and gives whether this one may be sent."""
        async with self._places:
            while self._holds:
                await self._changed.wait()
            self._calls += 1
            try:
                yield not self._rejects
            finally:
                self._calls -= 1

    async def close(self, abort: Callable[[], Awaitable[object]], *, reject: bool) -> None:
        """Returns once every call has ended. Later ones are held, or with `reject` turned away."""
        self._set(holds=not reject, rejects=reject)
        await abort()
        # An abort misses a call that is still on its way to the server.
        while self._calls and (self._holds or self._rejects):
            await abort()
            await asyncio.sleep(_ABORT_AGAIN_SECONDS)

    def open(self) -> None:
        self._set(holds=False, rejects=False)

    def _set(self, *, holds: bool, rejects: bool) -> None:
        self._holds, self._rejects = holds, rejects
        self._changed.set()
        self._changed.clear()
