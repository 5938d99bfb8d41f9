"""Opening, closing and losing episodes, their limits, and what their keys allow."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from rollout_client import (
    AsyncRolloutClient,
    InvalidRequestError,
    OverloadedError,
    PreconditionError,
    RolloutClient,
    UnauthenticatedError,
)
from rollout_grpc.episodes import episode, store
from tests.episodes.parts import Agent, Rig, assert_exact, running_rig, user
from tests.support.http import http_client
from tests.support.relay import Relay
from tests.support.servers import running_server, wait_until


def test_a_close_can_be_repeated_and_ends_the_calls(rig):
    agent = rig.agent(max_tokens=3)
    agent.say("a")
    record = agent.close()
    assert agent.refusal() == (400, episode.CLOSED)
    assert agent.close() == record


def test_a_close_whose_reply_is_lost_is_made_again(rig):
    agent = rig.agent(max_tokens=3)
    agent.say("a")
    relay = Relay(rig.address)
    with RolloutClient(relay.address, timeout=60) as client, ThreadPoolExecutor() as pool:
        client.info()
        relay.mute = True
        closing = pool.submit(client.close_episode, agent.episode.id)
        wait_until(lambda: episode.CLOSED in agent.post([]).text)
        relay.cut()
        assert len(closing.result().rows) == 1
        assert closing.result() == agent.close()
    relay.close()


def test_a_close_does_not_wait_for_a_call_and_counts_it(rig):
    agent = rig.agent(min_policy_version=10**6)
    with ThreadPoolExecutor() as pool:
        call = pool.submit(agent.refusal, n=2)
        wait_until(lambda: rig.client.info().waiting_sequences == 2)
        record = agent.close()
        assert call.result() == (400, episode.CLOSED)
    assert (record.rows, record.unfinished_samples) == ((), 2)


def test_a_failed_call_is_in_the_record_and_the_episode_goes_on(rig):
    agent = rig.agent(max_tokens=2)
    agent.say("a")
    for _ in range(2):
        assert agent.post([*agent.messages, user("x" * 4096)]).status_code == 400
    _, refusal = agent.refusal(temperature="hot")
    agent.say("b")
    record = agent.close()
    assert ([len(row.turns) for row in record.rows], record.unfinished_samples) == ([2], 2)
    assert "the context holds 4096" in record.errors[0]
    assert record.errors[1:] == (refusal,)


def test_an_idle_episode_is_lost_with_an_error(rig):
    agent = rig.agent(idle_seconds=0.01)
    wait_until(lambda: "is lost" in agent.post([]).text)
    assert agent.refusal()[0] == 400
    with pytest.raises(PreconditionError, match=r"is lost\. It had no call for its idle_seconds"):
        agent.close()


def test_a_call_that_waits_keeps_its_episode(rig, monkeypatch):
    agent, timers = rig.agent(min_policy_version=10**6), []
    wait = episode.OpenEpisode._wait_for_calls
    monkeypatch.setattr(episode.OpenEpisode, "_wait_for_calls", lambda e: timers.append(wait(e)))
    with ThreadPoolExecutor() as pool:
        call = pool.submit(agent.post, [user("a")])
        wait_until(lambda: rig.client.info().waiting_sequences == 1)
        assert not timers
        rig.client.abort_all()
        call.result()
    wait_until(lambda: timers)
    assert agent.close().unfinished_samples == 1


def test_an_episode_of_a_server_that_has_restarted_is_lost(rig, folder):
    with running_rig(folder) as earlier:
        id = earlier.agent().episode.id
    with pytest.raises(PreconditionError, match="The server has restarted"):
        rig.client.close_episode(id)


def test_the_number_of_open_episodes_is_limited(rig, monkeypatch):
    first = rig.agent()
    monkeypatch.setattr(store, "MAX_OPEN_EPISODES", 1)
    with RolloutClient(rig.address, retries=0) as client:
        with pytest.raises(OverloadedError, match="open episodes, which is its limit"):
            client.open_episode()
        first.close()
        client.close_episode(client.open_episode().id)


@pytest.mark.parametrize(
    ("module", "limit", "status"),
    [(episode, "MAX_EPISODE_BYTES", 400), (store, "MAX_OPEN_BYTES", 503)],
)
def test_a_full_episode_refuses_the_reply_and_keeps_the_earlier_ones(
    rig, chat_model, monkeypatch, module, limit, status
):
    agent = rig.agent(max_tokens=2)
    agent.say("a")
    with monkeypatch.context() as patch:
        patch.setattr(module, limit, 1234)
        code, message = agent.refusal()
    assert (code, "limit is 1,234" in message) == (status, True)
    agent.say("b")
    record = agent.close()
    assert ([len(row.turns) for row in record.rows], record.errors) == ([2], (message,))
    assert_exact(chat_model, *record.rows)


def test_the_oldest_closed_record_is_dropped_first(rig, monkeypatch):
    monkeypatch.setattr(store, "MAX_CLOSED_EPISODES", 1)
    old, new = rig.agent(), rig.agent()
    old.close()
    assert new.close() == new.close()
    with pytest.raises(PreconditionError, match="dropped after its close"):
        old.close()


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"adapter": "absent"}, InvalidRequestError, "'absent' is not loaded"),
        ({"idle_seconds": 0}, InvalidRequestError, "idle_seconds"),
        ({"idle_seconds": 1e6}, InvalidRequestError, "idle_seconds"),
        ({"temperature": -1}, InvalidRequestError, "temperature"),
        ({"render_history": "no"}, InvalidRequestError, "render_history"),
        ({"n": 2}, TypeError, "no option 'n'"),
    ],
)
def test_a_bad_option_is_refused_at_the_opening(rig, options, error, words):
    with pytest.raises(error, match=words):
        rig.client.open_episode(**options)


def test_the_async_client_opens_and_closes(rig):
    async def run():
        async with AsyncRolloutClient(rig.address) as client:
            agent = Agent(rig, await client.open_episode(max_tokens=2))
            await asyncio.to_thread(agent.say, "a")
            return agent, await client.close_episode(agent.episode.id)

    agent, record = asyncio.run(run())
    assert len(record.rows) == 1
    assert record == agent.close()


def test_a_port_that_was_opened_for_episodes_serves_nothing_else(rig):
    agent = rig.agent()
    root = agent.episode.base_url.partition("/episodes/")[0]
    for path in ("/pause", "/v1/chat/completions"):
        reply = rig.http.post(root + path)
        assert (reply.status_code, "--http-port" in reply.text) == (404, True)
    assert not rig.client.info().paused
    agent.close()


@pytest.fixture(scope="module")
def guarded(folder):
    env = {"ROLLOUT_TOKEN": "to-read", "ROLLOUT_WRITE_TOKEN": "to-write"}
    with (
        running_server(folder, "--http-port", 0, "--portable", env=env) as server,
        RolloutClient(server.address, token="to-read", timeout=60) as client,
        http_client() as http,
    ):
        rig = Rig(client, http)
        rig.address = server.address
        yield rig


def test_a_key_and_the_servers_tokens_cannot_stand_in_for_each_other(guarded):
    agent, other = guarded.agent(max_tokens=2), guarded.agent()
    key, base = agent.episode.api_key, agent.episode.base_url
    assert key not in repr(agent.episode)
    agent.say("a")
    for wrong in (other.episode.api_key, "to-write", "-"):
        assert Agent(guarded, replace(agent.episode, api_key=wrong)).refusal()[0] == 401

    root, headers = base.partition("/episodes/")[0], {"authorization": f"Bearer {key}"}
    assert guarded.http.post(f"{root}/pause", headers=headers).status_code == 403
    with RolloutClient(guarded.address, token=key) as client:
        for call in (
            client.info,
            client.open_episode,
            lambda: client.close_episode(agent.episode.id),
        ):
            with pytest.raises(UnauthenticatedError):
                call()
    assert len(agent.close().rows) == 1
    assert other.close().rows == ()
