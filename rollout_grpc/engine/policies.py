"""What can be sampled from: the model's own weights, and each adapter on top of them."""

from dataclasses import dataclass

from rollout_grpc.core.catalog import first_few, quoted
from rollout_grpc.core.errors import InvalidRequestError
from rollout_grpc.core.info import AdapterInfo
from rollout_grpc.model.lora import Lora

BASE = ""


@dataclass(frozen=True, slots=True)
class Policy:
    version: int = 0
    lora: Lora | None = None


class Policies(dict[str, Policy]):
    """By adapter name. The engine's thread writes it, and any thread may read it."""

    def __init__(self) -> None:
        super().__init__({BASE: Policy()})

    def advance(self, name: str, label: int | None, lora: Lora | None = None) -> int:
        """Returns the new version: the label, or else one more than before."""
        version = (self.get(name, Policy()).version + 1) % 2**64 if label is None else label
        self[name] = Policy(version, lora)
        return version

    def reached(self, name: str, version: int) -> bool:
        return name in self and self[name].version >= version

    def unknown(self, name: str) -> InvalidRequestError:
        loaded = first_few([adapter.name for adapter in self.adapters()]) or "none"
        return InvalidRequestError(f"There is no adapter {quoted(name)}. Loaded: {loaded}.")

    def adapters(self) -> tuple[AdapterInfo, ...]:
        return tuple(
            AdapterInfo(
                name=n, policy_version=p.version, rank=p.lora.rank, size_bytes=p.lora.nbytes
            )
            for n, p in sorted(self.copy().items())
            if p.lora
        )
