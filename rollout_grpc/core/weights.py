"""The parts of a weight update."""

import enum
import math
import statistics
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Self

from rollout_grpc.core.checks import check_count
from rollout_grpc.core.cuda_driver import GpuBytes
from rollout_grpc.core.errors import InvalidRequestError
from rollout_grpc.core.limits import MAX_NAME_CHARACTERS
from rollout_grpc.core.slices import Slice

# The largest checkpoints have some 140,000 tensors, one for each expert's matrices and scales.
MAX_TENSORS = 1 << 19
MAX_DIMENSIONS = 16
MAX_TENSOR_NAME_CHARACTERS = 1024
MAX_DELTA_SPAN = 16 << 20
MAX_SENDERS = 4096
# Of one tensor in an update, and of all tensors in one request for their digests.
MAX_SLICES = 4096

_LARGEST_FLOAT32 = 3.4e38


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
    """A tensor as it is sent. With a `base_digest`, its chunks may be deltas against that base.

    With a `slice`, the chunks and the base are only that part of it.
    """

    name: str
    dtype: DType
    shape: tuple[int, ...]
    base_digest: str = ""
    slice: Slice | None = None

    def __post_init__(self) -> None:
        _check_length("A tensor's name", self.name)
        if len(self.shape) > MAX_DIMENSIONS:
            raise InvalidRequestError(
                f"{self.name!r} has {len(self.shape):,} dimensions, but may have {MAX_DIMENSIONS}."
            )
        if self.slice and not self.slice.lies_in(self.shape):
            raise InvalidRequestError(
                f"The slice {self.slice!s:.400} of {self.name!r} is empty, or does not lie within "
                f"its shape, {list(self.shape)}."
            )

    @property
    def sent_shape(self) -> tuple[int, ...]:
        return self.slice.sizes if self.slice else self.shape


@dataclass(frozen=True, slots=True)
class AdapterSpec:
    """A LoRA adapter. `module_scales` holds the scales that differ from `scale`."""

    name: str
    scale: float
    module_scales: Mapping[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        _check_length("An adapter's name", self.name, MAX_NAME_CHARACTERS)
        if not (self.name and self.name.isprintable()):
            raise InvalidRequestError(
                f"An adapter's name must be printable and not empty, but is {self.name!r}."
            )
        for scale in (self.scale, *self.module_scales.values()):
            if not abs(scale) <= _LARGEST_FLOAT32:
                raise InvalidRequestError(
                    f"An adapter's scale must be finite in float32, but is {scale}."
                )

    @classmethod
    def of(cls, name: str, scales: Mapping[str, float]) -> Self:
        """From the scale of every module."""
        usual = statistics.mode(scales.values()) if scales else 1.0
        return cls(name, usual, {m: scale for m, scale in scales.items() if scale != usual})


@dataclass(frozen=True, slots=True)
class SavedFile:
    """A file of safetensors, as it was when it was found."""

    path: str
    size: int
    modified_ns: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Manifest:
    """How an update begins. Batches may declare more tensors.

    With `checkpoint`, a name that both the state dict and checkpoints use is the checkpoint's.
    With `files`, there are no batches: each engine reads the tensors when the update is prepared.
    """

    tensors: tuple[TensorSpec, ...] = ()
    policy_version: int | None = None
    partial: bool = False
    in_flight: InFlight = InFlight.KEEP
    adapter: AdapterSpec | None = None
    update_id: str = ""
    checkpoint: bool = False
    senders: int = 1
    files: tuple[SavedFile, ...] = ()

    def __post_init__(self) -> None:
        if self.policy_version is not None:
            check_count("policy_version", self.policy_version, bits=64)
        _check_length("update_id", self.update_id, MAX_NAME_CHARACTERS)
        if self.adapter and self.partial:
            raise InvalidRequestError("An update replaces an adapter whole. Leave partial unset.")
        if self.senders > MAX_SENDERS:
            raise InvalidRequestError(
                f"The update has {self.senders:,} senders, but may have {MAX_SENDERS:,}.", "senders"
            )
        if self.senders > 1 and not self.update_id:
            raise InvalidRequestError(
                "An update with several senders needs an update_id, the same for all.", "update_id"
            )


@dataclass(frozen=True, slots=True)
class Chunk:
    """Bytes of the `tensor`-th declared tensor, from `offset` on.

    If `delta_span` is not 0, `data` is a delta that stands for so many of the tensor's bytes.
    Bytes that lie `on_gpu` take the place of `data`, and have neither a checksum nor a span.
    """

    tensor: int
    offset: int
    data: memoryview
    checksum: int | None = None
    delta_span: int = 0
    on_gpu: GpuBytes | None = None

    @property
    def size(self) -> int:
        return self.on_gpu.size if self.on_gpu else len(self.data)


@dataclass(frozen=True, slots=True)
class Batch:
    """More declarations, and then more chunks, which count only this `sender`'s declarations."""

    tensors: tuple[TensorSpec, ...] = ()
    chunks: tuple[Chunk, ...] = ()
    sender: int = 0
    relayed: int = 0
    """How many batches the sender has sent straight to the replicas so far."""


@dataclass(frozen=True, slots=True, kw_only=True)
class WeightUpdate:
    """An update that is being served.

    `bytes_received` counts tensor data and deltas, through shared memory too. `stall_seconds` is
    how long generation stood still. `delta_tensors` counts the tensors that had a base to go by.
    `cuda_ipc` says whether any bytes went straight from GPU to GPU.
    """

    policy_version: int
    bytes_received: int
    stall_seconds: float
    shared_memory: bool = False
    delta_tensors: int = 0
    adapter: str = ""
    cuda_ipc: bool = False

    def __setstate__(self, state: list[object]) -> None:
        """A pickle from an earlier release lacks the later fields."""
        for index, each in enumerate(fields(self)):
            value = state[index] if index < len(state) else each.default
            object.__setattr__(self, each.name, value)


@dataclass(frozen=True, slots=True)
class ServedTensor:
    """`names` holds its name in the state dict, and then its other names.

    A tensor as checkpoints hold it is `part_of` the served tensors that are made from it.
    """

    names: tuple[str, ...]
    dtype: DType
    shape: tuple[int, ...]
    digest: str = ""
    part_of: tuple[str, ...] = ()
    outside_language_model: bool = False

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
    checkpoint_tensors: tuple[ServedTensor, ...] = ()
    adapter: AdapterSpec | None = None
    slice_digests: tuple[str, ...] = ()


def check_tensor_count(count: int) -> None:
    if count > MAX_TENSORS:
        raise InvalidRequestError(
            f"The update declares {count:,} tensors, but may declare {MAX_TENSORS:,}."
        )


def _check_length(what: str, text: object, limit: int = MAX_TENSOR_NAME_CHARACTERS) -> None:
    if not isinstance(text, str):
        raise InvalidRequestError(f"{what} must be text, not {type(text).__name__}.")
    if len(text) > limit:
        raise InvalidRequestError(f"{what} has {len(text):,} characters, but may have {limit:,}.")
