"""Real Ray. Every replica's start costs an import of torch, so few servers show many things."""

import contextlib
import itertools
import os
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from rollout_client import RolloutClient
from rollout_grpc.cluster.replicas.node import LocalNode, new_credentials
from tests.cluster.parts import (
    PROMPT,
    all_ended,
    assert_all_serve,
    assert_right,
    assert_serves,
    family,
    listening_hosts,
    one_on_each,
    wait_until_back,
    with_lora,
)
from tests.support.models import tiny_model
from tests.support.servers import running_server, starting_server, wait_until

pytest.importorskip("ray")
openai = pytest.importorskip("openai")
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

RESTART_SECONDS = 240


def reserved_port():
    """It is left in TIME_WAIT, so for a minute only a server that names it can get it."""
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.create_connection(listener.getsockname()),
    ):
        listener.accept()[0].close()
        return listener.getsockname()[1]


@pytest.fixture(scope="module")
def two_nodes():
    """The flags and the environment for a cluster whose nodes have room for one replica each."""
    credentials = new_credentials()
    with contextlib.ExitStack() as nodes:
        address = f"127.0.0.1:{reserved_port()}"
        command = [sys.executable, "-m", "rollout_grpc.cluster.node", "--head", address, "--cpus=1"]
        head = subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | credentials)
        nodes.callback(nodes.enter_context(head).terminate)
        assert head.stdout.readline().decode() == f"127.0.0.1 is the head of Ray at {address}\n"
        second = LocalNode(1, credentials, join=address)
        nodes.callback(second.stop)
        second.wait_for_address()
        yield ("--ray-address", address), credentials


@pytest.fixture(scope="module")
def server(folder, two_nodes):
    flags, env = two_nodes
    with running_server(folder, "--replicas", 2, "--http-port", 0, *flags, env=env) as server:
        yield server


@pytest.fixture(scope="module")
def url(server):
    return server.wait_for(r"^HTTP on (\S+)")[1]


@pytest.fixture(scope="module")
def complete(url, folder):
    """Streams a completion through the `openai` client: its tokens, logprobs and versions."""
    transport = openai.DefaultHttpxClient(trust_env=False)
    with openai.OpenAI(
        base_url=f"{url}/v1", api_key="-", max_retries=0, http_client=transport
    ) as api:

        def complete(prompt, length):
            extras = {"return_token_ids": True, "ignore_eos": True}
            chunks = api.completions.create(
                model=folder,
                prompt=prompt,
                max_tokens=length,
                logprobs=0,
                stream=True,
                extra_body=extras,
            )
            choices = [chunk.choices[0] for chunk in chunks]
            tokens = [token for choice in choices for token in choice.token_ids]
            assert len(tokens) == length
            logprobs = [value for choice in choices for value in choice.logprobs.token_logprobs]
            return prompt, tokens, logprobs, [v for c in choices for v in c.policy_versions]

        yield complete


def test_two_nodes_serve_openai_through_sleep_updates_and_deaths(client, complete, models):
    results = []
    replicas = client.info().replicas
    assert len({psutil.Process(replica.process_id).ppid() for replica in replicas}) == 2

    def ask_both():
        with one_on_each(client, lambda index: complete([len(results) + index], 8)) as asked:
            answers = [future.result() for future in asked]
        results.extend(answers)
        return {version for *_, versions in answers for version in versions}

    assert ask_both() == {0}
    # A replica that is slow to answer is shown with its earlier figures.
    wait_until(lambda: [r.counters.generated_tokens for r in client.info().replicas] == [8, 8])

    client.sleep()
    client.push_weights(models[1], in_flight="recompute")
    assert client.info().sleep_level == 1
    client.wake()
    assert ask_both() == {1}
    client.sleep(2)
    client.push_weights(models[2], in_flight="recompute")
    assert ask_both() == {2}

    @contextlib.contextmanager
    def load():
        """Paused amid samples on both replicas, so that a kill meets some. Yields how many."""
        prompts, done = [[len(results) + n, *PROMPT] for n in range(4)], threading.Event()

        def keep_asking(prompt):
            while not done.is_set():
                results.append(complete(prompt, 200))

        def begun():
            client.resume()
            client.pause(600)
            running = [replica.running_sequences for replica in client.info().replicas]
            return all(running) and sum(running)

        with ThreadPoolExecutor(4) as pool:
            client.pause(600)
            futures = [pool.submit(keep_asking, prompt) for prompt in prompts]
            try:
                wait_until(lambda: client.info().waiting_sequences == 4)
                yield wait_until(begun, 60)
            finally:
                done.set()
                client.resume()
            for future in futures:
                future.result()

    with load():
        os.kill(replicas[0].process_id, signal.SIGKILL)
    wait_until_back(client, restarts=1, seconds=RESTART_SECONDS)
    assert ask_both() == {2}

    def tensors_with_a_kill():
        for place, pair in enumerate(models[3].named_parameters()):
            if place == 10:
                os.kill(replicas[1].process_id, signal.SIGKILL)
            yield pair

    with load() as running:
        relayed = {"in_flight": "recompute", "shared_memory": False}
        assert client.push_weights(tensors_with_a_kill(), **relayed).policy_version == 3
    assert sum(set(versions) == {2, 3} for *_, versions in results) == running
    wait_until_back(client, restarts=2, seconds=RESTART_SECONDS)
    assert ask_both() == {3}

    for result in results:
        assert_right(models, *result)


