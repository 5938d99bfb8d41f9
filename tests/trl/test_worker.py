"""The worker on its own, without a trainer."""

import json
import multiprocessing.queues
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from accelerate import PartialState

from rollout_client.trl import AsyncRolloutWorker
from tests.support.models import END_OF_TURN, oracle_logprobs, tiny_tokenizer
from tests.support.servers import wait_until
from tests.trl.parts import config, low_ids, prompts

pytestmark = pytest.mark.usefixtures("forked_workers")


class MockVllm(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        choice = {"token_ids": [request["seed"] % 200], "logprobs": {"token_logprobs": [-7.0]}}
        self.send_response(200 if self.path == "/v1/completions" else 404)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [choice]}).encode())


@pytest.fixture
def vllm_url():
    with ThreadingHTTPServer(("127.0.0.1", 0), MockVllm) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def make_worker(args, **options):
    PartialState()
    return AsyncRolloutWorker(
        args,
        model_name="tiny",
        dataset=prompts(),
        reward_funcs=[low_ids],
        processing_class=tiny_tokenizer(),
        eos_token_ids=[END_OF_TURN],
        **options,
    )


def failure_of(worker):
    if worker._exception_info_queue.empty():
        return None
    with pytest.raises(RuntimeError) as failure:
        wait_until(lambda: worker.check_health(stale_after_s=300))
    return str(failure.value)


def test_vllm_samples_through_trls_own_requests(vllm_url, tmp_path):
    args = config(tmp_path, transport="vllm", vllm_server_base_url=vllm_url, score_centering=False)
    worker = make_worker(args)
    worker.token_allowance.value = 1
    worker.start()
    try:
        sample = worker.rollout_buffer.get(timeout=60)
    finally:
        worker.stop()
    assert sample.old_log_probs[-1] == -7.0


def test_grpc_samples_until_something_else_sends_weights(address, client, model, tmp_path):
    client.push_weights(model, policy_version=3)
    worker = make_worker(config(tmp_path), transport="grpc", rollout_server=address)
    worker.update_model_version(3)
    worker.token_allowance.value = 1
    worker.start()
    try:
        sample = worker.rollout_buffer.get(timeout=60)
        client.push_weights(model, policy_version=9)
        worker.token_allowance.value = 10_000
        failure = wait_until(lambda: failure_of(worker), seconds=60)
    finally:
        worker.stop()

    sampled = sample.completion_mask == 1
    expected = oracle_logprobs(model, sample.input_ids[~sampled], sample.input_ids[sampled])
    assert sample.old_log_probs[sampled] == pytest.approx(expected, abs=1e-3)
    assert sample.metrics["policy_version_oldest"] == sample.metrics["policy_version_newest"] == 3
    assert "sampled with version 9, but this trainer is at 3" in failure


def test_a_killed_worker_is_missed_at_once(address, tmp_path):
    worker = make_worker(config(tmp_path), rollout_server=address)
    worker.token_allowance.value = 0
    worker.start()
    worker._process.kill()
    worker._process.join()
    with pytest.raises(RuntimeError, match="exited with status -9"):
        worker.check_health(stale_after_s=300)


def test_the_workers_options_go_before_the_configs(tmp_path):
    args = config(tmp_path, rollout_server="127.0.0.1:1")
    assert make_worker(args).transport == "grpc"
    assert make_worker(args).rollout_server == "127.0.0.1:1"
    assert make_worker(args, rollout_server="127.0.0.1:2").rollout_server == "127.0.0.1:2"
    assert make_worker(args, transport="http").transport == "http"
    with pytest.raises(ValueError, match="'grpc', 'http' or 'vllm'"):
        make_worker(args, transport="nccl")
    with pytest.raises(ValueError, match="Pass rollout_server"):
        make_worker(config(tmp_path)).start()


def test_the_queues_size_is_left_out_where_the_system_cannot_tell_it(tmp_path, monkeypatch):
    def as_on_macos(self):
        raise NotImplementedError

    queue = make_worker(config(tmp_path)).rollout_buffer
    assert queue.qsize() == 0
    monkeypatch.setattr(multiprocessing.queues.Queue, "qsize", as_on_macos)
    assert queue.qsize() == pytest.approx(float("nan"), nan_ok=True)
