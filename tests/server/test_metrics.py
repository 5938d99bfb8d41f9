"""Metrics, log lines, and the flags that ask for them."""

import asyncio
import re
import socket
import sys
from collections import Counter
from dataclasses import replace

import pytest
from prometheus_client.parser import text_string_to_metric_families

from rollout_client import InvalidRequestError, RolloutClient
from rollout_grpc.core.errors import StartupError
from rollout_grpc.core.info import AdapterInfo, Counters, ReplicaInfo
from rollout_grpc.server.access import Access
from rollout_grpc.server.endpoint import Endpoint
from rollout_grpc.server.extras import ExtraOptions, Extras
from rollout_grpc.server.metrics import Metrics
from rollout_grpc.server.status_line import describe
from tests.support.http import http_client, http_server, raw_request
from tests.support.programs import ROOT
from tests.support.scripted import INFO, ScriptedBackend
from tests.support.servers import running_server

SECRET = "a secret\nprompt"


def parsed(text):
    """By name and then label values."""
    return {
        (sample.name, *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }


def test_the_metrics_agree_with_a_known_load(model, model_folder):
    flags = "--metrics-port", "0", "--kv-cache-tokens", "1000", "--status-seconds", "0.05"
    with http_server(model_folder, *flags) as served:
        metrics_url = served.server.wait_for(r"^Metrics on (\S+)")[1]
        served.grpc.generate(SECRET, n=4, max_tokens=10, ignore_eos=True)
        served.post("/v1/completions", prompt=SECRET, max_tokens=5, ignore_eos=True)
        served.grpc.score_top_k([1, 2, 3, 4])
        update = served.grpc.push_weights(model, policy_version=7)
        with pytest.raises(InvalidRequestError):
            served.grpc.generate([10**6])
        for body in ({"prompt": [10**6]}, {"prompt": []}, {"prompt": "a", "model": "other"}):
            served.http.post("/v1/completions", json=body)
        served.grpc.pause()
        waiting = raw_request(served.url, "/v1/completions", b'{"prompt": [1], "n": 3}')
        served.wait_for_load(3)

        expected = {
            ("rollout_generated_tokens_total",): 45,
            ("rollout_finished_samples_total",): 5,
            ("rollout_scored_positions_total",): 3,
            ("rollout_prompt_tokens_total",): 5 * 15 + 3,
            ("rollout_cached_prompt_tokens_total",): 4 * 14,
            ("rollout_time_to_first_token_seconds_count",): 5,
            ("rollout_time_to_first_token_seconds_bucket", "+Inf"): 5,
            ("rollout_running_sequences",): 0,
            ("rollout_waiting_sequences",): 3,
            ("rollout_kv_cache_tokens",): 1000,
            ("rollout_kv_cache_tokens_used",): 0,
            ("rollout_preemptions_total",): 0,
            ("rollout_paused",): 1,
            ("rollout_policy_version",): 7,
            ("rollout_updates_total",): 1,
            ("rollout_update_bytes_total",): update.bytes_received,
            ("rollout_update_stall_seconds_total",): pytest.approx(update.stall_seconds),
            ("rollout_errors_total", "INVALID_ARGUMENT", "grpc"): 1,
            ("rollout_errors_total", "INVALID_ARGUMENT", "http"): 2,
            ("rollout_errors_total", "MODEL_NOT_FOUND", "http"): 1,
            ("vllm:num_requests_waiting", model_folder): 3,
            ("vllm:cache_config_info", "1000"): 1,
        }
        for url in ("/metrics", metrics_url):
            series = parsed(served.http.get(url).text)
            assert {key: series.get(key) for key in expected} == expected
            assert series["rollout_update_seconds_total",] > update.stall_seconds

        served.server.wait_for(r"Status: 0.0 tokens/s, 0 running, 3 waiting, .*version 7, paused$")
        waiting.close()
        assert re.search(r"Status: [1-9][\d,.]* tokens/s", served.server.output)
        assert served.server.output.count("Serving version 7") == 1
        assert "secret" not in served.server.output


def test_prompts_are_logged_on_request_as_one_line_each(model_folder):
    flags = "--log-prompts", "--portable"
    with running_server(model_folder, *flags) as server, RolloutClient(server.address) as client:
        client.generate(SECRET, max_tokens=1, request_id="r")
        client.score_top_k([1, 2])
        assert r'Generate {"request_id": "r", "prompt": "a secret\nprompt"}' in server.output
        assert 'Score {"request_id": "", "prompt": [1, 2]}' in server.output


def test_each_replica_has_series_and_names_stay_text():
    name = 'a "b"\n\\ é'
    replicas = tuple(
        ReplicaInfo(index=i, ready=i == 0, restarts=i, counters=Counters(generated_tokens=5 + i))
        for i in range(2)
    )
    adapter = AdapterInfo(name=name, policy_version=2, rank=1, size_bytes=1)
    info = replace(INFO, model=name, replicas=replicas, adapters=(adapter,))
    text = Metrics({"grpc": Counter(INTERNAL=1)}, lambda: 2.5).render(info).decode()
    series = parsed(text)
    assert [series["rollout_replica_generated_tokens_total", i] for i in "01"] == [5, 6]
    assert [series["rollout_replica_ready", i] for i in "01"] == [1, 0]
    assert series["rollout_adapter_policy_version", name] == 2
    assert series["vllm:kv_cache_usage_perc", name] == pytest.approx(6 / 7)
    assert series["rollout_tokens_per_second",] == 2.5
    assert "1/2 replicas" in describe(info, Counters(), 1)

    page = (ROOT / "docs/operations.md").read_text()
    names = re.findall(r"^# TYPE (?!rollout_replica_)(\S+)", text, re.MULTILINE)
    assert [name for name in names if f"`{name}`" not in page] == []


def extras_for(lines, **options):
    return Extras(ExtraOptions(**options), Access(), None, grpc_errors=Counter(), say=lines.append)


def test_only_the_http_api_needs_fastapi(monkeypatch):
    monkeypatch.setitem(sys.modules, "fastapi", None)

    async def run():
        with pytest.raises(StartupError, match=r"pip install 'rollout-grpc\[http\]'"):
            await extras_for([], http_port=0).start(Endpoint("127.0.0.1", 0))
        extras = extras_for(lines := [], metrics_port=0)
        await extras.start(Endpoint("localhost", 0))
        extras.serve(ScriptedBackend())
        with http_client() as http:
            reply = await asyncio.to_thread(http.get, lines[0].removeprefix("Metrics on "))
        await extras.stop()
        assert parsed(reply.text)["rollout_policy_version",] == INFO.policy_version

    asyncio.run(run())


def test_health_says_no_until_the_model_is_loaded():
    async def run():
        extras = extras_for([], http_port=0)
        await extras.start(Endpoint("127.0.0.1", 0))
        with http_client(extras.http_url) as http:
            reply = await asyncio.to_thread(http.get, "/health")
        await extras.stop()
        assert (reply.status_code, "still loading" in reply.text) == (503, True)

    asyncio.run(run())


def test_a_taken_port_or_a_missing_root_is_one_line(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for options, words in [
            ({"http_port": taken.getsockname()[1]}, "already in use. Choose another --http-port"),
            ({"http_port": 0, "adapter_root": str(tmp_path / "none")}, "not a folder"),
            ({"adapter_root": str(tmp_path)}, "Give --http-port too"),
        ]:
            with pytest.raises(StartupError, match=words):
                asyncio.run(extras_for([], **options).start(Endpoint("127.0.0.1", 0)))
