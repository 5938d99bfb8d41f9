"""Weight updates: one at a time, staged on a thread of their own, then committed by the engine."""

import contextlib
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import replace
from typing import TypeVar, TypeVarTuple

from rollout_grpc.backend import OpenUpdate
from rollout_grpc.core.control import SleepLevel
from rollout_grpc.core.errors import PreconditionError, RolloutError
from rollout_grpc.core.info import UpdateTotals
from rollout_grpc.core.weights import Batch, Manifest, ServedWeights, TensorSpec, WeightUpdate
from rollout_grpc.engine.changes import WeightsState
from rollout_grpc.engine.engine import Engine
from rollout_grpc.updates.checkpoint_files import checkpoint_tensors
from rollout_grpc.updates.commit_log import CommitLog, LogEntry, RepeatedUpdate, UpdateLock
from rollout_grpc.updates.export import Export, spec_of
from rollout_grpc.updates.staged import SPOILED, StagedAdapter, StagedUpdate, StagedWeights
from rollout_grpc.updates.thread import WeightsThread
from rollout_grpc.weights.adapters import Factors, adapter_spec, describe_factors, factor_tensors
from rollout_grpc.weights.store import WeightStore

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")


class WeightUpdates:
    """`Weights` for one engine.

    One thread does all that touches the store, and also sits out each commit. So a digest
    never sees half a swap, and an update never starts before the last one's work has ended.
    """

    relays = None

    def __init__(self, store: WeightStore, engine: Engine, *, in_place: bool = False) -> None:
        if in_place:
            store.write_in_place()
        self._store, self._engine = store, engine
        self._thread = WeightsThread()
        self._thread.run_later(store.adopt_thread)
        self.gpu = store.gpu
        self._lock = UpdateLock()
        self._commit_log = CommitLog()
        self._open: _Update | None = None

    @property
    def totals(self) -> UpdateTotals:
        return self._commit_log.totals

    @contextlib.asynccontextmanager
    async def begin(self, manifest: Manifest) -> AsyncIterator[OpenUpdate]:
        async with self._lock:
            entry = LogEntry(manifest)
            with self._commit_log.logging_failure():
                # On the thread, which may still be committing the update that this one repeats.
                if repeated := await self._thread.run(self._find_repeat, entry):
                    yield repeated
                    return
                staged = await self._thread.run(self._stage, manifest)
                update = self._open = _Update(staged, self._thread, self._commit_log, entry)
                try:
                    await update.run(staged.write, Batch(manifest.tensors))
                    yield update
                finally:
                    update.end()
                    self._open = None

    async def describe(
        self,
        *,
        digests: bool,
        adapter: str = "",
        checkpoint: bool = False,
        slices: Sequence[TensorSpec] = (),
    ) -> ServedWeights:
        def read() -> ServedWeights:
            if not adapter:
                weights = self._store.describe(
                    digests=digests and self._served, checkpoint=checkpoint
                )
                of_slices = self._store.digests_of(slices) if self._served else ("",) * len(slices)
                version = self._engine.policy_version
                return replace(weights, policy_version=version, slice_digests=of_slices)
            version, factors = self._adapter(adapter)
            tensors = describe_factors(self._store, factors, digests=digests, checkpoint=checkpoint)
            spec = adapter_spec(adapter, factors)
            return ServedWeights(tensors=tensors, policy_version=version, adapter=spec)

        is_quick = not (digests or checkpoint or adapter or slices)
        return read() if is_quick else await self._thread.run(read)

    async def export(self, adapter: str = "", *, checkpoint: bool = False) -> Export:
        """The model's weights or an adapter, with the version that they are served as."""

        def read() -> Export:
            if adapter:
                version, factors = self._adapter(adapter)
                manifest = Manifest(policy_version=version, adapter=adapter_spec(adapter, factors))
                tensors = dict(factor_tensors(factors))
                specs = [spec_of(name, tensor) for name, tensor in tensors.items()]
                return Export(manifest, specs, tensors.__getitem__, self._thread, lambda: True)
            store, swaps = self._store, self._store.swaps
            if not self._served:
                raise PreconditionError("The server holds no usable weights to read.")
            own = [spec_of(t.name, store.like(t.name)) for t in store.tensors], store.served
            return Export(
                Manifest(policy_version=self._engine.policy_version),
                *(checkpoint_tensors(store) if checkpoint else own),
                self._thread,
                lambda: self._served and store.swaps == swaps,
            )

        return await self._thread.run(read)

    async def drop(self) -> None:
        """Puts the engine into the deeper sleep, and frees the weights. Adapters stay."""

        def free() -> None:
            self._engine.sleep(SleepLevel.WEIGHTS).result()
            self._store.release_all()

        async with self._lock:
            await self._thread.run(free)

    async def close(self) -> None:
        if self._open:
            self._open.end()
        await self._thread.close()

    @property
    def _served(self) -> bool:
        """It is stable on the weights' thread, which waits for whatever changes it."""
        return self._engine.weights_state is WeightsState.SERVED

    def _find_repeat(self, entry: LogEntry) -> RepeatedUpdate | None:
        if not self._served:
            self._commit_log.forget_replies()
        return self._commit_log.repeat(entry)

    def _stage(self, manifest: Manifest) -> StagedUpdate:
        if manifest.adapter:
            return StagedAdapter(self._store, self._engine, manifest, manifest.adapter)
        return StagedWeights(self._store, self._engine, manifest)

    def _adapter(self, name: str) -> tuple[int, Factors]:
        policy = self._engine.policies.get(name)
        if policy is None or policy.lora is None:
            raise self._engine.policies.unknown(name)
        return policy.version, {name: f[:3] for name, f in policy.lora.factors.items()}


class _Update:
    """Implements `OpenUpdate`: a staged update, as the event loop sees it."""

    def __init__(
        self, staged: StagedUpdate, thread: WeightsThread, commit_log: CommitLog, entry: LogEntry
    ) -> None:
        self._staged, self._thread, self._commit_log = staged, thread, commit_log
        self._entry, self._committed = entry, False

    async def write(self, batch: Batch) -> None:
        self._entry.declare(batch.tensors)
        await self.run(self._staged.write, batch)

    async def prepare(self) -> None:
        await self.run(self._staged.prepare)

    async def commit(self) -> WeightUpdate:
        return await self.run(self._commit)

    def end(self) -> None:
        """Never waits, so a cancelled caller can call it."""
        self._staged.withdraw()
        self._thread.run_later(self._clean_up)

    async def run(self, work: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        try:
            return await self._thread.run(work, *arguments)
        except RolloutError as error:
            if not self._staged.overwriting:
                raise
            raise type(error)(f"{error} {SPOILED}") from None

    def _commit(self) -> WeightUpdate:
        # Recorded on the thread, since the caller may be gone by now and come back to ask.
        reply = self._staged.commit()
        self._committed = True
        self._commit_log.record(self._entry, reply)
        return reply

    def _clean_up(self) -> None:
        # After a success the spares stay: the next update is near, and fresh pages are slow.
        if not self._committed:
            self._staged.abandon()
