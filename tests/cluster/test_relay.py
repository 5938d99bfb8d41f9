"""Updates whose bytes go from replica to replica. `make hosts` cuts real links under them."""

import copy
import logging
import queue
import socket
from contextlib import closing, contextmanager
from dataclasses import replace

import grpc
import pytest

from rollout_client import RolloutClient, Tls
from rollout_client.retries import Attempts
from rollout_client.weights.calls import UpdateCall
from rollout_client.weights.cancellation import Cancellation
from rollout_grpc.core.errors import (
    CorruptUpdateError,
    InvalidRequestError,
    PermissionDeniedError,
    UnavailableError,
)
from rollout_grpc.core.relay import Relay
from rollout_grpc.server import tls
from rollout_grpc.server.access import Access
from rollout_grpc.v1 import rollout_pb2 as pb
from rollout_grpc.v1.rollout_pb2_grpc import RelayServiceStub
from rollout_grpc.wire.relay import RelayWriter
from tests.cluster.fleets import running_fleet
from tests.cluster.parts import assert_all_serve, nudged, wait_until_back, with_lora
from tests.support.certificates import make_certificates
from tests.support.models import save_checkpoint, tiny_model
from tests.support.ranks import push_shards
from tests.support.servers import wait_until

OVER_TCP = {"shared_memory": False, "delta": False}
NORM = pb.TensorSpec(name="model.norm.weight", dtype=pb.D_TYPE_FLOAT32, shape=[48])
ZEROS = pb.WeightBatch(data=bytes(192), tensors=[NORM], chunks=[pb.BatchedChunk(size=192)])


@pytest.fixture(scope="module")
def large():
    """Each is more batches than may be under way at once."""
    return [tiny_model(seed=seed, intermediate_size=26_000) for seed in range(2)]


@pytest.fixture(scope="module")
def fleet(large, tmp_path_factory):
    with running_fleet(save_checkpoint(large[0], tmp_path_factory.mktemp("large")), 3) as rig:
        yield rig


@pytest.fixture
def rig(fleet):
    for actor in fleet.actors:
        actor.heard.clear()
    return fleet


def went_through_router(rig):
    return any("write" in actor.heard for actor in rig.actors)


def restarts(rig):
    return sum(replica.restarts for replica in rig.client.info().replicas)


def assert_all_hold(rig, model, version):
    assert_all_serve(rig.client, model, version)
    held = {rig.run(actor.backend.weights.describe(digests=True)) for actor in rig.actors}
    assert len(held) == 1


def tensors_with(model, action):
    for name, tensor in model.named_parameters():
        if name == "model.layers.1.mlp.up_proj.weight":
            action()
        yield name, tensor


@contextmanager
def open_update(client, **wanted):
    """Yields the call of a partial update, and its relay."""
    connection, manifest = client._connection, pb.WeightManifest(partial=True, update_id="raw")
    attempts = Attempts(connection, None, "")
    with closing(UpdateCall.open(connection, manifest, attempts, Cancellation())) as call:
        request = pb.OpenRelayRequest(update_id="raw", **wanted)
        reply = connection.stub.OpenRelay(request, 30, connection.metadata)
        yield call, Relay(tuple(reply.addresses), reply.ticket, reply.certificate, reply.window)


def serialised(batch):
    return pb.StreamWeightsRequest(batch=batch).SerializeToString()


def status_of_call(address, ticket, *batches):
    requests = queue.SimpleQueue()
    for batch in batches:
        requests.put(pb.RelayWeightsRequest(batch=batch))
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        headers = [("authorization", f"Bearer {ticket}")]
        with pytest.raises(grpc.RpcError) as failure:
            list(RelayServiceStub(channel).RelayWeights(iter(requests.get, None), 30, headers))
        requests.put(None)
    return failure.value.code()


def test_whole_updates_and_deltas_pass_the_router_by(rig, large):
    options = {"shared_memory": False, "delta": True}
    whole = rig.client.push_weights(large[1], update_id="once", **options)
    assert_all_hold(rig, large[1], whole.policy_version)
    assert rig.client.push_weights(large[1], update_id="once", **options) == whole
    with pytest.raises(InvalidRequestError, match="had other tensors"):
        rig.client.push_weights({NORM.name: large[1].model.norm.weight}, update_id="once")

    rig.client.push_weights(large[1], **options)
    delta = rig.client.push_weights(stepped := nudged(large[1]), **options)
    assert delta.bytes_received < whole.bytes_received / 5
    assert_all_hold(rig, stepped, delta.policy_version)
    assert not went_through_router(rig)


def test_each_rank_relays_its_own_shard(rig, large, two_ranks):
    tensors = dict(large[0].named_parameters())
    first, second = two_ranks.run(push_shards, rig.address, tensors, **OVER_TCP)
    assert first == second
    assert_all_hold(rig, large[0], first.policy_version)
    assert not went_through_router(rig)


def test_the_router_takes_adapters_and_what_it_can_share_with_all_replicas(rig, large):
    version = rig.client.push_weights(large[0]).policy_version
    adapted = with_lora(large[0], ["q_proj"])
    rig.client.push_weights(adapted, adapter="tuned", shared_memory=False)
    assert not any("open_relay" in actor.heard for actor in rig.actors)
    assert_all_serve(rig.client, large[0], version)
    assert_all_serve(rig.client, adapted, 1, adapter="tuned")


