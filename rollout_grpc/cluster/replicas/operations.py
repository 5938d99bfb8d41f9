"""What the router can ask of a replica."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import AsyncExitStack
from typing import TYPE_CHECKING

from rollout_grpc.cluster.replicas.buckets import BucketPacker, BucketRef, PutBucket
from rollout_grpc.cluster.replicas.certificate import Certificate
from rollout_grpc.cluster.replicas.relay_port import RelayedUpdate, RelayPort
from rollout_grpc.core.control import SleepLevel
from rollout_grpc.core.files import FilePiece
from rollout_grpc.core.generation import GenerateRequest, Sample
from rollout_grpc.core.info import ServerInfo
from rollout_grpc.core.relay import Relay
from rollout_grpc.core.scoring import ScoreRequest, Scores
from rollout_grpc.core.weights import Batch, Manifest, ServedWeights, TensorSpec, WeightUpdate

if TYPE_CHECKING:  # They import torch, which waits until the replica is started.
    from rollout_grpc.backend import OpenUpdate
    from rollout_grpc.local_backend import LocalBackend
    from rollout_grpc.updates.export import Export


class Operations:
    """The backend's methods, with an update and an export each split into several calls.

    The router names one by the method itself, as in `link.call(Operations.pause, 30.0)`.
    """

    def __init__(self, backend: LocalBackend, put: PutBucket, port: RelayPort) -> None:
        self._backend, self._put, self._port = backend, put, port
        self._in_order = asyncio.Lock()
        self._ending = AsyncExitStack()
        self._update: OpenUpdate
        self._relayed: RelayedUpdate
        self._export: Export | None = None

    # Requests and control

    async def info(self) -> ServerInfo:
        return await self._backend.info()

    def generate(self, request: GenerateRequest) -> AsyncGenerator[Sample, None]:
        return self._backend.generate(request)

    def score(self, request: ScoreRequest) -> AsyncGenerator[Scores, None]:
        return self._backend.score(request)

    async def pause(self, lease_seconds: float) -> None:
        await self._backend.pause(lease_seconds)

    async def resume(self) -> None:
        await self._backend.resume()

    async def abort(self, request_id: str | None) -> int:
        return await self._backend.abort(request_id)

    async def sleep(self, level: SleepLevel) -> None:
        await self._backend.sleep(level)

    async def wake(self) -> None:
        await self._backend.wake()

    async def unload_adapter(self, name: str) -> None:
        await self._backend.unload_adapter(name)

    async def reset_prefix_cache(self) -> None:
        await self._backend.reset_prefix_cache()

    # Reading the weights

    async def describe(
        self, digests: bool, adapter: str, checkpoint: bool, slices: Sequence[TensorSpec]
    ) -> ServedWeights:
        weights = self._backend.weights
        return await weights.describe(
            digests=digests, adapter=adapter, checkpoint=checkpoint, slices=slices
        )

    def export_weights(self, adapter: str) -> AsyncGenerator[FilePiece, None]:
        return self._backend.export_weights(adapter)

    async def begin_export(self) -> Manifest:
        """The manifest of the model's own weights, as a whole update."""
        self._export = await self._backend.weights.export()
        return self._export.manifest

    async def export(self) -> AsyncGenerator[BucketRef, None]:
        """The buckets that go with the latest `begin_export`."""
        export, self._export = self._export, None
        assert export is not None
        packer = BucketPacker(self._put)
        async for batch in export.batches():
            for bucket in await asyncio.to_thread(packer.add, batch):
                yield bucket
        for bucket in await asyncio.to_thread(packer.flush):
            yield bucket

    # An update

    async def begin(self, manifest: Manifest) -> None:
        async with self._in_order:
            update = self._backend.weights.begin(manifest)
            self._update = await self._ending.enter_async_context(update)

    async def write(self, bucket: BucketRef) -> None:
        async with self._in_order:
            for batch in (await bucket).open():
                await self._update.write(batch)

    async def listen(self, certificate: Certificate | None) -> str:
        return await self._port.listen(certificate)

    async def open_relay(self, relay: Relay, position: int, senders: int) -> None:
        async def write(batch: Batch) -> None:
            async with self._in_order:
                await self._update.write(batch)

        async with self._in_order:
            self._port.update = self._relayed = RelayedUpdate(relay, position, senders, write)

    async def close_relay(self) -> dict[int, int] | None:
        """Returns as `RelayedUpdate.close` does."""
        self._port.update = None
        counts = self._relayed.close()
        if self._relayed.failure:
            raise self._relayed.failure
        return counts

    async def relayed_tensors(self) -> list[TensorSpec]:
        return self._relayed.tensors

    async def prepare(self) -> None:
        async with self._in_order:
            await self._update.prepare()

    async def commit(self) -> WeightUpdate:
        async with self._in_order:
            return await self._update.commit()

    async def end(self) -> None:
        async with self._in_order:
            self._port.end_update()
            await self._ending.aclose()
