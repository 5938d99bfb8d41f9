"""The life of an update's buffer on the GPU."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator

from rollout_grpc.core.cuda_driver import DriverError, Gpu, GpuBytes
from rollout_grpc.server.own_thread import on_own_thread
from rollout_grpc.wire import cuda_ipc

_log = logging.getLogger(__name__)
# CUDA wants a sender to close a buffer before it is freed. After a failure, it gets this long.
LINGER_SECONDS = 10.0


class GpuBuffer:
    """One call's. `offer` is empty if there is none."""

    def __init__(self, memory: GpuBytes | None = None, offer: str = "") -> None:
        self.memory, self.offer = memory, offer

    async def free(self) -> None:
        if memory := self.memory:
            self.memory = None
            await asyncio.shield(on_own_thread(memory.gpu.free, memory.address))


class GpuBuffers:
    """There is one at most. While a failed update's lingers, the next goes through the host."""

    def __init__(self) -> None:
        self._freeing: asyncio.Task[None] | None = None

    @contextlib.asynccontextmanager
    async def lend(self, gpu: Gpu | None) -> AsyncIterator[GpuBuffer]:
        if gpu is None or (self._freeing and not self._freeing.done()):
            yield GpuBuffer()
            return
        creation = on_own_thread(_create, gpu)
        try:
            yield await asyncio.shield(creation)
        finally:
            if not creation.done() or creation.result().memory:
                self._freeing = asyncio.create_task(_free_later(creation))


def _create(gpu: Gpu) -> GpuBuffer:
    try:
        return GpuBuffer(*cuda_ipc.create(gpu))
    except DriverError as error:
        _log.info("This update goes through the host, not by CUDA IPC: %s", error)
        return GpuBuffer()


async def _free_later(creation: asyncio.Future[GpuBuffer]) -> None:
    await asyncio.sleep(LINGER_SECONDS)
    await (await creation).free()