def test_a_replica_on_another_machine_is_worth_a_relay(rig, large, monkeypatch):
    link = rig.backend._fleet.ready[1]
    monkeypatch.setattr(link, "handshake", replace(link.handshake, host="another"))
    assert not rig.client.push_weights(large[1], delta=False).shared_memory
    assert not went_through_router(rig)
    assert rig.client.push_weights(large[1], shared_memory=True).shared_memory


@pytest.mark.parametrize("position", [0, 2])
def test_a_sender_falls_back_on_the_router(rig, large, position, monkeypatch, caplog):
    with socket.socket() as closed, RolloutClient(rig.address, timeout=30) as client:
        closed.bind(("127.0.0.1", 0))

        async def listen(_):
            return f"127.0.0.1:{closed.getsockname()[1]}"

        monkeypatch.setattr(rig.actors[position].port, "listen", listen)
        before = restarts(rig)
        for model in large:
            version = client.push_weights(model, **OVER_TCP).policy_version
    warnings = [r.message for r in caplog.records if r.levelno == logging.WARNING]
    assert ["go through the server" in warning for warning in warnings] == [True]
    assert_all_hold(rig, large[1], version)
    assert (went_through_router(rig), restarts(rig)) == (True, before)


@pytest.mark.parametrize("positions", [[0], [1, 2]], ids=str)
def test_lost_replicas_are_passed_over_and_catch_up(rig, large, positions):
    """The router still hears from them, so only its count of their batches keeps them out."""
    model, before = large[len(positions) % 2], restarts(rig)

    def cut():
        for position in positions:
            rig.run(rig.actors[position].port.close())

    version = rig.client.push_weights(tensors_with(model, cut), **OVER_TCP).policy_version
    wait_until_back(rig.client, before + len(positions), seconds=60)
    assert_all_hold(rig, model, version)


def test_a_bad_or_abandoned_update_changes_no_replica(rig, large):
    version, before = rig.client.push_weights(large[0], **OVER_TCP).policy_version, restarts(rig)
    broken = copy.deepcopy(large[1])
    broken.model.layers[1].mlp.up_proj.weight.data[-1, -1] = float("nan")
    with pytest.raises(InvalidRequestError, match=r"layers\.1\.mlp\.up_proj"):
        rig.client.push_weights(broken, **OVER_TCP)
    with pytest.raises(ZeroDivisionError):
        rig.client.push_weights(tensors_with(large[1], lambda: 1 / 0), **OVER_TCP)

    def end_all():
        for actor in rig.actors:
            rig.run(actor.port.close())
            actor.port._servers.clear()

    with pytest.raises(UnavailableError, match="not committed"):
        rig.client.push_weights(tensors_with(large[1], end_all), **OVER_TCP)
    assert_all_hold(rig, large[0], version)
    assert (went_through_router(rig), restarts(rig)) == (False, before)


@pytest.mark.parametrize(
    ("on_the_call", "error", "text"),
    [
        ([], CorruptUpdateError, "just the 0 batches"),
        ([pb.WeightBatch(relayed_batches=2)], CorruptUpdateError, "just the 2 batches"),
        ([ZEROS, pb.WeightBatch(relayed_batches=1)], InvalidRequestError, "all of its batches"),
    ],
)
def test_a_commit_needs_the_senders_own_count(rig, on_the_call, error, text):
    before = rig.client.info().policy_version, restarts(rig)

    def finish(call):
        for batch in on_the_call:
            call.send(serialised(batch))
        call.commit()

    with open_update(rig.client) as (call, relay):
        with closing(RelayWriter(relay, 0, 0, lambda: None)) as writer:
            writer.send(serialised(ZEROS))
            wait_until(lambda: writer.confirmed)
        with pytest.raises(error, match=text):
            finish(call)
    assert (rig.client.info().policy_version, restarts(rig)) == before


def test_a_port_admits_only_the_open_updates_ticket(rig):
    code = grpc.StatusCode
    with open_update(rig.client) as (_, relay):
        address = relay.addresses[0]
        assert status_of_call(address, "") is code.UNAUTHENTICATED
        assert status_of_call(address, relay.ticket[:-1]) is code.UNAUTHENTICATED
        in_a_slot = pb.WeightBatch(slot=0)
        assert status_of_call(address, relay.ticket, in_a_slot) is code.INVALID_ARGUMENT
    with open_update(rig.client):
        assert status_of_call(address, relay.ticket) is code.UNAUTHENTICATED


def test_tokens_and_tls_cover_the_relay(folder, models, tmp_path):
    files = make_certificates(tmp_path)
    guards = Access("read", "write"), tls.Tls(files.server, files.server_key, files.ca)
    trust = Tls(ca=files.ca, certificate=files.client, key=files.client_key)
    with running_fleet(folder, guards=guards, token="write", tls=trust) as rig:
        rig.client.push_weights(models[1], **OVER_TCP)
        assert_all_serve(rig.client, models[1], 1)
        assert not went_through_router(rig)
        with (
            open_update(rig.client, want_tls=False) as (_, relay),
            RolloutClient(rig.address, token="read", tls=trust) as reader,
        ):
            for address in relay.addresses:
                assert status_of_call(address, relay.ticket) is grpc.StatusCode.UNAVAILABLE
            connection = reader._connection
            with pytest.raises(grpc.RpcError) as failure:
                connection.stub.OpenRelay(
                    pb.OpenRelayRequest(update_id="raw"), 30, connection.metadata
                )
            assert isinstance(connection.error(failure.value), PermissionDeniedError)
