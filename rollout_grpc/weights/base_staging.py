"""What the staging of the model's weights and of an adapter have in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence

from rollout_grpc.core.catalog import quoted, unwrap
from rollout_grpc.core.errors import InvalidRequestError
from rollout_grpc.core.weights import Chunk, TensorSpec, check_tensor_count
from rollout_grpc.weights.receivers import Receiver


class BaseStaging(ABC):
    """Gives each chunk to its tensor's receiver. After any error it is of no further use."""

    def __init__(self) -> None:
        self.bytes_received = 0
        self.delta_tensors = 0
        self._receivers: list[Receiver] = []
        self._declared: set[str] = set()

    def declare(self, specs: Sequence[TensorSpec]) -> None:
        check_tensor_count(len(self._receivers) + len(specs))
        for spec in specs:
            if (plain_name := unwrap(spec.name)) in self._declared:
                raise declared_twice(spec)
            self._declared.add(plain_name)
            self._receivers.append(self._receiver(spec))

    def write(self, chunks: Iterable[Chunk]) -> None:
        """Keeps no reference to the chunks' bytes."""
        for chunk in chunks:
            if chunk.tensor >= len(self._receivers):
                raise InvalidRequestError(
                    f"A chunk belongs to tensor {chunk.tensor}, but only "
                    f"{len(self._receivers):,} have been declared, counted from 0."
                )
            self._receivers[chunk.tensor].write(chunk)
            self.bytes_received += chunk.size

    def discard(self) -> None:
        """Lets go of what was received now. An error's traceback may keep this object for long."""
        self._receivers.clear()

    @abstractmethod
    def _receiver(self, spec: TensorSpec) -> Receiver: ...

    def _check_complete(self) -> None:
        for receiver in self._receivers:
            receiver.check_complete()


def declared_twice(spec: TensorSpec) -> InvalidRequestError:
    return InvalidRequestError(
        f"{quoted(spec.name)} is declared twice, under this name or another. Send it once."
    )


def no_tensors() -> InvalidRequestError:
    return InvalidRequestError("The update has no tensors. It needs at least one.")
