"""What the staging of the model's weights and of an adapter have in common."""

import itertools
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from rollout_grpc.core.catalog import unwrap
from rollout_grpc.core.errors import InvalidRequestError
from rollout_grpc.core.weights import Chunk, TensorSpec, check_tensor_count
from rollout_grpc.weights.assembly import Coverage
from rollout_grpc.weights.receivers import Receiver

MakeReceiver = Callable[[TensorSpec], Receiver]


class BaseStaging(ABC):
    """Gives each chunk to its tensor's receiver. After any error it is of no further use."""

    def __init__(self) -> None:
        self.bytes_received = 0
        self._with_base: set[str] = set()
        self._declarations = 0
        self._receivers: dict[int, list[Receiver]] = defaultdict(list)
        """By sender, since each counts its own declarations."""
        self._tensors: dict[str, tuple[Coverage, MakeReceiver]] = {}

    @property
    def delta_tensors(self) -> int:
        return len(self._with_base)

    def declare(self, specs: Sequence[TensorSpec], sender: int = 0) -> None:
        self._declarations += len(specs)
        check_tensor_count(self._declarations)
        for spec in specs:
            if (plain_name := unwrap(spec.name)) not in self._tensors:
                self._tensors[plain_name] = Coverage(spec), self._admit(spec)
            coverage, make_receiver = self._tensors[plain_name]
            coverage.add(spec)
            self._receivers[sender].append(make_receiver(spec))

    def write(self, chunks: Iterable[Chunk], sender: int = 0) -> None:
        """Keeps no reference to the chunks' bytes."""
        receivers = self._receivers[sender]
        for chunk in chunks:
            if chunk.tensor >= len(receivers):
                raise InvalidRequestError(
                    f"A chunk belongs to tensor {chunk.tensor}, but only "
                    f"{len(receivers):,} have been declared, counted from 0."
                )
            receivers[chunk.tensor].write(chunk)
            self.bytes_received += chunk.size

    def discard(self) -> None:
        """Lets go of what was received now. An error's traceback may keep this object for long."""
        for receivers in self._receivers.values():
            receivers.clear()
        self._tensors.clear()

    @abstractmethod
    def _admit(self, spec: TensorSpec) -> MakeReceiver:
        """Checks a name's first declaration. The result serves that one and its other slices."""

    def _check_complete(self) -> None:
        for coverage, _ in self._tensors.values():
            coverage.check_complete()
        for receiver in itertools.chain.from_iterable(self._receivers.values()):
            receiver.check_complete()


def no_tensors() -> InvalidRequestError:
    return InvalidRequestError("The update has no tensors. It needs at least one.")
