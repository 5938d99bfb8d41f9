"""Weight updates: one at a time, staged on a thread of their own, then committed by the engine."""

import contextlib
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import replace
from typing import TypeVar

from rollout_grpc.backend import OpenUpdate
from rollout_grpc.core.control import SleepLevel
from rollout_grpc.core.errors import PreconditionError, RolloutError
from rollout_grpc.core.info import UpdateTotals
from rollout_grpc.core.weights import Batch, Manifest, ServedWeights, WeightUpdate
from rollout_grpc.engine.engine import Engine
from rollout_grpc.updates.commit_log import CommitLog, Identity, RepeatedUpdate, Turn
from rollout_grpc.updates.export import Export, spec_of
from rollout_grpc.updates.staged import SPOILED, AdapterChange, Change, ModelChange
from rollout_grpc.updates.thread import Worker
from rollout_grpc.weights.adapters import Factors, adapter_spec, describe_factors, factor_tensors
from rollout_grpc.weights.store import WeightStore

T = TypeVar("T")


class WeightUpdates:
    """`Weights` for one engine.

    One worker thread does all that touches the store, and also sits out each commit. So a digest
    never sees half a swap, and an update never starts before the last one's work has ended.
    """

    def __init__(self, store: WeightStore, engine: Engine, *, in_place: bool = False) -> None:
        if in_place:
            store.write_in_place()
        self._store, self._engine = store, engine
        self._worker = Worker()
        self._turn = Turn()
        self._ledger = CommitLog()
        self._open: _Update | None = None

    @property
    def totals(self) -> UpdateTotals:
        return self._ledger.totals

    @contextlib.asynccontextmanager
    async def begin(self, manifest: Manifest) -> AsyncIterator[OpenUpdate]:
        identity = Identity(manifest)

        def record(reply: WeightUpdate) -> None:
            self._ledger.record(identity, reply, time.perf_counter() - began)

        async with self._turn:
            began = time.perf_counter()
            with self._ledger.logging_failure():
                change = await self._worker.run(lambda: self._change(manifest, identity))
                if isinstance(change, RepeatedUpdate):
                    yield change
                    return
                update = self._open = _Update(change, self._worker, identity, record)
                try:
                    await update.run(lambda: change.write(Batch(manifest.tensors)))
                    yield update
                finally:
                    update.end()
                    self._open = None

    async def describe(
        self, *, digests: bool, adapter: str = "", checkpoint: bool = False
    ) -> ServedWeights:
        def read() -> ServedWeights:
            if not adapter:
                weights = self._store.describe(digests=digests, checkpoint=checkpoint)
                return replace(weights, policy_version=self._engine.policy_version)
            version, factors = self._adapter(adapter)
            tensors = describe_factors(self._store, factors, digests=digests, checkpoint=checkpoint)
            spec = adapter_spec(adapter, factors)
            return ServedWeights(tensors=tensors, policy_version=version, adapter=spec)

        return await self._worker.run(read) if digests or checkpoint or adapter else read()

    async def export(self, adapter: str = "") -> Export:
        """The model's weights or an adapter, with the version that they are served as."""

        def read() -> Export:
            if adapter:
                version, factors = self._adapter(adapter)
                manifest = Manifest(policy_version=version, adapter=adapter_spec(adapter, factors))
                tensors = dict(factor_tensors(factors))
                specs = [spec_of(name, tensor) for name, tensor in tensors.items()]
                return Export(manifest, specs, tensors.__getitem__, self._worker, lambda: True)
            store, swaps = self._store, self._store.swaps
            if not store.whole:
                raise PreconditionError("The server holds no usable weights to read.")
            return Export(
                Manifest(policy_version=self._engine.policy_version),
                [spec_of(t.name, store.like(t.name)) for t in store.tensors],
                store.served,
                self._worker,
                lambda: store.whole and store.swaps == swaps,
            )

        return await self._worker.run(read)

    async def drop(self) -> None:
        """Puts the engine into the deeper sleep, and frees the weights. Adapters stay."""

        def free() -> None:
            self._engine.sleep(SleepLevel.WEIGHTS).result()
            self._store.release_all()

        async with self._turn:
            await self._worker.run(free)

    async def close(self) -> None:
        if self._open:
            self._open.end()
        await self._worker.close()

    def _change(self, manifest: Manifest, identity: Identity) -> Change | RepeatedUpdate:
        if not self._store.whole:
            self._ledger.forget_replies()
        if repeated := self._ledger.repeat(identity):
            return repeated
        if manifest.adapter:
            return AdapterChange(self._store, self._engine, manifest, manifest.adapter)
        return ModelChange(self._store, self._engine, manifest)

    def _adapter(self, name: str) -> tuple[int, Factors]:
        policy = self._engine.policies.get(name)
        if policy is None or policy.lora is None:
            raise self._engine.policies.unknown(name)
        return policy.version, {name: f[:3] for name, f in policy.lora.factors.items()}


class _Update:
    """A change, as the event loop sees it."""

    def __init__(
        self,
        change: Change,
        worker: Worker,
        identity: Identity,
        record: Callable[[WeightUpdate], None],
    ) -> None:
        self._change, self._worker, self._record = change, worker, record
        self._identity, self._committed = identity, False

    async def write(self, batch: Batch) -> None:
        self._identity.declare(batch.tensors)
        await self.run(lambda: self._change.write(batch))

    async def prepare(self) -> None:
        await self.run(self._change.prepare)

    async def commit(self) -> WeightUpdate:
        return await self.run(self._commit)

    def end(self) -> None:
        """Never waits, so a cancelled caller can call it."""
        self._change.withdraw()
        self._worker.run_later(self._clean_up)

    async def run(self, work: Callable[[], T]) -> T:
        try:
            return await self._worker.run(work)
        except RolloutError as error:
            if self._change.overwriting_since is None:
                raise
            raise type(error)(f"{error} {SPOILED}") from None

    def _commit(self) -> WeightUpdate:
        # Recorded on the worker, since the caller may be gone by now and come back to ask.
        reply = self._change.commit()
        self._committed = True
        self._record(reply)
        return reply

    def _clean_up(self) -> None:
        # After a success the spares stay: the next update is near, and fresh pages are slow.
        if not self._committed:
            self._change.abandon()
