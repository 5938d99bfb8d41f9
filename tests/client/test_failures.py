"""Both clients against the real gRPC server, with a backend that fails on cue."""

import asyncio
import itertools
import math
import pickle
import random
import threading
import time
from types import SimpleNamespace

import pytest

from rollout_client import (
    AsyncRolloutClient,
    DeadlineExceededError,
    FinishReason,
    InvalidRequestError,
    OverloadedError,
    PreconditionError,
    RolloutClient,
    Sample,
    ServerError,
    UnavailableError,
    retries,
)
from rollout_grpc.wire import channel_options
from tests.support.scripted import HANG, INFO
from tests.support.servers import wait_until

FIRST = Sample(token_ids=(1,), text="a")
LAST = Sample(token_ids=(2,), text="b", finish_reason=FinishReason.STOP)
WHOLE = Sample(token_ids=(1, 2), text="ab", finish_reason=FinishReason.STOP)


@pytest.fixture
def short_pauses(monkeypatch):
    monkeypatch.setattr(retries, "FIRST_PAUSE", 0.001)


@pytest.mark.usefixtures("short_pauses")
def test_a_retried_call_keeps_nothing_of_the_failed_tries(scripted, connect):
    scripted.backend.script = [
        [OverloadedError("full")],
        [FIRST, UnavailableError()],
        [FIRST, LAST],
    ]
    client = connect(scripted.address)
    state = random.getstate()
    assert client.generate([1]) == (WHOLE,)
    assert random.getstate() == state


@pytest.mark.usefixtures("short_pauses")
def test_retries_run_out_with_the_servers_reason(scripted, connect):
    scripted.backend.script = [[OverloadedError(f"full {i}")] for i in range(9)]
    with pytest.raises(OverloadedError, match="full 2"):
        connect(scripted.address, retries=2).score_top_k([1, 2])


@pytest.mark.usefixtures("short_pauses")
def test_a_full_servers_hint_is_waited_out_and_uses_up_no_try(scripted, connect):
    scripted.backend.script = [*([OverloadedError("full", 0.05)] for _ in range(3)), [WHOLE]]
    began = time.monotonic()
    assert connect(scripted.address, retries=1).generate([1]) == (WHOLE,)
    assert time.monotonic() - began >= 3 * 0.05


@pytest.mark.parametrize(("hint", "retries"), [(0.5, 0), (30, 4)])
def test_a_hint_that_cannot_be_followed_is_passed_on(scripted, connect, hint, retries):
    scripted.backend.script = [[OverloadedError("full", hint)], [WHOLE]]
    with pytest.raises(OverloadedError) as caught:
        connect(scripted.address, timeout=20, retries=retries).generate([1])
    assert pickle.loads(pickle.dumps(caught.value)).retry_after == hint


@pytest.mark.usefixtures("short_pauses")
def test_a_stream_is_retried_only_before_its_first_piece(scripted, connect):
    scripted.backend.script = [[UnavailableError()], [FIRST, UnavailableError("gone")], [LAST]]
    pieces = connect(scripted.address).stream([1])
    assert next(pieces) == FIRST
    with pytest.raises(UnavailableError, match=f"{scripted.address}.*sampling.*gone"):
        next(pieces)


@pytest.mark.parametrize(
    "kind", [InvalidRequestError, ServerError, PreconditionError, DeadlineExceededError]
)
def test_other_errors_come_at_once_and_can_be_pickled(scripted, connect, kind):
    scripted.backend.script = [[kind("the reason")], [LAST]]
    with pytest.raises(kind) as caught:
        connect(scripted.address).generate([1])
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy), str(copy)) == (kind, "the reason")


def test_a_deadline_ends_the_call_on_both_sides(scripted, connect):
    scripted.backend.script = [[HANG], [HANG]]
    with pytest.raises(DeadlineExceededError, match=scripted.address):
        connect(scripted.address, timeout=0.1).generate([1])
    with pytest.raises(TimeoutError):
        connect(scripted.address, timeout=math.inf).generate([1], timeout=0.1)
    wait_until(lambda: scripted.backend.open_calls == 0)


def test_a_timeout_may_be_endless_but_not_nonsense(scripted, connect):
    client = connect(scripted.address)
    assert client.info(timeout=math.inf) == client.info(timeout=1e18) == INFO
    for timeout in (0, -1, math.nan, "5"):
        with pytest.raises(InvalidRequestError, match="timeout"):
            client.info(timeout=timeout)


def test_closing_a_stream_stops_it(scripted, connect):
    scripted.backend.script = [[FIRST, HANG]]
    pieces = connect(scripted.address).stream([1])
    assert (next(pieces), scripted.backend.open_calls) == (FIRST, 1)
    pieces.close()
    wait_until(lambda: scripted.backend.open_calls == 0)


def test_waiting_outlasts_a_load_and_says_why_it_gave_up(idle_scripted, connect, monkeypatch):
    client = connect(idle_scripted.start(loaded=False).address, retries=0)
    with monkeypatch.context() as patch:
        # The time is up after two polls, however long those take.
        patch.setattr(retries, "time", SimpleNamespace(monotonic=itertools.count(0, 25).__next__))
        with pytest.raises(DeadlineExceededError, match=r"within 100 s.*still loading"):
            client.wait_until_ready(100)
    threading.Timer(0.2, idle_scripted.finish_loading).start()
    assert client.wait_until_ready() == INFO


def test_a_client_outlives_its_server(idle_scripted, connect, tmp_path_factory):
    address = f"unix:{tmp_path_factory.mktemp('s')}/s"
    client = connect(idle_scripted.start(address).address, retries=0)
    assert client.info() == INFO
    idle_scripted.stop()
    with pytest.raises(UnavailableError, match=address):
        client.info()
    idle_scripted.start(address)
    assert client.wait_until_ready() == INFO


def test_a_request_past_the_message_limit_is_not_retried(idle_scripted, connect, monkeypatch):
    small = dict(channel_options.SERVER_OPTIONS) | {"grpc.max_receive_message_length": 1000}
    monkeypatch.setattr("rollout_grpc.server.grpc.server.SERVER_OPTIONS", tuple(small.items()))
    with pytest.raises(InvalidRequestError, match="larger than max"):
        connect(idle_scripted.start().address).generate("a" * 1001)


def test_a_closed_client_says_so(scripted, connect):
    client = connect(scripted.address)
    client.info()
    client.close()
    with pytest.raises(PreconditionError, match="closed"):
        client.generate([1])


def test_a_pickled_client_connects_by_itself(scripted):
    with RolloutClient(scripted.address) as client:
        client.info()
        with pickle.loads(pickle.dumps(client)) as copy:
            assert copy.info() == INFO


def test_one_async_client_serves_several_loops(scripted):
    client = AsyncRolloutClient(scripted.address, timeout=20)
    assert asyncio.run(client.info()) == asyncio.run(client.info()) == INFO
    asyncio.run(client.close())


def test_a_cancelled_task_is_cancelled_but_a_closed_client_is_an_error(scripted):
    scripted.backend.script = [[HANG], [HANG]]

    async def main():
        async with AsyncRolloutClient(scripted.address, timeout=20) as client:
            cancelled, closed = (asyncio.create_task(client.generate([1])) for _ in range(2))
            await asyncio.to_thread(wait_until, lambda: scripted.backend.open_calls == 2)
            cancelled.cancel()
            await asyncio.to_thread(wait_until, lambda: scripted.backend.open_calls == 1)
        assert cancelled.cancelled()
        with pytest.raises(PreconditionError, match="closed"):
            await closed

    asyncio.run(main())
