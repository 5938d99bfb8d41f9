"""`StreamWeights` as a client made from the proto alone would call it."""

import grpc
import pytest

from rollout_grpc.core.weights import MAX_TENSORS
from rollout_grpc.v1 import rollout_pb2 as pb
from rollout_grpc.v1.rollout_pb2_grpc import RolloutServiceStub
from rollout_grpc.wire.channel_options import CHANNEL_OPTIONS
from tests.support.models import tiny_model
from tests.support.weights import weights_server

Request = pb.StreamWeightsRequest
NORM = {"name": "model.norm.weight", "dtype": "D_TYPE_FLOAT32", "shape": [48]}
MANIFEST = Request(manifest={"tensors": [NORM], "partial": True})
CHUNK = Request(chunk={"data": bytes(192)})
COMMIT = Request(commit={})
INVALID, LOSS = grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.DATA_LOSS


@pytest.fixture(scope="module")
def served():
    with (
        weights_server(tiny_model()) as served,
        grpc.insecure_channel(served.address, CHANNEL_OPTIONS) as channel,
    ):
        served.send = lambda parts: RolloutServiceStub(channel).StreamWeights(iter(parts), 20)
        yield served


@pytest.mark.parametrize(
    ("parts", "code", "reason"),
    [
        ([], INVALID, "begin with a manifest"),
        ([CHUNK], INVALID, "begin with a manifest"),
        ([Request(manifest={}), COMMIT], INVALID, "no tensors"),
        ([MANIFEST, MANIFEST], INVALID, "second manifest"),
        ([MANIFEST, Request()], INVALID, "empty message"),
        ([MANIFEST, CHUNK], LOSS, "without a commit"),
        ([MANIFEST, COMMIT], LOSS, "0 of the 192 bytes"),
        ([MANIFEST, Request(chunk={"data": bytes(192), "checksum": 0})], LOSS, "checksum"),
        ([MANIFEST, Request(batch={"slot": 0})], INVALID, "no shared memory"),
        ([MANIFEST, Request(batch={"chunks": [{}] * 5000})], INVALID, "may have 4,096"),
        ([Request(manifest={"tensors": [NORM | {"shape": [1] * 17}]})], INVALID, "17 dimensions"),
        ([Request(manifest={"tensors": [NORM | {"name": "a" * 1025}]})], INVALID, "may have 1,024"),
        ([Request(manifest={"update_id": "a" * 257})], INVALID, "may have 256"),
        ([Request(manifest={"adapter": {}})], INVALID, "not empty"),
        ([Request(manifest={"in_flight": 9})], INVALID, "in_flight is 9"),
        ([Request(manifest={"tensors": [{"name": "a\n"}]})], INVALID, "'a\\n': dtype is 0"),
        (
            [Request(manifest={"tensors": [NORM | {"name": f"é{i}" * 99} for i in range(5000)]})],
            INVALID,
            "no tensor for 5,000 of the names",
        ),
    ],
)
def test_a_bad_stream_gets_its_status_and_changes_nothing(served, parts, code, reason):
    version = served.commits.version
    with pytest.raises(grpc.RpcError) as error:
        served.send(parts)
    assert error.value.code() == code
    assert reason in error.value.details()
    assert served.commits.version == version


def test_a_manifest_of_too_many_entries_is_refused_before_they_are_read(served):
    manifest = pb.WeightManifest.FromString(b"\x12\x00" * (MAX_TENSORS + 1))
    with pytest.raises(grpc.RpcError, match=r"tensors .* 524,289 or more .* is 524,288"):
        served.send([Request(manifest=manifest)])
    batch = pb.WeightBatch.FromString(b"\x22\x00" * (1 << 20))
    with pytest.raises(grpc.RpcError, match=r"chunks .* 4,097 or more .* is 4,096"):
        served.send([MANIFEST, Request(batch=batch)])


def test_the_last_256_commits_are_remembered(served):
    def send(update_id):
        manifest = {"tensors": [NORM], "partial": True, "update_id": str(update_id)}
        return served.send([Request(manifest=manifest), CHUNK, COMMIT]).policy_version

    first, second, *_, last = map(send, range(257))
    assert (second, send(1)) == (first + 1, first + 1)
    assert send(0) == last + 1


def test_plain_chunks_and_batches_mix(served):
    batch = Request(batch={"data": bytes(91), "chunks": [{"offset": 101, "size": 91}]})
    reply = served.send([MANIFEST, Request(chunk={"data": bytes(101)}), batch, COMMIT])
    assert (reply.policy_version, reply.bytes_received) == (served.commits.version, 192)
    assert not served.model.model.norm.weight.any()
