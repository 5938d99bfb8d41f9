"""The messages of `StreamWeights` and `DescribeWeights` that hold no tensor data."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, fields

from rollout_grpc.core.catalog import quoted
from rollout_grpc.core.errors import InvalidRequestError
from rollout_grpc.core.slices import Slice
from rollout_grpc.core.weights import (
    MAX_DIMENSIONS,
    AdapterSpec,
    InFlight,
    Manifest,
    ServedTensor,
    ServedWeights,
    TensorSpec,
    WeightUpdate,
    check_tensor_count,
)
from rollout_grpc.v1 import rollout_pb2 as pb
from rollout_grpc.wire.dtypes import dtype_from_message, dtype_to_message
from rollout_grpc.wire.pieces import spans

_MODE_NUMBERS = {mode: pb.InFlight.Value(f"IN_FLIGHT_{mode.name}") for mode in InFlight}
_MODES = {number: mode for mode, number in _MODE_NUMBERS.items()}
_MODES[pb.IN_FLIGHT_UNSPECIFIED] = InFlight.KEEP


def spec_to_message(spec: TensorSpec) -> pb.TensorSpec:
    part = spec.slice
    return pb.TensorSpec(
        name=spec.name,
        dtype=dtype_to_message(spec.dtype),
        shape=spec.shape,
        base_digest=spec.base_digest,
        slice=pb.TensorSlice(offsets=part.offsets, sizes=part.sizes) if part else None,
    )


def spec_from_message(message: pb.TensorSpec) -> TensorSpec:
    try:
        dtype = dtype_from_message(message.dtype)
    except InvalidRequestError as error:
        raise InvalidRequestError(f"{quoted(message.name)}: {error}") from None
    part = None
    if message.HasField("slice"):
        # One more than may be, which is then refused.
        most = MAX_DIMENSIONS + 1
        part = Slice(tuple(message.slice.offsets[:most]), tuple(message.slice.sizes[:most]))
    return TensorSpec(message.name, dtype, tuple(message.shape[:]), message.base_digest, part)


def in_flight_to_message(mode: InFlight) -> "pb.InFlight.ValueType":
    return _MODE_NUMBERS[mode]


def in_flight_from_message(number: "pb.InFlight.ValueType") -> InFlight:
    if number not in _MODES:
        known = ", ".join(pb.InFlight.keys())
        raise InvalidRequestError(f"in_flight is {number}, but must be one of {known}.")
    return _MODES[number]


def manifest_to_message(manifest: Manifest) -> pb.WeightManifest:
    return pb.WeightManifest(
        policy_version=manifest.policy_version,
        tensors=map(spec_to_message, manifest.tensors),
        partial=manifest.partial,
        in_flight=in_flight_to_message(manifest.in_flight),
        adapter=_adapter_to_message(manifest.adapter),
        update_id=manifest.update_id,
        checkpoint=manifest.checkpoint,
        senders=manifest.senders,
    )


def manifest_from_message(message: pb.WeightManifest) -> Manifest:
    check_tensor_count(max(len(message.tensors), len(message.adapter.module_scales)))
    return Manifest(
        policy_version=message.policy_version if message.HasField("policy_version") else None,
        tensors=tuple(map(spec_from_message, message.tensors)),
        partial=message.partial,
        in_flight=in_flight_from_message(message.in_flight),
        adapter=_adapter_from_message(message),
        update_id=message.update_id,
        checkpoint=message.checkpoint,
        senders=message.senders or 1,
    )


def update_to_message(update: WeightUpdate) -> pb.StreamWeightsResponse:
    return pb.StreamWeightsResponse(**asdict(update))


def update_from_message(message: pb.StreamWeightsResponse) -> WeightUpdate:
    return WeightUpdate(**{f.name: getattr(message, f.name) for f in fields(WeightUpdate)})


def served_weights_to_messages(weights: ServedWeights) -> Iterator[pb.DescribeWeightsResponse]:
    everything = weights.tensors + weights.checkpoint_tensors
    for span in spans(64 * len(tensor.names + tensor.part_of) for tensor in everything):
        message = pb.DescribeWeightsResponse(
            obsolete_patterns=weights.obsolete_patterns if span.start == 0 else (),
            adapter=_adapter_to_message(weights.adapter) if span.start == 0 else None,
            slice_digests=weights.slice_digests if span.start == 0 else (),
            policy_version=weights.policy_version,
        )
        for tensor in everything[span]:
            (message.checkpoint_tensors if tensor.part_of else message.tensors).add(
                names=tensor.names,
                dtype=dtype_to_message(tensor.dtype),
                shape=tensor.shape,
                digest=tensor.digest,
                part_of=tensor.part_of,
                outside_language_model=tensor.outside_language_model,
            )
        yield message


def served_weights_from_messages(messages: Sequence[pb.DescribeWeightsResponse]) -> ServedWeights:
    return ServedWeights(
        tensors=tuple(_served_tensor(t) for m in messages for t in m.tensors),
        checkpoint_tensors=tuple(_served_tensor(t) for m in messages for t in m.checkpoint_tensors),
        obsolete_patterns=tuple(p for message in messages for p in message.obsolete_patterns),
        policy_version=messages[0].policy_version,
        adapter=_adapter_from_message(messages[0]),
        slice_digests=tuple(d for message in messages for d in message.slice_digests),
    )


def _served_tensor(message: pb.ServedTensor) -> ServedTensor:
    return ServedTensor(
        tuple(message.names[:]),
        dtype_from_message(message.dtype),
        tuple(message.shape[:]),
        message.digest,
        tuple(message.part_of[:]),
        message.outside_language_model,
    )


def _adapter_to_message(adapter: AdapterSpec | None) -> pb.AdapterSpec | None:
    if adapter is None:
        return None
    return pb.AdapterSpec(
        name=adapter.name, scale=adapter.scale, module_scales=adapter.module_scales
    )


def _adapter_from_message(
    holder: pb.WeightManifest | pb.DescribeWeightsResponse,
) -> AdapterSpec | None:
    if not holder.HasField("adapter"):
        return None
    adapter = holder.adapter
    return AdapterSpec(adapter.name, adapter.scale, dict(adapter.module_scales))
