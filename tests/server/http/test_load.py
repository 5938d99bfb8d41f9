"""Clients that leave, stand still or send too much, and a server that is full or stopping."""

import contextlib
import json
import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from rollout_client import ServerError
from rollout_client.testing import RolloutServer
from rollout_grpc.core.limits import MAX_MESSAGE_BYTES
from rollout_grpc.local_backend import LocalBackend
from rollout_grpc.server.http import generation, middleware
from rollout_grpc.tokenization.tokenizer import TextCodec
from tests.support.http import Served, http_client, http_server, raw_request
from tests.support.servers import wait_until, wait_until_held_back

LONG = {"prompt": [1], "max_tokens": 4000, "ignore_eos": True}
WAITING = {"prompt": [1], "min_policy_version": 10**9}


def encoded(body):
    return json.dumps(body).encode()


def events(reply):
    return (line.removeprefix("data: ") for line in reply.iter_lines() if line)


@pytest.fixture(scope="module")
def embedded(chat_folder):
    """A server in this process, so that a test can lower its limits."""
    with (
        RolloutServer(chat_folder, http=True, portable=False) as server,
        http_client(server.http_url) as http,
    ):
        yield Served(None, server.http_url, http, server.client)


@pytest.mark.parametrize(
    ("body", "sequences"),
    [
        # So many, that none can end before the test leaves.
        (LONG | {"n": 240}, 240),
        (LONG | {"n": 240, "stream": True}, 240),
        (LONG | {"n": 80, "prompt": [[1], [2], [3]]}, 240),
        (WAITING | {"stream": True}, 1),
        (WAITING | {"prompt": [1, 2], "prompt_logprobs": 1}, 1),
    ],
)
def test_a_client_that_disconnects_stops_its_samples(served, body, sequences):
    finished = served.grpc.info().counters.finished_samples
    with raw_request(served.url, "/v1/completions", encoded(body)):
        served.wait_for_load(sequences)
    served.wait_for_load(0)
    assert served.grpc.info().counters.finished_samples == finished
    assert "Traceback" not in served.server.output


def test_one_bad_prompt_stops_the_others_of_its_request(served):
    reply = served.http.post("/v1/completions", json=WAITING | {"prompt": [[1], [10**6]]})
    assert (reply.status_code, "1000000" in reply.text) == (400, True)
    served.wait_for_load(0)


def test_a_client_that_stops_reading_is_held_back_and_then_dropped(embedded, monkeypatch):
    body = LONG | {"n": 8, "stream": True, "logprobs": 250}
    before = embedded.grpc.info().counters.generated_tokens
    with raw_request(embedded.url, "/v1/completions", encoded(body), receive_buffer=1024):
        embedded.wait_for_load(8)
        wait_until_held_back(embedded.grpc, before)
        assert embedded.post("/v1/completions", prompt="others go on", max_tokens=2)["choices"]
        assert embedded.grpc.info().counters.generated_tokens < before + 4000
    embedded.wait_for_load(0)

    monkeypatch.setattr(middleware, "IDLE_TIMEOUT_SECONDS", 0.2)
    embedded.grpc.pause()  # Or the samples could come and go unseen.
    with raw_request(embedded.url, "/v1/completions", encoded(body), receive_buffer=1024):
        embedded.wait_for_load(8)
        embedded.grpc.resume()
        embedded.wait_for_load(0)
    with raw_request(embedded.url, "/v1/completions", b"{", headers=["Content-Length: 9"]) as half:
        assert half.recv(100).startswith(b"HTTP/1.1 408")


def test_a_body_over_the_limit_is_refused_before_it_is_sent(served):
    headers = [f"Content-Length: {MAX_MESSAGE_BYTES + 1}"]
    with raw_request(served.url, "/v1/completions", headers=headers) as connection:
        assert connection.recv(100).startswith(b"HTTP/1.1 413")


def test_a_body_of_unstated_length_is_refused_when_it_passes_the_limit(embedded, monkeypatch):
    monkeypatch.setattr(middleware, "MAX_MESSAGE_BYTES", 100)
    headers, chunk = ["Transfer-Encoding: chunked"], b"65\r\n" + b" " * 101 + b"\r\n"
    with raw_request(embedded.url, "/v1/completions", chunk, headers=headers) as connection:
        assert connection.recv(100).startswith(b"HTTP/1.1 413")


def test_held_bodies_are_bounded_and_control_gets_through(embedded, monkeypatch):
    monkeypatch.setattr(middleware, "MAX_HELD_BYTES", 10_000)
    short = {"prompt": "a" * 100, "max_tokens": 1}
    with raw_request(embedded.url, "/v1/completions", encoded(WAITING).ljust(10_000)):
        embedded.wait_for_load(1)
        assert embedded.http.post("/v1/completions", json=short).status_code == 503
        assert embedded.post("/abort_requests", request_ids=["other"]) == {"aborted": 0}
    wait_until(lambda: embedded.http.post("/v1/completions", json=short).status_code == 200)


