"""Stopping a blocking transfer from another thread, as the async client must."""

import asyncio
import contextlib
import threading
from collections.abc import Callable
from typing import TypeVar

import grpc

from rollout_grpc.core.errors import UnavailableError

T = TypeVar("T")


class Cancellation:
    def __init__(self) -> None:
        self._cancelled = threading.Event()
        self._calls: set[grpc.RpcContext] = set()

    def cancel(self) -> None:
        self._cancelled.set()
        for call in self._calls.copy():
            call.cancel()

    def watch(self, call: grpc.RpcContext) -> None:
        self._calls.add(call)
        call.add_callback(lambda: self._calls.discard(call))
        if self._cancelled.is_set():
            call.cancel()

    def check(self, wait: float = 0) -> None:
        if self._cancelled.wait(wait):
            raise UnavailableError("The call was cancelled.")


async def run_off_loop(transfer: Callable[[Cancellation], T]) -> T:
    """Runs it on a thread. A cancelled task ends only once the source is no longer being read."""
    cancellation = Cancellation()
    running = asyncio.get_running_loop().run_in_executor(None, transfer, cancellation)
    try:
        return await asyncio.shield(running)
    except asyncio.CancelledError:
        cancellation.cancel()
        with contextlib.suppress(Exception):
            await running
        raise
