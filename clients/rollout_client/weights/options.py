"""What `push_weights`, `load_weights` and `verify_weights` take."""

import os
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Literal, TypeAlias, TypedDict

from rollout_client.weights.tensors import ArrayLike
from rollout_grpc.core.errors import InvalidRequestError
from rollout_grpc.core.weights import InFlight

if TYPE_CHECKING:
    import torch

    from rollout_client.weights.adapters import LoraWeights

WeightSource: TypeAlias = (
    "torch.nn.Module | Mapping[str, ArrayLike] | Iterable[tuple[str, ArrayLike]]"
    " | str | os.PathLike[str] | LoraWeights"
)
InFlightName: TypeAlias = Literal["keep", "recompute", "drain", "abort"]
Progress: TypeAlias = Callable[[int, int | None], object]
"""Takes the source's bytes that have been read, and their total where that is known."""


class PushOptions(TypedDict, total=False):
    policy_version: int | None
    """The label of these weights. Default: the served version plus one."""
    in_flight: InFlight | InFlightName
    """What happens to the samples that are being generated. Default: "keep"."""
    partial: bool
    """Leave the tensors that the source lacks as they are. Otherwise they are an error."""
    shared_memory: bool | None
    """True insists on it, and False forbids it. Default: wherever it can be had."""
    delta: bool | None
    """Send only what changed, and keep a copy of what is sent. Default: where that pays."""
    adapter: str | None
    """Serve a PEFT model's or folder's LoRA under this name, beside the model's own weights."""
    update_id: str | None
    """A push with the id of a recent commit only repeats its reply. Default: a random one."""
    progress: Progress | None
    """Called after each tensor, on the thread that reads the source."""
    group: "torch.distributed.ProcessGroup | None"
    """All ranks of this process group make the call, and each sends its own part."""


class LoadOptions(TypedDict, total=False):
    policy_version: int | None
    """The label of these weights. Default: the served version plus one."""
    in_flight: InFlight | InFlightName
    """What happens to the samples that are being generated. Default: "keep"."""
    partial: bool
    """Leave the tensors that the folder lacks as they are. Otherwise they are an error."""
    adapter: str | None
    """Serve a PEFT folder's LoRA under this name, beside the model's own weights."""


class VerifyOptions(TypedDict, total=False):
    partial: bool
    """Do not compare the tensors that the source lacks. Otherwise they count as differing."""
    adapter: str | None
    """Compare with what a push under this name would have served."""
    progress: Progress | None
    """Called after each tensor, on the thread that reads the source."""


def in_flight_mode(in_flight: str) -> InFlight:
    try:
        return InFlight(in_flight)
    except ValueError:
        modes = ", ".join(repr(mode.value) for mode in InFlight)
        raise InvalidRequestError(f"in_flight must be one of {modes}, not {in_flight!r}.") from None


def check_switches(**switches: object) -> None:
    for name, value in switches.items():
        if value is not None and not isinstance(value, bool):
            raise InvalidRequestError(f"{name} must be True or False, not {value!r}.")
