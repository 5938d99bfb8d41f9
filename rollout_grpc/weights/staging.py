"""An update, gathered beside the served weights until it is known to be whole and sound."""

from collections.abc import Callable, Sequence

from rollout_grpc.core.catalog import check_fit, first_few, quoted, unwrap
from rollout_grpc.core.errors import InvalidRequestError, PreconditionError
from rollout_grpc.core.weights import Batch, ServedTensor, TensorSpec
from rollout_grpc.weights.receivers import Receiver, StagingReceiver, TwinReceiver
from rollout_grpc.weights.store import WeightStore, digest_of


class Staging:
    """Writes only to the store's spares. After any error it is of no further use."""

    def __init__(self, store: WeightStore, *, partial: bool) -> None:
        self._store = store
        self._partial = partial
        self._receivers: list[Receiver] = []
        self._declared: set[str] = set()
        self._staged: dict[str, TensorSpec] = {}
        self._twins: list[tuple[str, TwinReceiver]] = []
        self.bytes_received = 0

    @property
    def delta_tensors(self) -> int:
        return sum(bool(spec.base_digest) for spec in self._staged.values())

    def write(self, batch: Batch) -> None:
        """Keeps no reference to the batch's bytes."""
        self._declare(batch.tensors)
        for chunk in batch.chunks:
            if chunk.tensor >= len(self._receivers):
                raise InvalidRequestError(
                    f"A chunk belongs to tensor {chunk.tensor}, but only "
                    f"{len(self._receivers):,} have been declared, counted from 0."
                )
            self._receivers[chunk.tensor].write(chunk)
            self.bytes_received += len(chunk.data)

    def finish(self) -> Callable[[], None]:
        """Checks that nothing is missing, and returns the swap."""
        if not self._staged:
            raise InvalidRequestError("The update has no tensors. It needs at least one.")
        missing = [t.name for t in self._store.catalog.tensors if t.name not in self._staged]
        if missing and not self._partial:
            raise InvalidRequestError(
                f"The update lacks {len(missing):,} of the served tensors: {first_few(missing)}. "
                "Send them too, or set partial to leave them as they are."
            )
        for receiver in self._receivers:
            receiver.check_complete()
        for name, twin in self._twins:
            if twin.digest.hexdigest() != digest_of(self._store.spare(name)):
                raise InvalidRequestError(
                    f"{quoted(self._staged[name].name)} and {quoted(twin.spec.name)} differ, but "
                    "the served model ties them. Tie them in the trainer, or serve a checkpoint "
                    "whose tie_word_embeddings is false."
                )
        return self._store.prepare_swap(list(self._staged))

    def _declare(self, specs: Sequence[TensorSpec]) -> None:
        self._store.catalog.check_known(spec.name for spec in specs)
        for spec in specs:
            if (plain_name := unwrap(spec.name)) in self._declared:
                raise InvalidRequestError(f"{quoted(spec.name)} is declared twice. Send it once.")
            self._declared.add(plain_name)
            served = self._store.catalog.find(spec.name)
            self._receivers.append(self._receiver(spec, served) if served else Receiver(spec))

    def _receiver(self, spec: TensorSpec, served: ServedTensor) -> Receiver:
        check_fit(spec, served)
        name = served.name
        if name in self._staged:
            twin = TwinReceiver(spec, self._store.served(name).dtype)
            self._twins.append((name, twin))
            return twin
        if spec.base_digest:
            self._check_base(spec, served)
        self._staged[name] = spec
        return StagingReceiver(spec, self._store.spare(name), self._store.served(name))

    def _check_base(self, spec: TensorSpec, served: ServedTensor) -> None:
        if spec.dtype is not served.dtype:
            raise InvalidRequestError(
                f"{quoted(spec.name)} is a delta in {spec.dtype}, but a delta must be in the "
                f"served dtype, {served.dtype}."
            )
        if spec.base_digest != (digest := self._store.digest(served.name)):
            raise PreconditionError(
                f"{quoted(spec.name)} is a delta against {quoted(spec.base_digest)}, but the "
                f"served tensor's digest is {digest!r}. Send it whole."
            )
