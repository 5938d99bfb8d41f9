"""A sender that is killed, frozen or cut off, on each of the paths that an update can take."""

import asyncio
import contextlib
import itertools
import random
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from rollout_client import ConflictError, RolloutClient, UnavailableError
from rollout_grpc.server.grpc import weights as weight_methods
from tests.soak import plan
from tests.soak.sender import running_sender, send_small_batches
from tests.support.models import tiny_model
from tests.support.relay import Relay
from tests.support.servers import wait_until
from tests.support.weights import holds, rings_of, snapshot, wait_for_turn, weights_server

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/shm and signals")
paths = pytest.mark.parametrize("path", plan.PATHS)


def served_version(client, path):
    return plan.verify(client)[plan.ADAPTER if path == "adapter" else ""]


@pytest.fixture(autouse=True)
def _restore(client, model):
    client.push_weights(model, policy_version=0)
    yield
    for adapter in client.list_adapters():
        client.unload_adapter(adapter.name)
    client.push_weights(model, policy_version=0)


@contextlib.contextmanager
def relayed(address):
    with contextlib.closing(Relay(address)) as relay, RolloutClient(relay.address) as client:
        yield relay, client


@paths
@pytest.mark.parametrize("after_message", [2, -1], ids=["midway", "at the commit"])
def test_a_killed_sender_leaves_whole_weights_and_no_memory(server, client, path, after_message):
    sender = plan.PATHS.index(path)
    old = plan.first_version(sender)
    with running_sender(server.address, sender, "--after-message", after_message) as process:
        assert process.wait(60) == -signal.SIGKILL
    wait_for_turn(client)
    assert served_version(client, path) in ({old} if after_message > 0 else {old, old + 1})
    wait_until(lambda: not rings_of(server.process))
    plan.push(client, old + 2)
    assert served_version(client, path) == old + 2


@paths
def test_a_sender_that_is_cut_off_at_any_byte_knows_what_is_served(
    server, client, path, monkeypatch
):
    send_small_batches(monkeypatch.setattr)
    versions = itertools.count(plan.first_version(plan.PATHS.index(path)))
    generator, failures = random.Random(0), 0
    with relayed(server.address) as (relay, sender):
        for _ in range(2):
            before = relay.passed
            served = plan.push(sender, next(versions)).policy_version
        size = relay.passed - before
        for budget in [size // 2, *generator.choices(range(size), k=3), size - 30]:
            relay.budget = budget
            try:
                served = plan.push(sender, next(versions)).policy_version
            except UnavailableError:
                failures += 1
            relay.budget = float("inf")
            wait_for_turn(client)
            assert served_version(client, path) == served
            served = plan.push(sender, next(versions)).policy_version
    assert failures
    wait_until(lambda: not rings_of(server.process))


class SkippingLoop(asyncio.SelectorEventLoop):
    """Its timeouts run out when the test says so."""

    skipped = 0

    def time(self):
        return super().time() + self.skipped

    def skip(self, seconds):
        self.skipped += seconds
        self.call_soon_threadsafe(lambda: None)


@paths
def test_a_frozen_sender_loses_its_turn(path, monkeypatch, caplog):
    def is_given_up():
        loop.skip(weight_methods.STALL_SECONDS)
        return "sender was silent" in caplog.text

    sender = plan.PATHS.index(path)
    old = plan.first_version(sender)
    flags = ["--after-message", 2, "--signal", "SIGSTOP"]
    loop = SkippingLoop()
    monkeypatch.setattr(asyncio.events, "new_event_loop", lambda: loop)
    with (
        weights_server(tiny_model()) as served,
        running_sender(served.address, sender, *flags) as process,
    ):
        wait_until(lambda: psutil.Process(process.pid).status() == psutil.STATUS_STOPPED, 60)
        assert bool(rings_of(process)) == (path in ("shared_memory", "adapter"))
        wait_until(is_given_up)
        wait_for_turn(served.client)
        wait_until(lambda: not rings_of(process))
        if path == "adapter":
            assert served.client.verify_weights(plan.adapter_of(old), adapter=plan.ADAPTER) == old
        else:
            assert served.client.verify_weights(plan.weights_of(old)) == old
        assert plan.push(served.client, old + 2).policy_version == old + 2


def test_a_stalled_sender_that_still_answers_pings_loses_its_turn_and_is_told(monkeypatch):
    def stalling():
        yield from tiny_model(seed=1).named_parameters()
        wait_for_turn(served.client)
        monkeypatch.undo()

    with weights_server(tiny_model()) as served:
        monkeypatch.setattr(weight_methods, "STALL_SECONDS", 0.3)
        with pytest.raises(ConflictError, match=r"silent for 0\.3 s"):
            served.client.push_weights(stalling())
        assert holds(served.model, snapshot(tiny_model()))


@pytest.mark.parametrize("outcome", ["committed", "withdrawn", "unknown"])
def test_a_commit_whose_reply_is_lost_is_resolved_or_can_be_sent_again(outcome):
    new = tiny_model(seed=1)
    with (
        weights_server(tiny_model()) as served,
        contextlib.closing(Relay(served.address)) as relay,
        RolloutClient(relay.address, retries=0 if outcome == "unknown" else 4) as client,
        ThreadPoolExecutor() as threads,
    ):
        served.commits.hold = True
        push = threads.submit(client.push_weights, new, update_id="step 1")
        (commit,) = wait_until(lambda: served.commits.held)
        served.commits.hold, relay.mute = False, True
        if outcome != "withdrawn":
            commit.run()
        relay.close() if outcome == "unknown" else relay.cut()
        if outcome == "committed":
            assert push.result().policy_version == 1
        else:
            said = "was not committed" if outcome == "withdrawn" else "update_id='step 1'"
            with pytest.raises(UnavailableError, match=said):
                push.result()
        assert served.commits.version == (outcome != "withdrawn")
        assert served.client.push_weights(new, update_id="step 1").policy_version == 1
        served.client.push_weights(tiny_model(seed=2))
        assert served.client.push_weights(new, update_id="step 1").policy_version == 1
        assert served.client.verify_weights(tiny_model(seed=2)) == 2


def test_of_two_senders_at_once_one_wins_and_the_other_is_told(server, client):
    told = threading.Event()

    def push(version):
        def pairs():
            yield from plan.weights_of(version).items()
            assert told.wait(30)

        with RolloutClient(server.address) as sender:
            try:
                return sender.push_weights(pairs(), policy_version=version).policy_version
            except ConflictError:
                told.set()

    with ThreadPoolExecutor() as threads:
        (winner,) = filter(None, threads.map(push, [1, 2]))
    assert served_version(client, "tcp") == winner
