"""What one update does to an engine, from its manifest to its commit."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from functools import partial
from typing import Any, TypeVar

from rollout_grpc.core.errors import UnavailableError
from rollout_grpc.core.weights import AdapterSpec, Batch, Manifest, WeightUpdate
from rollout_grpc.engine.engine import Engine
from rollout_grpc.model.lora import Lora, LoraFactors
from rollout_grpc.weights.adapters import AdapterStaging
from rollout_grpc.weights.intake import Intake
from rollout_grpc.weights.staging import Staging
from rollout_grpc.weights.store import WeightStore

T = TypeVar("T")

# Asks the engine to commit. The future gives the served version and the stall in seconds.
_Commit = Callable[[], Future[tuple[int, float]]]

SPOILED = (
    "An update failed while it was being written in place, so the server holds no usable "
    "weights. Send it a whole update."
)


class Change(ABC):
    """It lives on the weights' thread, where it may block. Any thread may call `withdraw`."""

    def __init__(self, intake: Intake, manifest: Manifest) -> None:
        self._intake = intake
        self._manifest = manifest
        self._commit: _Commit | None = None
        self._awaited: Future[Any] | None = None
        self._withdrawn = False
        self.overwriting_since: float | None = None

    def write(self, batch: Batch) -> None:
        self._intake.declare(batch.tensors)
        self._intake.write(batch.chunks)

    def prepare(self) -> _Commit:
        self._commit = self._commit or self._finish()
        return self._commit

    def commit(self) -> WeightUpdate:
        version, stall_seconds = self._wait_for(self.prepare())
        if self.overwriting_since is not None:
            stall_seconds = time.perf_counter() - self.overwriting_since
        return WeightUpdate(
            policy_version=version,
            bytes_received=self._intake.bytes_received,
            stall_seconds=stall_seconds,
            delta_tensors=self._intake.delta_tensors,
            adapter=self._manifest.adapter.name if self._manifest.adapter else "",
        )

    def withdraw(self) -> None:
        """Takes back what the engine has not begun. Never waits."""
        self._withdrawn = True
        if self._awaited:
            self._awaited.cancel()

    @abstractmethod
    def abandon(self) -> None:
        """Cleans up after an update that was not committed."""

    @abstractmethod
    def _finish(self) -> _Commit: ...

    def _wait_for(self, ask: Callable[[], Future[T]]) -> T:
        withdrawn = UnavailableError("The update was withdrawn before its commit.")
        if self._withdrawn:
            raise withdrawn
        self._awaited = asked = ask()
        if self._withdrawn:  # `withdraw` ran just now, too early to see the future.
            asked.cancel()
        try:
            return asked.result()
        except CancelledError:
            raise withdrawn from None


class ModelChange(Change):
    def __init__(self, store: WeightStore, engine: Engine, manifest: Manifest) -> None:
        self._staging = Staging(store, partial=manifest.partial, checkpoint=manifest.checkpoint)
        self._store, self._engine = store, engine
        super().__init__(self._staging, manifest)

    def write(self, batch: Batch) -> None:
        self._staging.declare(batch.tensors)
        # Not sooner, so that an update which is refused for its names spoils nothing.
        if batch.chunks and self._store.in_place and self._store.whole:
            self._wait_for(partial(self._engine.suspend, self._manifest.in_flight))
            self._store.whole = False
            self.overwriting_since = time.perf_counter()
        self._staging.write(batch.chunks)

    def abandon(self) -> None:
        if self.overwriting_since is not None:
            self._engine.refuse(SPOILED)
        self._staging.discard()
        if self._store.whole:
            self._store.release_spares()
        else:
            self._store.release_all()

    def _finish(self) -> _Commit:
        version, in_flight = self._manifest.policy_version, self._manifest.in_flight
        return partial(self._engine.commit, self._staging.finish(), version, in_flight)


class AdapterChange(Change):
    def __init__(
        self, store: WeightStore, engine: Engine, manifest: Manifest, adapter: AdapterSpec
    ) -> None:
        loaded = engine.policies.adapters()
        others = {other.name: other.size_bytes for other in loaded if other.name != adapter.name}
        self._staging = AdapterStaging(store, adapter, others)
        self._engine, self._name = engine, adapter.name
        super().__init__(self._staging, manifest)

    def abandon(self) -> None:
        self._staging.discard()

    def _finish(self) -> _Commit:
        lora = Lora({name: LoraFactors(*parts) for name, parts in self._staging.finish().items()})
        version, in_flight = self._manifest.policy_version, self._manifest.in_flight
        return partial(self._engine.commit_adapter, self._name, lora, version, in_flight)
