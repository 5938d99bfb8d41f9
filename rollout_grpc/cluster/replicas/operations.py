"""What a replica can be asked to do: its backend's methods, with an update spread over calls."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator
from contextlib import AsyncExitStack
from typing import TYPE_CHECKING

from rollout_grpc.cluster.replicas.buckets import Packer, Store, Stored
from rollout_grpc.core.weights import Manifest, ServedWeights, WeightUpdate

if TYPE_CHECKING:  # They import torch, which waits until the replica is started.
    from rollout_grpc.backend import OpenUpdate
    from rollout_grpc.local_backend import LocalBackend


class Operations:
    def __init__(self, backend: LocalBackend, store: Store) -> None:
        self.info, self.generate, self.score = backend.info, backend.generate, backend.score
        self.pause, self.resume, self.abort = backend.pause, backend.resume, backend.abort
        self.sleep, self.wake = backend.sleep, backend.wake
        self.unload_adapter = backend.unload_adapter
        self.reset_prefix_cache = backend.reset_prefix_cache
        self._weights, self._store = backend.weights, store
        self._in_order = asyncio.Lock()
        self._ending = AsyncExitStack()
        self._update: OpenUpdate

    async def describe(self, digests: bool, adapter: str, checkpoint: bool) -> ServedWeights:
        return await self._weights.describe(digests=digests, adapter=adapter, checkpoint=checkpoint)

    async def export(self) -> AsyncGenerator[Manifest | Stored, None]:
        """The model's own weights, as the manifest and the parcels of a whole update."""
        export = await self._weights.export()
        yield export.manifest
        packer = Packer(self._store)
        async for batch in export.batches():
            for stored in await asyncio.to_thread(packer.add, batch):
                yield stored
        for stored in await asyncio.to_thread(packer.flush):
            yield stored

    async def begin(self, manifest: Manifest) -> None:
        async with self._in_order:
            self._update = await self._ending.enter_async_context(self._weights.begin(manifest))

    async def write(self, stored: Stored) -> None:
        async with self._in_order:
            for batch in (await stored).open():
                await self._update.write(batch)

    async def prepare(self) -> None:
        async with self._in_order:
            await self._update.prepare()

    async def commit(self) -> WeightUpdate:
        async with self._in_order:
            return await self._update.commit()

    async def end(self) -> None:
        async with self._in_order:
            await self._ending.aclose()
