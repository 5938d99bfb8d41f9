"""Real server processes that fail, or are told to stop."""

import re
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from rollout_client import RolloutClient, ServerError, UnavailableError, connection
from rollout_grpc.wire.channel_options import CHANNEL_OPTIONS
from tests.support import faulty
from tests.support.models import oracle_logprobs
from tests.support.probes import is_healthy, open_channel, wait_for_load
from tests.support.servers import running_server, wait_until

PROMPT = [5, 6, 7]
NEVER = 2**60


@pytest.fixture
def pool():
    with ThreadPoolExecutor(8) as pool:
        yield pool


def connect(server):
    return RolloutClient(server.address, timeout=60, retries=0)


def test_a_failed_step_costs_only_the_requests_that_cause_it(model_folder, model, pool):
    with faulty.faulty_server(model_folder) as server, connect(server) as client:
        client.pause()
        prompts = [PROMPT, [faulty.RAISES, 1], [8, 9], [faulty.EXHAUSTS_MEMORY, 1], PROMPT]
        calls = [pool.submit(client.generate, p, max_tokens=8, ignore_eos=True) for p in prompts]
        wait_for_load(client, 5)
        client.resume()
        for call, reason in ((calls[1], "a fault on cue"), (calls[3], "allocate")):
            with pytest.raises(ServerError, match=reason):
                call.result()
        for prompt, call in list(zip(prompts, calls, strict=True))[::2]:
            (sample,) = call.result()
            right = oracle_logprobs(model, prompt, sample.token_ids)
            assert (len(right), sample.logprobs) == (8, pytest.approx(right, abs=2e-4))
        assert client.info().kv_cache_tokens_used == 0
        assert is_healthy(server.address)


@pytest.mark.parametrize("cue", [faulty.KILLS_THE_ENGINE, faulty.LOSES_THE_GPU])
def test_a_dead_engine_fails_every_call_and_health_and_the_process(model_folder, pool, cue):
    with (
        faulty.faulty_server(model_folder) as server,
        connect(server) as client,
        open_channel(server.address) as channel,
    ):
        health = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest(), 60)
        assert next(health).status == health_pb2.HealthCheckResponse.SERVING
        bystander = pool.submit(client.generate, PROMPT, min_policy_version=NEVER)
        wait_for_load(client, 1)
        for call in (pool.submit(client.generate, [cue]), bystander):
            with pytest.raises(ServerError, match=r"engine has failed.* on cue"):
                call.result()
        assert next(health).status == health_pb2.HealthCheckResponse.NOT_SERVING
        assert server.process.wait(60) == 1
        assert server.output.splitlines()[-1].startswith("error: The engine has failed")


def test_a_pause_ends_when_its_lease_runs_out(client):
    client.pause(lease_seconds=0.2)
    assert len(client.generate(PROMPT, max_tokens=2, ignore_eos=True)[0].token_ids) == 2
    assert not client.info().paused


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGSTOP")
def test_pings_find_a_frozen_server(model_folder, pool, monkeypatch):
    timers = {name: ms // 40 for name, ms in CHANNEL_OPTIONS if re.search("alive|ping_time", name)}
    monkeypatch.setattr(connection, "CHANNEL_OPTIONS", [*(dict(CHANNEL_OPTIONS) | timers).items()])
    with (
        running_server(model_folder) as server,
        RolloutClient(server.address, timeout=20, retries=0) as client,
    ):
        call = pool.submit(client.generate, PROMPT, min_policy_version=NEVER)
        wait_for_load(client, 1)
        server.process.send_signal(signal.SIGSTOP)
        try:
            assert isinstance(call.exception(), UnavailableError)
        finally:
            server.process.kill()


def test_sigterm_lets_open_calls_finish_and_refuses_new_ones(model_folder, pool):
    with running_server(model_folder, "--grace-seconds", 600) as server, connect(server) as client:
        client.pause()
        call = pool.submit(client.generate, PROMPT, max_tokens=50, ignore_eos=True)
        wait_for_load(client, 1)
        server.process.terminate()
        wait_until(lambda: not is_healthy(server.address))
        with pytest.raises(UnavailableError, match="stopping"):
            client.generate(PROMPT)
        client.resume()
        assert len(call.result()[0].token_ids) == 50
        assert server.process.wait(60) == 0
        assert "Traceback" not in server.output


@pytest.mark.parametrize(("grace", "status"), [(0.2, 0), (600, 128 + signal.SIGINT)])
def test_a_call_that_never_ends_is_cut_by_the_grace_or_a_second_signal(
    model_folder, pool, grace, status
):
    with (
        running_server(model_folder, "--grace-seconds", grace) as server,
        connect(server) as client,
    ):
        call = pool.submit(client.generate, PROMPT, min_policy_version=NEVER)
        wait_for_load(client, 1)
        server.process.terminate()
        server.wait_for("^Stopping")
        if status:
            server.process.send_signal(signal.SIGINT)
        assert server.process.wait(60) == status
        assert isinstance(call.exception(), UnavailableError)
