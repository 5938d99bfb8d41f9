"""Weight updates: staged on a thread of their own, then swapped in by the engine."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Protocol, TypeVar

from rollout_grpc.core.errors import ConflictError, UnavailableError
from rollout_grpc.core.info import UpdateTotals
from rollout_grpc.core.weights import Batch, InFlight, Manifest, ServedWeights, WeightUpdate
from rollout_grpc.engine.engine import Engine
from rollout_grpc.weights.staging import Staging
from rollout_grpc.weights.store import WeightStore

T = TypeVar("T")

# Takes the swap, the version's label and the in-flight mode, from any thread. The future gives
# the served version and the stall in seconds. If it can be cancelled, the swap never runs.
Commit = Callable[[Callable[[], None], int | None, InFlight], Future[tuple[int, float]]]

# A sender that has just died or given up holds the turn until the server has heard of it.
_TURN_GRACE_SECONDS = 1.0


class OpenUpdate(Protocol):
    async def write(self, batch: Batch) -> None:
        """Stages a batch. Once this returns, the memory of its chunks may be used again."""

    async def commit(self) -> WeightUpdate:
        """Checks that the update is whole, and returns once it is being served."""


class Weights(Protocol):
    def begin(self, manifest: Manifest) -> contextlib.AbstractAsyncContextManager[OpenUpdate]:
        """Opens the one update that may be under way. Leaving without a commit changes nothing."""

    async def describe(self, *, digests: bool) -> ServedWeights:
        """The digests are all of one version, the one that is named."""

    async def close(self) -> None:
        """Drops the update that is under way, and takes no more."""


class WeightUpdates:
    """`Weights` for one engine.

    One worker thread does all that touches the store, and also sits out each commit. So a digest
    never sees half a swap, and an update never starts before the last one's work has ended.
    """

    def __init__(self, store: WeightStore, engine: Engine, *, in_place: bool = False) -> None:
        self.totals = UpdateTotals()
        self._store = store
        self._commit = engine.commit
        self._served_version = lambda: engine.policy_version
        self._worker = _Worker()
        self._turn = asyncio.Lock()
        self._open: _StagedUpdate | None = None

    @contextlib.asynccontextmanager
    async def begin(self, manifest: Manifest) -> AsyncIterator[OpenUpdate]:
        await self._take_turn()
        update = self._open = _StagedUpdate(self._store, manifest, self._commit, self._worker)
        try:
            await update.write(Batch(manifest.tensors))
            yield update
        finally:
            update.end()
            self._open = None
            self._turn.release()

    async def describe(self, *, digests: bool) -> ServedWeights:
        def read() -> ServedWeights:
            weights = self._store.describe(digests=digests)
            return replace(weights, policy_version=self._served_version())

        return await self._worker.run(read) if digests else read()

    async def close(self) -> None:
        if self._open:
            self._open.end()
        await self._worker.close()

    async def _take_turn(self) -> None:
        try:
            async with asyncio.timeout(_TURN_GRACE_SECONDS):
                await self._turn.acquire()
        except TimeoutError:
            raise ConflictError(
                "Another weight update is under way, and the server takes one at a time. "
                "Send this one when it has ended, from one process only."
            ) from None


class _Worker:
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


class _StagedUpdate:
    def __init__(
        self, store: WeightStore, manifest: Manifest, commit: Commit, worker: _Worker
    ) -> None:
        self._store = store
        self._manifest = manifest
        self._commit = commit
        self._worker = worker
        self._staging = Staging(store, partial=manifest.partial)
        self._swap: Future[tuple[int, float]] | None = None
        self._ended = False
        self._served = False

    async def write(self, batch: Batch) -> None:
        await self._worker.run(lambda: self._staging.write(batch))

    async def commit(self) -> WeightUpdate:
        return await self._worker.run(self._finish)

    def end(self) -> None:
        """Withdraws a swap that has not begun. Never waits, so a cancelled caller can call it."""
        self._ended = True
        if self._swap:
            self._swap.cancel()
        self._worker.run_later(self._clean_up)

    def _finish(self) -> WeightUpdate:
        swap = self._staging.finish()
        withdrawn = UnavailableError("The update was withdrawn before its commit.")
        if self._ended:
            raise withdrawn
        self._swap = self._commit(swap, self._manifest.policy_version, self._manifest.in_flight)
        if self._ended:  # `end` ran just now, too early to see the future.
            self._swap.cancel()
        try:
            version, stall_seconds = self._swap.result()
        except CancelledError:
            raise withdrawn from None
        self._served = True
        return WeightUpdate(
            policy_version=version,
            bytes_received=self._staging.bytes_received,
            stall_seconds=stall_seconds,
            delta_tensors=self._staging.delta_tensors,
        )

    def _clean_up(self) -> None:
        # After a success the spares stay: the next update is near, and fresh pages are slow.
        if not self._served:
            self._store.release_spares()
