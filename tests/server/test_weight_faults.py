"""Updates between real processes, one of which may die or freeze."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest

from rollout_client import DeadlineExceededError, RolloutClient, UnavailableError
from rollout_client.connection import Connection
from rollout_client.retries import Attempts
from rollout_client.weights.calls import UpdateCall
from rollout_client.weights.cancellation import Cancellation
from rollout_grpc.v1 import rollout_pb2 as pb
from tests.support.models import tiny_model
from tests.support.servers import running_server
from tests.support.weights import assert_serves

# Sends a large tensor's first bytes, says so once it has the turn, and never goes on.
STUCK_SENDER = """
import sys, threading, grpc
from rollout_grpc.v1 import rollout_pb2 as pb, rollout_pb2_grpc as stubs

def parts():
    spec = {"name": "lm_head.weight", "dtype": "D_TYPE_FLOAT32", "shape": [300, 48]}
    yield pb.StreamWeightsRequest(manifest={"tensors": [spec], "policy_version": 9})
    yield pb.StreamWeightsRequest(chunk={"data": bytes(20_000)})
    threading.Event().wait()

channel = grpc.insecure_channel(sys.argv[1], [("grpc.enable_http_proxy", 0)])
call = stubs.RolloutServiceStub(channel).StreamWeights.future(parts())
print(len(call.initial_metadata()), flush=True)
sys.stdin.read()
"""


@pytest.fixture(autouse=True)
def _restore(client, model):
    yield
    client.push_weights(model, policy_version=0)


def test_the_old_weights_are_served_until_the_commit(client, model):
    new = tiny_model(seed=1)

    def pairs():
        for pair in new.named_parameters():
            yield pair
            assert_serves(client, model)

    client.push_weights(pairs())
    assert_serves(client, new)


def test_a_killed_trainer_changes_nothing_and_its_successor_syncs(server, client, model):
    command = [sys.executable, "-c", STUCK_SENDER, server.address]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as trainer:
        assert int(trainer.stdout.readline())
        assert_serves(client, model)
        trainer.kill()
    assert_serves(client, model)
    assert client.push_weights(tiny_model(seed=1), policy_version=1).policy_version == 1
    assert_serves(client, tiny_model(seed=1))


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGSTOP")
def test_a_push_to_a_frozen_or_killed_server_ends_with_its_address_and_phase(model, model_folder):
    def pairs(process, fault):
        for index, pair in enumerate(tiny_model(seed=1).named_parameters()):
            if index == 2:
                process.send_signal(fault)
            yield pair

    with running_server(model_folder) as server, RolloutClient(server.address) as client:
        named = f"{server.address} .* while .* new weights"
        for shared_memory in (None, False):
            try:
                with pytest.raises(DeadlineExceededError, match=named):
                    client.push_weights(
                        pairs(server.process, signal.SIGSTOP),
                        shared_memory=shared_memory,
                        timeout=1,
                    )
            finally:
                server.process.send_signal(signal.SIGCONT)
            client.push_weights(model)
        with pytest.raises(UnavailableError, match=named):
            client.push_weights(pairs(server.process, signal.SIGKILL))


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/shm")
def test_the_ring_of_a_killed_server_is_removed_by_the_next_update(client, model, model_folder):
    manifest = pb.WeightManifest(want_shared_memory=True)
    with running_server(model_folder) as doomed:
        connection = Connection(doomed.address)
        call = UpdateCall.open(connection, manifest, Attempts(connection, 20, ""), Cancellation())
        ring = Path("/dev/shm", call.ring_name)
        client.push_weights(model)
        assert ring.is_file(), "A ring that is in use stays."
        doomed.process.kill()
        doomed.process.wait()
        connection.close()
    client.push_weights(model)
    assert not ring.exists()
