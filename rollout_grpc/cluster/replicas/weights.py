"""Weight updates for a fleet: sent once, staged everywhere, and only then committed."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace
from functools import cached_property

from rollout_grpc.backend import OpenUpdate
from rollout_grpc.cluster.replicas.broadcast import BroadcastUpdate
from rollout_grpc.cluster.replicas.buckets import BucketPacker, BucketRef, PutBucket
from rollout_grpc.cluster.replicas.certificate import Certificate
from rollout_grpc.cluster.replicas.fleet import Fleet
from rollout_grpc.cluster.replicas.link import ReplicaLostError
from rollout_grpc.cluster.replicas.operations import Operations
from rollout_grpc.cluster.replicas.relay import Chain
from rollout_grpc.core.control import SleepLevel
from rollout_grpc.core.errors import InvalidRequestError, PreconditionError
from rollout_grpc.core.info import UpdateTotals
from rollout_grpc.core.relay import Relay, RelayRequest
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
    """Implements `Weights` and `Relays`."""

    gpu = None  # An update reaches the replicas through the object store, or over the network.

    def __init__(self, fleet: Fleet, put: PutBucket) -> None:
        self._fleet, self._put = fleet, put
        self._lock, self._commit_log = UpdateLock(), CommitLog()
        self._endings: set[asyncio.Task[None]] = set()
        self._open: dict[str, _Update] = {}
        self.relays = self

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
                # The router joins the senders and remembers the commit, so replicas need neither.
                labelled = replace(manifest, policy_version=version, update_id="", senders=1)
                chain = Chain(fleet.ready, manifest.senders)
                broadcast = await held.enter_async_context(BroadcastUpdate(fleet.ready, labelled))
                log = self._commit_log
                update = _Update(fleet, broadcast, chain, labelled, self._put, log, entry)
                self._open = {manifest.update_id: update}
                yield update
        finally:
            if update:
                self._open = {}
            # The lock outlasts a sender that goes away during the commit.
            ending = asyncio.create_task(_end(update, held))
            self._endings.add(ending)
            ending.add_done_callback(self._endings.discard)
            await asyncio.shield(ending)

    async def open_relay(self, request: RelayRequest) -> Relay | None:
        if (update := self._open.get(request.update_id)) is None:
            return None
        return await update.open_relay(request, self._certificate if request.tls else None)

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

    @cached_property
    def _certificate(self) -> Certificate:
        return Certificate.make()


class _Update:
    """Implements `OpenUpdate`."""

    def __init__(
        self,
        fleet: Fleet,
        broadcast: BroadcastUpdate,
        chain: Chain,
        manifest: Manifest,
        put: PutBucket,
        commit_log: CommitLog,
        entry: LogEntry,
    ) -> None:
        self._fleet, self._broadcast, self._manifest = fleet, broadcast, manifest
        self._packer, self._commit_log, self._entry = BucketPacker(put), commit_log, entry
        self._kept: list[BucketRef] = []
        self._chain, self._is_prepared = chain, False
        self._packing = asyncio.Lock()
        self._openings: set[asyncio.Task[Relay | None]] = set()
        self._committing: asyncio.Task[WeightUpdate] | None = None

    async def write(self, batch: Batch) -> None:
        async with self._packing:
            self._chain.note(batch)
            self._entry.declare(batch.tensors)
            if batch.tensors or batch.chunks:
                await self._send(await asyncio.to_thread(self._packer.add, batch))

    async def open_relay(
        self, request: RelayRequest, certificate: Certificate | None
    ) -> Relay | None:
        async def open_chain() -> Relay | None:
            async with self._packing:
                if self._is_prepared:
                    return None
                await self._flush()
                return await self._chain.open(request.sender, certificate)

        if request.sender >= (senders := self._chain.senders):
            raise InvalidRequestError(f"sender must be below senders, {senders}.", "sender")
        # The router keeps an adapter's bytes, for replicas that start later.
        if self._manifest.adapter or not self._chain.suits(request):
            return None
        # This call is not the update's own, which may go on if this one is cancelled.
        self._openings.add(opening := asyncio.create_task(open_chain()))
        opening.add_done_callback(self._openings.discard)
        await asyncio.wait([opening])
        return None if opening.cancelled() else opening.result()

    async def prepare(self) -> None:
        async with self._packing:
            await self._flush()
            if not self._is_prepared:
                self._is_prepared = True
                self._entry.declare(await self._chain.close())
            await self._broadcast.prepare()

    async def commit(self) -> WeightUpdate:
        await self.prepare()
        # From here on it cannot be withdrawn, since one replica may already serve it.
        self._committing = asyncio.create_task(self._commit())
        return await asyncio.shield(self._committing)

    async def end(self) -> None:
        for opening in self._openings:
            opening.cancel()
        if self._committing:
            await asyncio.gather(self._committing, return_exceptions=True)

    async def _flush(self) -> None:
        await self._send(await asyncio.to_thread(self._packer.flush))
        await self._broadcast.flush()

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
        if update:
            await update.end()
