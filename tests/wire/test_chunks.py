import random

import pytest
from google.protobuf.message import DecodeError

from rollout_grpc.core.errors import InvalidRequestError
from rollout_grpc.v1 import rollout_pb2 as pb
from rollout_grpc.wire.chunks import batch_from_message, parse_request, serialize_batch

HEAD = {"tensors": [{"name": "a", "dtype": "D_TYPE_FLOAT32"}], "chunks": [{"size": 3}]}


def parsed(raw):
    request, data = parse_request(raw)
    if data is not None:
        request.batch.data = bytes(data)
    return request


@pytest.mark.parametrize("size", [0, 1, 127, 128, 16_383, 16_384, 1 << 21])
def test_hand_framing_is_protobufs_own_and_is_parsed_in_place(size):
    data = random.Random(size).randbytes(size)
    raw = serialize_batch(pb.WeightBatch(**HEAD), [data[:5], memoryview(data)[5:]])
    request = pb.StreamWeightsRequest(batch=pb.WeightBatch(data=data, **HEAD))
    assert pb.StreamWeightsRequest.FromString(raw) == parsed(raw) == request
    assert parse_request(raw)[1].obj is raw


def test_any_bytes_parse_as_protobuf_would_parse_them():
    generator = random.Random(0)
    good = serialize_batch(pb.WeightBatch(**HEAD), [b"abc"])
    seeds = [good, good + good, serialize_batch(pb.WeightBatch(slot=1), [b"abc"])]
    for _ in range(5000):
        raw = bytearray(generator.choice(seeds))
        raw[generator.randrange(len(raw))] = generator.choice([0, 1, 10, 34, 128, 255])
        raw = bytes(raw[: generator.choice([None, generator.randrange(len(raw))])])
        try:
            expected = pb.StreamWeightsRequest.FromString(raw)
        except DecodeError:
            with pytest.raises(InvalidRequestError):
                parse_request(raw)
        else:
            assert parsed(raw) == expected


@pytest.mark.parametrize("payload", [b"ab", b"abcd"])
def test_a_payload_must_be_as_long_as_its_chunks(payload):
    with pytest.raises(InvalidRequestError, match=f"3 bytes in all.* has {len(payload)}"):
        batch_from_message(pb.WeightBatch(**HEAD), memoryview(payload))
