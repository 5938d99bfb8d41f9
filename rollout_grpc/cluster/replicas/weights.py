"""Weight updates for a fleet: sent once, staged everywhere, and only then committed."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import replace

from rollout_grpc.backend import OpenUpdate
from rollout_grpc.cluster.replicas.buckets import Packer, Store, Stored
from rollout_grpc.cluster.replicas.fleet import Fleet
from rollout_grpc.cluster.replicas.link import ReplicaLostError
from rollout_grpc.cluster.replicas.staging import SpreadUpdate
from rollout_grpc.core.control import SleepLevel
from rollout_grpc.core.errors import PreconditionError
from rollout_grpc.core.info import UpdateTotals
from rollout_grpc.core.weights import Batch, InFlight, Manifest, ServedWeights, WeightUpdate
from rollout_grpc.updates.commit_log import CommitLog, Identity, Turn


class FleetWeights:
    """Implements `Weights`."""

    def __init__(self, fleet: Fleet, store: Store) -> None:
        self._fleet, self._store = fleet, store
        self._turn, self._ledger = Turn(), CommitLog()
        self._endings: set[asyncio.Task[None]] = set()

    @property
    def totals(self) -> UpdateTotals:
        return self._ledger.totals

    @contextlib.asynccontextmanager
    async def begin(self, manifest: Manifest) -> AsyncIterator[OpenUpdate]:
        identity = Identity(manifest)

        def record(reply: WeightUpdate) -> None:
            self._ledger.record(identity, reply, time.perf_counter() - began)

        fleet, held, update = self._fleet, contextlib.AsyncExitStack(), None
        try:
            await held.enter_async_context(self._turn)
            began = time.perf_counter()
            with self._ledger.logging_failure():
                if fleet.agreed.sleep_level is SleepLevel.WEIGHTS:
                    self._ledger.forget_replies()
                if repeated := self._ledger.repeat(identity):
                    yield repeated
                    return
                await fleet.wait_for_replica()
                await held.enter_async_context(fleet.staging)
                version = fleet.agreed.next_version(manifest)
                labelled = replace(manifest, policy_version=version, update_id="")
                spread = await held.enter_async_context(SpreadUpdate(fleet.ready, labelled))
                yield (update := _Update(fleet, spread, labelled, self._store, identity, record))
        finally:
            # The turn outlasts a sender that goes away during the commit.
            ending = asyncio.create_task(_end(update, held))
            self._endings.add(ending)
            ending.add_done_callback(self._endings.discard)
            await asyncio.shield(ending)

    async def describe(
        self, *, digests: bool, adapter: str = "", checkpoint: bool = False
    ) -> ServedWeights:
        fleet = self._fleet
        while True:
            await fleet.wait_for_replica()
            link = min(fleet.ready, key=lambda other: other.load)
            with contextlib.suppress(ReplicaLostError):
                weights: ServedWeights = await link.call("describe", digests, adapter, checkpoint)
                if adapter or fleet.agreed.sleep_level is not SleepLevel.WEIGHTS:
                    return weights
                return replace(weights, policy_version=fleet.agreed.policy_version)

    async def drop(self) -> None:
        async with self._turn, self._fleet.staging:
            await self._fleet.sleep(SleepLevel.WEIGHTS)

    async def close(self) -> None:
        await asyncio.gather(*self._endings)


class _Update:
    def __init__(
        self,
        fleet: Fleet,
        spread: SpreadUpdate,
        manifest: Manifest,
        store: Store,
        identity: Identity,
        record: Callable[[WeightUpdate], None],
    ) -> None:
        self._fleet, self._spread, self._manifest = fleet, spread, manifest
        self._packer, self._identity, self._record = Packer(store), identity, record
        self._kept: list[Stored] = []
        self.committing: asyncio.Task[WeightUpdate] | None = None

    async def write(self, batch: Batch) -> None:
        self._identity.declare(batch.tensors)
        await self._send(await asyncio.to_thread(self._packer.add, batch))

    async def prepare(self) -> None:
        await self._send(await asyncio.to_thread(self._packer.flush))
        await self._spread.prepare()

    async def commit(self) -> WeightUpdate:
        await self.prepare()
        # From here on it cannot be withdrawn, since one replica may already serve it.
        self.committing = asyncio.create_task(self._commit())
        return await asyncio.shield(self.committing)

    async def _send(self, parcels: list[Stored]) -> None:
        for stored in parcels:
            if self._manifest.adapter:
                self._kept.append(stored)
            await self._spread.write(stored)

    async def _commit(self) -> WeightUpdate:
        fleet = self._fleet
        async with fleet.changing, fleet.committing:
            if self._manifest.in_flight is InFlight.DRAIN and fleet.holds_sleepers:
                # Left to the replicas, some would refuse and others would not.
                raise PreconditionError(
                    "Samples cannot be drained while the replicas sleep. "
                    "Choose another in-flight mode, or abort them first."
                )
            replies = await self._spread.commit()
            fleet.agreed.record(self._manifest, tuple(self._kept))
            if self._manifest.in_flight in (InFlight.DRAIN, InFlight.ABORT):
                fleet.cuts[self._manifest.adapter.name if self._manifest.adapter else ""] += 1
            if not self._manifest.adapter:
                fleet.router.forget()
            reply = max(replies, key=lambda each: each.stall_seconds)
            self._record(reply)
            fleet.check_weights()
            return reply


async def _end(update: _Update | None, held: contextlib.AsyncExitStack) -> None:
    async with held:
        if update and update.committing:
            await asyncio.gather(update.committing, return_exceptions=True)
