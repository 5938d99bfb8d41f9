import pytest
from google.protobuf.message import DecodeError
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

from rollout_grpc.core import limits
from rollout_grpc.core.errors import InvalidRequestError
from rollout_grpc.v1 import rollout_pb2 as pb
from rollout_grpc.wire.bulk import check_bulk
from tests.support.properties import seeded

KIND = pb.GenerateRequest.DESCRIPTOR
PADDING = pb.GenerateRequest(images=[bytes(1 << 20)]).SerializeToString()


def test_a_request_at_every_limit_passes():
    request = pb.GenerateRequest(
        prompt_token_ids=[2**32 - 1] * limits.MAX_TOKENS,
        messages=[pb.ChatMessage(role="a", content="b", image_count=1)] * limits.MAX_MESSAGES,
        images=[b"a"] * limits.MAX_IMAGES,
        sampling={"stop": ["a"] * limits.MAX_STOP_STRINGS, "top_k": -1, "top_p": 0.5},
    )
    assert check_bulk(request.SerializeToString(), KIND) is None


@pytest.mark.parametrize(
    ("part", "copies", "field"),
    [
        ({"messages": [{}]}, 1 << 20, "messages"),
        ({"sampling": {"stop": [""] * 1000}}, 1000, "stop"),
        ({"prompt_token_ids": [1] * 100_000}, 250, "prompt_token_ids"),
    ],
)
def test_bytes_that_would_swell_are_refused_unparsed(part, copies, field):
    with pytest.raises(InvalidRequestError, match=f"{field} .*limit"):
        check_bulk(pb.GenerateRequest(**part).SerializeToString() * copies, KIND)


@settings(seeded, max_examples=200)
@given(st.binary(max_size=24))
@example(b"2\x80\x80\x80\x0b")  # A field that claims 23 MB, and has none.
def test_only_bytes_that_are_no_message_are_called_so(tail):
    try:
        check_bulk(PADDING + tail, KIND)
        return
    except DecodeError as error:
        assume("type 3" not in str(error))  # Protobuf skips a group, which no proto3 sender makes.
    with pytest.raises(DecodeError):
        pb.GenerateRequest.FromString(tail)