@pytest.mark.parametrize("more", [{"logprobs": 50}, {"prompt": [1] * 30, "prompt_logprobs": 5}])
def test_a_reply_that_is_too_large_to_hold_is_refused(embedded, monkeypatch, more):
    monkeypatch.setattr(generation, "MAX_HELD_LOGPROBS", 100)
    reply = embedded.http.post("/v1/completions", json=LONG | {"max_tokens": 3} | more)
    assert (reply.status_code, "the limit is 100" in reply.text) == (400, True)


@pytest.mark.parametrize("error", [ServerError("It broke."), KeyError("It broke.")])
def test_a_failure_is_a_500_or_the_last_event_of_a_stream(embedded, monkeypatch, error):
    generate = LocalBackend.generate

    async def failing(backend, request):
        async for piece in generate(backend, request):
            yield piece
            raise error

    monkeypatch.setattr(LocalBackend, "generate", failing)
    body = LONG | {"max_tokens": 2}
    reply = embedded.http.post("/v1/completions", json=body)
    assert (reply.status_code, reply.json()["error"]["type"]) == (500, "server_error")
    first, last = events(embedded.http.post("/v1/completions", json=body | {"stream": True}))
    assert json.loads(first)["choices"]
    assert "It broke." in json.loads(last)["error"]["message"]


@pytest.mark.parametrize("more", [{}, {"echo": True, "logprobs": 0}])
def test_a_request_with_more_prompts_than_the_queue_holds_is_served(chat_folder, more):
    body = {"prompt": [[token, 1] for token in range(20)], "seed": 1, "max_tokens": 3} | more
    with http_server(chat_folder, "--max-queued-sequences", "2") as served:
        choices = served.post("/v1/completions", **body)["choices"]
        (last,) = served.post("/v1/completions", **body | {"prompt": [19, 1]})["choices"]
        assert [choice["index"] for choice in choices] == list(range(20))
        assert choices[-1]["text"] == last["text"]

        with raw_request(served.url, "/v1/completions", encoded(WAITING | {"n": 2})):
            served.wait_for_load(2)
            assert served.http.post("/v1/completions", json=body).status_code == 503


def test_an_update_does_not_wait_behind_prompts_that_are_being_read(
    embedded, chat_model, monkeypatch
):
    reading, done = threading.Event(), threading.Event()

    def slow(codec, request):
        reading.set()
        done.wait(60)
        return (1,)

    monkeypatch.setattr(TextCodec, "encode", slow)
    with contextlib.ExitStack() as stack:
        stack.callback(done.set)
        for _ in range(33):  # One more than the loop's pool can have threads.
            stack.enter_context(raw_request(embedded.url, "/v1/completions", b'{"prompt": "a"}'))
        assert reading.wait(20)
        assert embedded.http.get("/health").status_code == 200
        assert (
            embedded.grpc.push_weights(chat_model, policy_version=0, timeout=10).policy_version == 0
        )


def test_a_full_server_is_retried_and_a_stopping_one_drains(chat_folder):
    flags = "--max-queued-sequences", "2", "--grace-seconds", "600"
    with http_server(chat_folder, *flags) as served, ThreadPoolExecutor() as pool:

        def post(body):
            return served.http.post("/v1/completions", json=body)

        with raw_request(served.url, "/v1/completions", encoded(WAITING | {"n": 2})):
            served.wait_for_load(2)
            full = post({"prompt": "a"})
            assert (full.status_code, full.headers["retry-after"]) == (503, "1")
            assert full.json()["error"]["code"] == "resource_exhausted"
            transport = openai.DefaultHttpxClient(trust_env=False, verify=False)
            client = openai.OpenAI(
                base_url=f"{served.url}/v1", api_key="-", max_retries=60, http_client=transport
            )
            chat = [{"role": "user", "content": "a"}]
            retried = pool.submit(
                client.chat.completions.create, model="", messages=chat, max_tokens=1
            )
            refusals = re.compile(r'code="RESOURCE_EXHAUSTED",door="http"} (\d+)')
            wait_until(lambda: int(refusals.search(served.http.get("/metrics").text)[1]) > 1)
        assert retried.result().choices

        # One request goes on when the lease runs out. The other keeps the server from ending.
        served.grpc.pause(60)
        in_time = pool.submit(post, {"prompt": "a"})
        with raw_request(served.url, "/v1/completions", encoded(WAITING)):
            served.wait_for_load(2)
            served.grpc.pause(1)
            served.server.process.send_signal(signal.SIGTERM)
            wait_until(lambda: served.http.get("/health").status_code == 503)
            assert "stopping" in post({"prompt": "a"}).json()["error"]["message"]
            assert in_time.result().status_code == 200
        assert served.server.process.wait(30) == 0
        assert "Traceback" not in served.server.output


def test_a_request_that_outlasts_the_grace_is_told(chat_folder):
    with http_server(chat_folder, "--grace-seconds", "0.2") as served, ThreadPoolExecutor() as pool:
        too_late = pool.submit(served.http.post, "/v1/completions", json=WAITING)
        served.wait_for_load(1)
        served.server.process.send_signal(signal.SIGTERM)
        assert too_late.result().json()["error"]["code"] == "unavailable"
        assert served.server.process.wait(30) == 0
        assert "Traceback" not in served.server.output
