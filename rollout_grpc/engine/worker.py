"""The thread on which weights are staged, digested and read."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from rollout_grpc.core.errors import UnavailableError

T = TypeVar("T")


class Worker:
    """Does its work in the order in which it was given."""

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(1, thread_name_prefix="weights")
        self._closed = False

    async def run(self, work: Callable[[], T]) -> T:
        if self._closed:
            raise UnavailableError("The server is stopping, and takes no more weights.")
        return await asyncio.wrap_future(self._executor.submit(work))

    def run_later(self, work: Callable[[], None]) -> None:
        if not self._closed:
            self._executor.submit(work)

    async def close(self) -> None:
        self._closed = True
        await asyncio.to_thread(self._executor.shutdown)
