"""A real server process with little room, and callers that ask too much of it."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import psutil
import pytest
from google.rpc.error_details_pb2 import RetryInfo
from grpc_status import rpc_status

from rollout_client import (
    AsyncRolloutClient,
    DeadlineExceededError,
    FinishReason,
    InvalidRequestError,
    OverloadedError,
    RolloutClient,
)
from rollout_grpc.core.limits import MAX_IMAGE_BYTES
from rollout_grpc.v1 import rollout_pb2 as pb
from rollout_grpc.v1.rollout_pb2_grpc import RolloutServiceStub
from tests.support.models import VOCAB_SIZE, oracle_logprobs
from tests.support.probes import is_healthy, open_channel, wait_for_load
from tests.support.servers import running_server, wait_until, wait_until_held_back

PROMPT = [5, 6, 7]
QUEUE, BATCH, CONTEXT = 256, 16, 512


@pytest.fixture(scope="module")
def server(model_folder):
    flags = ["--max-queued-sequences", QUEUE, "--max-sequences", BATCH, "--kv-cache-tokens", 520]
    with running_server(model_folder, *flags) as server:
        yield server


@pytest.fixture
def stub(server):
    with open_channel(server.address) as channel:
        yield RolloutServiceStub(channel)


@pytest.fixture
def pool():
    with ThreadPoolExecutor(8) as pool:
        yield pool


def test_a_full_server_says_when_to_come_back_and_can_still_be_steered(
    server, client, stub, pool, model
):
    client.pause()
    filling = pool.submit(client.generate, PROMPT, n=QUEUE, request_id="filling")
    wait_for_load(client, QUEUE)
    with RolloutClient(server.address, timeout=60, retries=1) as patient:
        waiting = pool.submit(patient.generate, PROMPT, max_tokens=2, ignore_eos=True)
        with pytest.raises(grpc.RpcError) as caught:
            list(stub.Generate(pb.GenerateRequest(prompt_token_ids=PROMPT), timeout=60))
        assert caught.value.code() is grpc.StatusCode.RESOURCE_EXHAUSTED
        hint = RetryInfo()
        assert any(detail.Unpack(hint) for detail in rpc_status.from_call(caught.value).details)
        assert hint.retry_delay.ToMilliseconds() > 0
        with (
            RolloutClient(server.address, timeout=60, retries=0) as impatient,
            pytest.raises(OverloadedError, match="--max-queued-sequences"),
        ):
            impatient.score_top_k(PROMPT)

        assert is_healthy(server.address)
        version = client.push_weights(model).policy_version
        assert client.abort("filling") == QUEUE
        client.resume()
        assert {sample.finish_reason for sample in filling.result()} == {FinishReason.ABORT}
        assert waiting.result()[0].policy_versions == (version, version)


def test_a_caller_that_stops_reading_costs_no_memory_and_holds_up_nobody(
    server, client, stub, model
):
    def generated():
        return client.info().counters.generated_tokens

    def only_another_call_advances():
        at = generated()
        (sample,) = client.generate(PROMPT, max_tokens=8, ignore_eos=True)
        right = oracle_logprobs(model, PROMPT, sample.token_ids)
        assert sample.logprobs == pytest.approx(right, abs=2e-4)
        return generated() == at + 8

    memory, before = psutil.Process(server.process.pid).memory_info, generated()
    resident = memory().rss
    # Its replies would take about 1 GB as Python objects.
    request = pb.GenerateRequest(
        prompt_token_ids=PROMPT, n=128, top_logprobs=VOCAB_SIZE, stream=True
    )
    request.sampling.ignore_eos = True
    call = stub.Generate(request, timeout=120)
    next(call)
    wait_until_held_back(client, before)
    wait_until(only_another_call_advances, 60)  # A busy machine can look as if it held back.
    held_at = generated()
    assert held_at - before < 128 * (CONTEXT - len(PROMPT)) / 4
    assert memory().rss - resident < 100e6

    while generated() == held_at:
        for _ in range(100):
            next(call)
    call.cancel()
    wait_for_load(client, 0)


def test_a_request_that_needs_the_whole_cache_is_not_starved_by_small_ones(client, pool):
    done = threading.Event()

    def flood(caller):
        while not done.is_set():
            client.generate([caller] * 8, n=4, max_tokens=8 + caller, ignore_eos=True)

    floods = [pool.submit(flood, caller) for caller in range(8)]
    try:
        wait_until(lambda: client.info().waiting_sequences)
        (sample,) = client.generate([*range(10, 260)] * 2, ignore_eos=True)
        assert not any(call.done() for call in floods)
    finally:
        done.set()
    assert len(sample.token_ids) == CONTEXT - 500
    assert not any(call.exception() for call in floods)


def test_calls_that_are_cancelled_or_time_out_leave_no_load_and_change_no_survivor(server, client):
    options = {"n": 2, "max_tokens": 40, "seed": 7, "ignore_eos": True}

    async def crowd():
        async with AsyncRolloutClient(server.address, timeout=60) as aio:

            def start(token, **changes):
                return asyncio.create_task(aio.generate([token, 1], ignore_eos=True, **changes))

            await aio.pause()
            survivors = asyncio.create_task(aio.generate(PROMPT, **options))
            cancelled = [start(token) for token in range(50)]
            await asyncio.to_thread(wait_for_load, client, 52)
            timed_out = [start(token, timeout=0.1) for token in range(50, 100)]
            await aio.resume()
            errors = await asyncio.gather(*timed_out, return_exceptions=True)
            assert {type(error) for error in errors} == {DeadlineExceededError}
            for task in cancelled:
                task.cancel()
            return await survivors

    crowded = asyncio.run(crowd())
    wait_for_load(client, 0)
    assert client.info().kv_cache_tokens_used == 0
    alone = client.generate(PROMPT, **options)
    assert [sample.token_ids for sample in crowded] == [sample.token_ids for sample in alone]


@pytest.mark.parametrize("length", [0, CONTEXT, CONTEXT + 1])
def test_a_prompt_that_leaves_no_room_is_refused_with_the_numbers(stub, length):
    with pytest.raises(grpc.RpcError, match=f"has {length} tokens") as caught:
        list(stub.Generate(pb.GenerateRequest(prompt_token_ids=[1] * length), timeout=60))
    assert caught.value.code() is grpc.StatusCode.INVALID_ARGUMENT
    assert str(CONTEXT if length else "at least 1") in caught.value.details()


def test_the_largest_images_reach_the_engine(client):
    with pytest.raises(InvalidRequestError, match=r"(?i)model.*image"):
        client.generate(PROMPT, images=[bytes(MAX_IMAGE_BYTES)])
