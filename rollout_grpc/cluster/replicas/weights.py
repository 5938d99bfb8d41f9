"""Weight updates for a fleet: sent once, staged everywhere, and only then committed."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace

from rollout_grpc.backend import OpenUpdate
from rollout_grpc.cluster.replicas.broadcast import BroadcastUpdate
from rollout_grpc.cluster.replicas.buckets import BucketPacker, BucketRef, PutBucket
from rollout_grpc.cluster.replicas.fleet import Fleet
from rollout_grpc.cluster.replicas.link import ReplicaLostError
from rollout_grpc.cluster.replicas.operations import Operations
from rollout_grpc.core.control import SleepLevel
from rollout_grpc.core.errors import PreconditionError
from rollout_grpc.core.info import UpdateTotals
from rollout_grpc.core.weights import (
    Batch,
    InFlight,
    Manifest,
    ServedWeights,
    TensorSpec,
    WeightUpdate,
)
from rollout_grpc.updates.commit_log import CommitLog, LogEntry, UpdateLock


class FleetWeights:
    """Implements `Weights`."""

    gpu = None  # An update reaches the replicas through the object store.

    def __init__(self, fleet: Fleet, put: PutBucket) -> None:
        self._fleet, self._put = fleet, put
        self._lock, self._commit_log = UpdateLock(), CommitLog()
        self._endings: set[asyncio.Task[None]] = set()

    @property
    def totals(self) -> UpdateTotals:
        return self._commit_log.totals

    @contextlib.asynccontextmanager
    async def begin(self, manifest: Manifest) -> AsyncIterator[OpenUpdate]:
        fleet, held, update = self._fleet, contextlib.AsyncExitStack(), None
        try:
            await held.enter_async_context(self._lock)
            entry = LogEntry(manifest)
            with self._commit_log.logging_failure():
                if fleet.desired.sleep_level is SleepLevel.WEIGHTS:
                    self._commit_log.forget_replies()
                if repeated := self._commit_log.repeat(entry):
                    yield repeated
                    return
                await fleet.wait_for_replica()
                await held.enter_async_context(fleet.staging)
                version = fleet.desired.next_version(manifest)
                labelled = replace(manifest, policy_version=version, update_id="", senders=1)
                broadcast = await held.enter_async_context(BroadcastUpdate(fleet.ready, labelled))
                update = _Update(fleet, broadcast, labelled, self._put, self._commit_log, entry)
                yield update
        finally:
            # The lock outlasts a sender that goes away during the commit.
            ending = asyncio.create_task(_end(update, held))
            self._endings.add(ending)
            ending.add_done_callback(self._endings.discard)
            await asyncio.shield(ending)

    async def describe(
        self,
        *,
        digests: bool,
        adapter: str = "",
        checkpoint: bool = False,
        slices: Sequence[TensorSpec] = (),
    ) -> ServedWeights:
        fleet = self._fleet
        while True:
            await fleet.wait_for_replica()
            link = min(fleet.ready, key=lambda other: other.load)
            with contextlib.suppress(ReplicaLostError):
                weights = await link.call(Operations.describe, digests, adapter, checkpoint, slices)
                if adapter or fleet.desired.sleep_level is not SleepLevel.WEIGHTS:
                    return weights
                return replace(weights, policy_version=fleet.desired.policy_version)

    async def drop(self) -> None:
        async with self._lock, self._fleet.staging:
            await self._fleet.sleep(SleepLevel.WEIGHTS)

    async def close(self) -> None:
        await asyncio.gather(*self._endings)


class _Update:
    """Implements `OpenUpdate`."""

    def __init__(
        self,
        fleet: Fleet,
        broadcast: BroadcastUpdate,
        manifest: Manifest,
        put: PutBucket,
        commit_log: CommitLog,
        entry: LogEntry,
    ) -> None:
        self._fleet, self._broadcast, self._manifest = fleet, broadcast, manifest
        self._packer, self._commit_log, self._entry = BucketPacker(put), commit_log, entry
        self._kept: list[BucketRef] = []
        self.committing: asyncio.Task[WeightUpdate] | None = None

    async def write(self, batch: Batch) -> None:
        self._entry.declare(batch.tensors)
        await self._send(await asyncio.to_thread(self._packer.add, batch))

    async def prepare(self) -> None:
        await self._send(await asyncio.to_thread(self._packer.flush))
        await self._broadcast.prepare()

    async def commit(self) -> WeightUpdate:
        await self.prepare()
        # From here on it cannot be withdrawn, since one replica may already serve it.
        self.committing = asyncio.create_task(self._commit())
        return await asyncio.shield(self.committing)

    async def _send(self, buckets: list[BucketRef]) -> None:
        for bucket in buckets:
            if self._manifest.adapter:
                self._kept.append(bucket)
            await self._broadcast.write(bucket)

    async def _commit(self) -> WeightUpdate:
        fleet = self._fleet
        async with fleet.changing, fleet.committing:
            if self._manifest.in_flight is InFlight.DRAIN and fleet.sleeps_on_open_requests:
                # Left to the replicas, some would refuse and others would not.
                raise PreconditionError(
                    "Samples cannot be drained while the replicas sleep. "
                    "Choose another in-flight mode, or abort them first."
                )
            replies = await self._broadcast.commit()
            fleet.desired.record(self._manifest, tuple(self._kept))
            if self._manifest.in_flight in (InFlight.DRAIN, InFlight.ABORT):
                fleet.barriers[self._manifest.adapter.name if self._manifest.adapter else ""] += 1
            if not self._manifest.adapter:
                fleet.routing.forget()
            reply = max(replies, key=lambda each: each.stall_seconds)
            self._commit_log.record(self._entry, reply)
            fleet.check_weights()
            return reply


async def _end(update: _Update | None, held: contextlib.AsyncExitStack) -> None:
    async with held:
        if update and update.committing:
            await asyncio.gather(update.committing, return_exceptions=True)
