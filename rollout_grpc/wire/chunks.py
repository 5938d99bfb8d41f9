"""The messages of `StreamWeights` that hold tensor data.

Protobuf copies a `bytes` field when it is set, serialised, parsed and read. So a batch's `data`
is framed by hand, in protobuf's own encoding, and the library sees only the small rest.
"""

import contextlib
from collections.abc import Sequence

from google.protobuf.message import DecodeError

from rollout_grpc.core.cuda_driver import GpuBytes
from rollout_grpc.core.errors import InvalidRequestError
from rollout_grpc.core.weights import Batch, Chunk
from rollout_grpc.v1 import rollout_pb2 as pb
from rollout_grpc.wire.bulk import check_parts
from rollout_grpc.wire.weights import spec_from_message

# A batch is converted on the event loop, which this bounds to some milliseconds.
MAX_BATCH_ENTRIES = 4096

_LENGTH_DELIMITED = 2
_BATCH_TAG = pb.StreamWeightsRequest.BATCH_FIELD_NUMBER << 3 | _LENGTH_DELIMITED
_DATA_TAG = pb.WeightBatch.DATA_FIELD_NUMBER << 3 | _LENGTH_DELIMITED


def serialize_batch(batch: pb.WeightBatch, data: Sequence[bytes | memoryview]) -> bytes:
    """The request that holds `batch`, with `data` joined as its payload."""
    size = sum(map(len, data))
    data_head = _field_head(_DATA_TAG, size)
    rest = batch.SerializeToString()
    batch_head = _field_head(_BATCH_TAG, len(data_head) + size + len(rest))
    return b"".join([batch_head, data_head, *data, rest])


def parse_request(raw: bytes) -> tuple[pb.StreamWeightsRequest, memoryview | None]:
    """If a batch's `data` can be had without a copy, it comes beside the request, not in it."""
    try:
        batch = _field_span(raw, 0, _BATCH_TAG)
        data = batch and batch.stop == len(raw) and _field_span(raw, batch.start, _DATA_TAG)
        if data:
            request = pb.StreamWeightsRequest()
            request.batch.SetInParent()
            request.batch.MergeFromString(raw[data.stop :])
            if request.batch.WhichOneof("payload") is None:
                return request, memoryview(raw)[data]
        return pb.StreamWeightsRequest.FromString(raw), None
    except DecodeError:
        raise InvalidRequestError("A message is not a valid StreamWeightsRequest.") from None


def parse_bounded_request(
    raw: bytes, most: int
) -> tuple[pb.StreamWeightsRequest, memoryview | None]:
    """Refuses one that has over `most` parts before it is parsed."""
    with contextlib.suppress(DecodeError):  # The parser stops there too, and names the fault.
        check_parts(raw, pb.StreamWeightsRequest.DESCRIPTOR, most)
    return parse_request(raw)


def chunk_from_message(message: pb.WeightChunk) -> Chunk:
    return Chunk(message.tensor, message.offset, memoryview(message.data), _checksum(message))


def batch_from_message(
    message: pb.WeightBatch, payload: memoryview, gpu_slot: GpuBytes | None = None
) -> Batch:
    if (entries := len(message.tensors) + len(message.chunks)) > MAX_BATCH_ENTRIES:
        raise InvalidRequestError(
            f"A batch has {entries:,} tensors and chunks, but may have {MAX_BATCH_ENTRIES:,}. "
            "Split it."
        )
    chunks = []
    end = gpu_end = 0
    for chunk in message.chunks:
        if chunk.on_gpu:
            chunks.append(_gpu_chunk(chunk, gpu_slot, gpu_end))
            gpu_end += chunk.size
            continue
        data = payload[end : end + chunk.size]
        chunks.append(Chunk(chunk.tensor, chunk.offset, data, _checksum(chunk), chunk.delta_span))
        end += chunk.size
    if end > len(payload) or (end < len(payload) and not message.HasField("slot")):
        raise InvalidRequestError(
            f"A batch's chunks have {end:,} bytes in all, but its payload has {len(payload):,}."
        )
    tensors = tuple(map(spec_from_message, message.tensors))
    return Batch(tensors, tuple(chunks), relayed=message.relayed_batches)


def _gpu_chunk(chunk: pb.BatchedChunk, slot: GpuBytes | None, start: int) -> Chunk:
    if slot is None:
        raise InvalidRequestError("A chunk is on_gpu, but its batch names no slot of a GPU buffer.")
    if chunk.delta_span or chunk.HasField("checksum"):
        raise InvalidRequestError("A chunk that is on_gpu may have no checksum and no delta_span.")
    if (end := start + chunk.size) > slot.size:
        raise InvalidRequestError(
            f"A batch's chunks have {end:,} bytes or more on_gpu, but a slot has {slot.size:,}."
        )
    return Chunk(chunk.tensor, chunk.offset, memoryview(b""), on_gpu=slot.part(start, chunk.size))


def _checksum(chunk: pb.WeightChunk | pb.BatchedChunk) -> int | None:
    return chunk.checksum if chunk.HasField("checksum") else None


def _field_head(tag: int, length: int) -> bytes:
    head = bytearray([tag])
    while length >= 0x80:
        head.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*head, length])


def _field_span(raw: bytes, at: int, tag: int) -> slice | None:
    """Where the content lies, if a whole field with this tag starts at `at`."""
    if raw[at : at + 1] != bytes([tag]):
        return None
    length = 0
    for place, byte in enumerate(raw[at + 1 : at + 6]):
        length |= (byte & 0x7F) << 7 * place
        if byte < 0x80:
            start = at + 2 + place
            return slice(start, start + length) if start + length <= len(raw) else None
    return None
