"""The parts of a weight update."""

import enum
import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from rollout_grpc.core.checks import check_count


class DType(enum.StrEnum):
    FLOAT32 = "float32"
    BFLOAT16 = "bfloat16"
    FLOAT16 = "float16"
    INT64 = "int64"

    @property
    def itemsize(self) -> int:
        return {"float32": 4, "int64": 8}.get(self.value, 2)


class InFlight(enum.StrEnum):
    """What a commit does to the samples that are being generated."""

    KEEP = "keep"
    RECOMPUTE = "recompute"
    DRAIN = "drain"
    ABORT = "abort"


@dataclass(frozen=True, slots=True)
class TensorSpec:
    """A tensor as it is sent. With a `base_digest`, its chunks may be deltas against that base."""

    name: str
    dtype: DType
    shape: tuple[int, ...]
    base_digest: str = ""


@dataclass(frozen=True, slots=True)
class AdapterSpec:
    """A LoRA adapter. `module_scales` holds the scales that differ from `scale`."""

    name: str
    scale: float
    module_scales: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True, slots=True, kw_only=True)
class Manifest:
    """How an update begins. Batches may declare more tensors."""

    tensors: tuple[TensorSpec, ...] = ()
    policy_version: int | None = None
    partial: bool = False
    in_flight: InFlight = InFlight.KEEP
    adapter: AdapterSpec | None = None
    update_id: str = ""

    def __post_init__(self) -> None:
        if self.policy_version is not None:
            check_count("policy_version", self.policy_version, bits=64)


@dataclass(frozen=True, slots=True)
class Chunk:
    """Bytes of the `tensor`-th declared tensor, from `offset` on.

    If `delta_span` is not 0, `data` is a delta that stands for so many of the tensor's bytes.
    """

    tensor: int
    offset: int
    data: memoryview
    checksum: int | None = None
    delta_span: int = 0


@dataclass(frozen=True, slots=True)
class Batch:
    """More declarations, and then more chunks."""

    tensors: tuple[TensorSpec, ...] = ()
    chunks: tuple[Chunk, ...] = ()


@dataclass(frozen=True, slots=True, kw_only=True)
class WeightUpdate:
    """An update that is being served.

    `bytes_received` counts tensor data and deltas, through shared memory too. `stall_seconds` is
    how long generation stood still. `delta_tensors` counts the tensors that had a base to go by.
    """

    policy_version: int
    bytes_received: int
    stall_seconds: float
    shared_memory: bool = False
    delta_tensors: int = 0
    adapter: str = ""


@dataclass(frozen=True, slots=True)
class ServedTensor:
    """`names` holds its name in the state dict, and then its tied and checkpoint names."""

    names: tuple[str, ...]
    dtype: DType
    shape: tuple[int, ...]
    digest: str = ""

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True, slots=True, kw_only=True)
class ServedWeights:
    """`obsolete_patterns` match entries of old checkpoints that hold no weights."""

    tensors: tuple[ServedTensor, ...]
    obsolete_patterns: tuple[str, ...] = ()
    policy_version: int = 0
