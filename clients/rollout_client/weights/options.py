"""What `push_weights` takes."""

import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Literal, TypeAlias, TypedDict

from rollout_grpc.core.weights import InFlight

if TYPE_CHECKING:
    import torch

WeightSource: TypeAlias = (
    "torch.nn.Module | Mapping[str, torch.Tensor] | Iterable[tuple[str, torch.Tensor]]"
    " | str | os.PathLike[str]"
)
InFlightName: TypeAlias = Literal["keep", "recompute", "drain", "abort"]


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
