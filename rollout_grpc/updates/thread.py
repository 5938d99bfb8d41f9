"""The thread on which weights are staged, digested and read."""

import asyncio
import contextlib
import ctypes
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar, TypeVarTuple

import torch

from rollout_grpc.core.errors import UnavailableError

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")


class WeightsThread:
    """Does its work in the order in which it was given."""

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(1, "weights", initializer=_compute_alone)
        self._closed = False

    async def run(self, work: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        if self._closed:
            raise UnavailableError("The server is stopping, and takes no more weights.")
        return await asyncio.wrap_future(self._executor.submit(work, *arguments))

    def run_later(self, work: Callable[[], None]) -> None:
        if not self._closed:
            self._executor.submit(work)

    async def close(self) -> None:
        self._closed = True
        await asyncio.to_thread(self._executor.shutdown)


def _compute_alone() -> None:
    """A second team of OpenMP threads would make the engine's sleep at every barrier, for good.

    OpenMP's own setting holds for one thread. torch's would also hold for every later one.
    """
    torch.get_num_threads()  # torch applies its setting at a thread's first use.
    with contextlib.suppress(AttributeError, OSError, TypeError):  # No OpenMP within reach.
        ctypes.CDLL(None).omp_set_num_threads(1)