def test_the_metrics_show_each_replica(client, url):
    with build_opener(ProxyHandler({})).open(f"{url}/metrics") as reply:
        families = text_string_to_metric_families(reply.read().decode())
    samples = itertools.chain.from_iterable(family.samples for family in families)
    shown = {(s.name, s.labels.get("replica")): s.value for s in samples}
    for replica in client.info().replicas:
        label = str(replica.index)
        assert shown["rollout_replica_ready", label] == 1
        assert shown["rollout_replica_restarts_total", label] == replica.restarts
        tokens = shown["rollout_replica_generated_tokens_total", label]
        assert tokens == replica.counters.generated_tokens


def test_async_grpo_trains_against_two_replicas(server, client, folder, tmp_path, monkeypatch):
    pytest.importorskip("trl")
    monkeypatch.setenv("CI", "true")  # TRL would report the run to the Hub.
    from tests.trl.parts import train_async_grpo

    before = client.info().replicas
    trainer = train_async_grpo(folder, server.address, tmp_path)
    info = client.info()
    for earlier, replica in zip(before, info.replicas, strict=True):
        assert replica.counters.generated_tokens > earlier.counters.generated_tokens
    wait_until(lambda: not (now := client.info()).running_sequences + now.waiting_sequences)
    trained = tiny_model()  # The trainer's own attends only to packed trees.
    trained.load_state_dict(trainer.model.state_dict())
    assert_all_serve(client, trained, info.policy_version)


def test_a_cluster_without_room_or_an_address_without_ray_is_refused(folder, two_nodes):
    flags, env = two_nodes
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        nowhere = ("--ray-address", f"127.0.0.1:{silent.getsockname()[1]}")
        for given, reason in (
            (flags, "Ray has room for 2 replicas"),
            (nowhere, "Cannot reach Ray"),
        ):
            wanted = "--replicas", 3, "--ray-wait-seconds", 1
            with starting_server(folder, *wanted, *given, env=env) as server:
                assert server.process.wait(120) == 1
                assert f"error: {reason}" in server.output


def test_a_server_says_so_when_another_holds_the_room(server, folder, two_nodes):
    flags, env = two_nodes
    assert "Waiting for room" not in server.output
    with starting_server(folder, "--replicas", 1, *flags, env=env) as second:
        assert second.wait_for(r"Waiting for room, .* only 0 CPUs", 60)


def test_a_local_ray_with_sharded_replicas_is_closed_and_dies_with_the_server(folder, models):
    with (
        running_server(folder, "--replicas", 1, "--tensor-parallel", 2, "--portable") as server,
        RolloutClient(server.address, timeout=60) as client,
    ):
        client.push_weights(models[1], shared_memory=False)
        assert_serves(client, models[1], 1)
        client.push_weights(adapted := with_lora(models[1]), adapter="tuned")
        assert_serves(client, adapted, 1, adapter="tuned")

        processes = family(server)
        commands = " ".join(word for process in processes for word in process.cmdline())
        assert "tensor_parallel.worker" in commands
        assert "dashboard.py" not in commands  # That is the one that asks metadata addresses.
        assert listening_hosts([psutil.Process(server.process.pid), *processes]) == {"127.0.0.1"}
        (gcs,) = (process for process in processes if process.name() == "gcs_server")
        settings = gcs.environ()
        assert (settings["RAY_AUTH_MODE"], settings["RAY_USAGE_STATS_ENABLED"]) == ("token", "0")
        (logs,) = (word for word in gcs.cmdline() if word.startswith("--log_dir="))

        server.process.kill()
        wait_until(lambda: all_ended(processes), 60)
        assert not Path(logs.removeprefix("--log_dir=")).exists()


def test_under_uv_run_the_working_folder_is_not_uploaded(folder, tmp_path):
    uv = pytest.importorskip("uv").find_uv_bin()
    with open(tmp_path / "data.bin", "wb") as large:
        large.truncate(560_000_000)
    launcher = tmp_path / "python"
    launcher.write_text(
        f'#!/bin/sh\nexec "{uv}" run --no-project --offline "{sys.executable}" "$@"\n'
    )
    launcher.chmod(0o755)
    with (
        running_server(folder, "--replicas", 1, python=launcher, cwd=tmp_path) as server,
        RolloutClient(server.address) as client,
    ):
        assert len(client.generate(PROMPT, max_tokens=2, ignore_eos=True)[0].token_ids) == 2
