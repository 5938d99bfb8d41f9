"""An update that is staged for one engine, from its manifest to its commit."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from functools import partial
from typing import Any, TypeVar

from rollout_grpc.core.errors import UnavailableError
from rollout_grpc.core.tensor_files import read_batches
from rollout_grpc.core.weights import AdapterSpec, Batch, Manifest, WeightUpdate
from rollout_grpc.engine.changes import WeightsState
from rollout_grpc.engine.engine import Engine
from rollout_grpc.model.lora import Lora, LoraFactors
from rollout_grpc.weights.adapters import AdapterStaging
from rollout_grpc.weights.base_staging import BaseStaging
from rollout_grpc.weights.staging import Staging
from rollout_grpc.weights.store import WeightStore

T = TypeVar("T")

_WITHDRAWN = "The update was withdrawn before its commit."
SPOILED = (
    "An update failed while it was being written in place, so the server holds no usable "
    "weights. Send it a whole update."
)


class StagedUpdate(ABC):
    """It lives on the weights' thread, where it may block. Any thread may call `withdraw`."""

    def __init__(self, staging: BaseStaging, engine: Engine, manifest: Manifest) -> None:
        self._staging, self._engine = staging, engine
        self._manifest = manifest
        self._prepared = False
        self._awaited: Future[Any] | None = None
        self._withdrawn = False

    @property
    def overwriting(self) -> bool:
        """Whether a failure now would leave the engine without usable weights."""
        return self._engine.weights_state is WeightsState.OVERWRITING

    def write(self, batch: Batch) -> None:
        self._staging.declare(batch.tensors, batch.sender)
        self._staging.write(batch.chunks, batch.sender)

    def prepare(self) -> None:
        if not self._prepared:
            for batch in read_batches(self._manifest.files):
                if self._withdrawn:
                    raise UnavailableError(_WITHDRAWN)
                self.write(batch)
            self._finish()
            self._prepared = True

    def commit(self) -> WeightUpdate:
        self.prepare()
        version, stall_seconds = self._wait_for(self._commit)
        return WeightUpdate(
            policy_version=version,
            bytes_received=self._staging.bytes_received,
            stall_seconds=stall_seconds,
            delta_tensors=self._staging.delta_tensors,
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
    def _finish(self) -> None:
        """Makes all of the commit's checks and allocations."""

    @abstractmethod
    def _commit(self) -> Future[tuple[int, float]]:
        """Asks the engine, which gives the served version and the stall in seconds."""

    def _wait_for(self, ask: Callable[[], Future[T]]) -> T:
        withdrawn = UnavailableError(_WITHDRAWN)
        if self._withdrawn:
            raise withdrawn
        self._awaited = asked = ask()
        if self._withdrawn:  # `withdraw` ran just now, too early to see the future.
            asked.cancel()
        try:
            return asked.result()
        except CancelledError:
            raise withdrawn from None


class StagedWeights(StagedUpdate):
    """New values for the model's own tensors."""

    _staging: Staging

    def __init__(self, store: WeightStore, engine: Engine, manifest: Manifest) -> None:
        staging = Staging(
            store,
            partial=manifest.partial,
            checkpoint=manifest.checkpoint,
            has_base=engine.weights_state is WeightsState.SERVED,
        )
        super().__init__(staging, engine, manifest)
        self._store = store

    def write(self, batch: Batch) -> None:
        self._staging.declare(batch.tensors, batch.sender)
        served = self._engine.weights_state is WeightsState.SERVED
        # Not sooner, so that an update which is refused for its names spoils nothing.
        if batch.chunks and self._store.in_place and served:
            self._wait_for(partial(self._engine.suspend, self._manifest.in_flight))
        self._staging.write(batch.chunks, batch.sender)

    def abandon(self) -> None:
        self._engine.check_gpu()
        if self.overwriting:
            self._engine.refuse(SPOILED)
        self._staging.discard()
        # Only in sleep may the served tensors move: captured graphs hold their addresses.
        if self._engine.weights_state is WeightsState.FREED:
            self._store.release_all()
        else:
            self._store.release_spares()

    def _finish(self) -> None:
        self._staging.finish()

    def _commit(self) -> Future[tuple[int, float]]:
        manifest = self._manifest
        return self._engine.commit(self._staging.swap, manifest.policy_version, manifest.in_flight)


class StagedAdapter(StagedUpdate):
    """A LoRA adapter, new or in place of the one with its name."""

    _staging: AdapterStaging
    _lora: Lora

    def __init__(
        self, store: WeightStore, engine: Engine, manifest: Manifest, adapter: AdapterSpec
    ) -> None:
        loaded = engine.policies.adapters()
        others = {other.name: other.size_bytes for other in loaded if other.name != adapter.name}
        super().__init__(AdapterStaging(store, adapter, others), engine, manifest)
        self._name = adapter.name

    def abandon(self) -> None:
        self._engine.check_gpu()
        self._staging.discard()

    def _finish(self) -> None:
        factors = self._staging.finish()
        self._lora = Lora({name: LoraFactors(*parts) for name, parts in factors.items()})

    def _commit(self) -> Future[tuple[int, float]]:
        version, in_flight = self._manifest.policy_version, self._manifest.in_flight
        return self._engine.commit_adapter(self._name, self._lora, version, in_flight)
