"""The server as a stranger's client meets it: generated stubs, and gRPC's default limits."""

import asyncio
import gc
import itertools
import socket

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from rollout_grpc.core.errors import InvalidRequestError, StartupError
from rollout_grpc.core.generation import FinishReason, Sample, TopLogprobs
from rollout_grpc.core.scoring import ScoredPosition, Scores
from rollout_grpc.server.endpoint import Endpoint
from rollout_grpc.server.grpc.dispatch import SERVICE
from rollout_grpc.v1 import rollout_pb2 as pb
from rollout_grpc.v1.rollout_pb2_grpc import RolloutServiceStub
from tests.support.probes import open_channel
from tests.support.servers import wait_until

REQUEST = pb.GenerateRequest(prompt="a")
Health = health_pb2.HealthCheckResponse


@pytest.fixture
def stub(scripted):
    with open_channel(scripted.address) as channel:
        yield RolloutServiceStub(channel)


def failure(stub):
    with pytest.raises(grpc.RpcError) as caught:
        list(stub.Generate(REQUEST, timeout=20))
    return caught.value.code(), caught.value.details()


def test_health_follows_the_load(idle_scripted):
    with open_channel(idle_scripted.start(loaded=False).address) as channel:

        def health():
            check = health_pb2_grpc.HealthStub(channel).Check
            requests = (health_pb2.HealthCheckRequest(service=s) for s in ("", SERVICE.full_name))
            return {check(request, timeout=20).status for request in requests}

        assert health() == {Health.NOT_SERVING}
        assert failure(RolloutServiceStub(channel))[0] is grpc.StatusCode.UNAVAILABLE
        idle_scripted.finish_loading()
        assert health() == {Health.SERVING}


def test_replies_of_any_size_pass_the_default_limit(scripted, stub):
    top = TopLogprobs(tuple(range(50_000)), (-1.0,) * 50_000)
    text = "🙂" * 1_100_000
    sample = Sample(
        token_ids=(1,) * 20, top_logprobs=(top,) * 20, text=text, finish_reason=FinishReason.STOP
    )
    scripted.backend.script = [[sample], [Scores((ScoredPosition(-1.0, 1, top),) * 20, 7)]]

    pieces = list(stub.Generate(REQUEST, timeout=60))
    assert sum(len(top.token_ids) for piece in pieces for top in piece.top_logprobs) == 1_000_000
    assert "".join(piece.text for piece in pieces) == text
    pieces = list(stub.ScoreTopK(pb.ScoreTopKRequest(token_ids=[1, 2]), timeout=60))
    assert sum(len(p.top.logprobs) for piece in pieces for p in piece.positions) == 1_000_000
    assert {piece.policy_version for piece in pieces} == {7}


def test_a_huge_reason_keeps_its_status(scripted, stub):
    scripted.backend.script = [[InvalidRequestError("語" * 20_000)] for _ in range(20)]
    assert {failure(stub)[0] for _ in range(20)} == {grpc.StatusCode.INVALID_ARGUMENT}


def test_bytes_that_are_no_request_are_the_callers_fault(scripted):
    not_utf8 = REQUEST.SerializeToString().replace(b"a", b"\xff")
    with open_channel(scripted.address) as channel, pytest.raises(grpc.RpcError) as caught:
        list(channel.unary_stream(f"/{SERVICE.full_name}/Generate")(not_utf8, timeout=20))
    assert caught.value.code() is grpc.StatusCode.INVALID_ARGUMENT
    assert scripted.errors == {"INVALID_ARGUMENT": 1}


def test_a_request_that_would_swell_is_refused_before_it_is_parsed(scripted):
    swelling = pb.GenerateRequest(messages=[{}]).SerializeToString() * (1 << 20)
    with open_channel(scripted.address) as channel, pytest.raises(grpc.RpcError, match="or more"):
        list(channel.unary_stream(f"/{SERVICE.full_name}/Generate")(swelling, timeout=20))


def test_a_bug_is_logged_and_reported(scripted, stub, caplog):
    scripted.backend.script = [[KeyError("slot")]]
    assert failure(stub) == (grpc.StatusCode.INTERNAL, "Generate failed with KeyError: 'slot'")
    assert "KeyError" in caplog.text


def test_a_leaked_cancellation_still_ends_the_call(scripted, stub):
    scripted.backend.script = [[asyncio.CancelledError()]]
    assert failure(stub)[0] is grpc.StatusCode.UNAVAILABLE


def test_a_cancel_during_a_write_stops_the_backend_without_the_collector(scripted, stub, caplog):
    scripted.backend.script = [itertools.repeat(Sample(text="a" * 30_000))]
    gc.disable()
    try:
        call = stub.Generate(REQUEST, timeout=20)
        next(call)
        call.cancel()
        wait_until(lambda: scripted.backend.open_calls == 0)
    finally:
        gc.enable()
    assert not [record for record in caplog.records if record.name.startswith("rollout_grpc")]


def test_a_name_is_refused_if_any_of_its_addresses_is_taken(scripted):
    with pytest.raises(StartupError, match=f"localhost:{scripted.endpoint.port}.*in use"):
        Endpoint("localhost", scripted.endpoint.port).check_free()


def test_a_socket_path_is_taken_only_from_a_dead_server(idle_scripted, tmp_path_factory):
    folder = tmp_path_factory.mktemp("s")
    (folder / "file").write_text("kept")
    with socket.socket(socket.AF_UNIX) as dead:
        dead.bind(str(folder / "s"))
    idle_scripted.start(f"unix:{folder}/s")
    for name, reason in (("s", "in use"), ("file", "not a socket"), ("no/s", "No such file")):
        with pytest.raises(StartupError, match=reason):
            Endpoint.parse(f"unix:{folder}/{name}", 0).check_free()
    assert (folder / "file").read_text() == "kept"


def test_only_loopback_counts_as_local():
    assert Endpoint("127.0.0.1", 1).is_local
    assert not Endpoint("0.0.0.0", 1).is_local
