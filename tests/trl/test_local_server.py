"""Runs in which the trainer starts its own server."""

import multiprocessing
import os

import psutil
import pytest
import torch
from peft import LoraConfig

from rollout_client import RolloutClient
from rollout_client.trl import AsyncGRPOTrainer
from rollout_grpc.core.errors import StartupError, UnauthenticatedError
from tests.support.models import oracle_logprobs, tiny_model
from tests.support.servers import wait_until
from tests.trl import parts

pytestmark = pytest.mark.usefixtures("forked_workers")


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("merged", [False, True], ids=["adapter", "merged"])
def test_lora_trains_with_tools_and_an_environment_on_a_model_in_memory(
    merged, tmp_path, two_threads, own_servers
):
    args = parts.config(
        tmp_path,
        max_steps=3,
        learning_rate=0.02,
        num_generations=8,
        token_budget=None,
        max_tool_calling_iterations=1,
        score_centering=False,
        merge_lora=merged,
        rollout_server_flags="--max-model-len 400",
    )
    trainer = AsyncGRPOTrainer(
        tiny_model("qwen3"),
        [parts.saw_doubling, parts.low_ids],
        args,
        parts.prompts(),
        parts.tool_tokenizer(),
        peft_config=LoraConfig(r=4, target_modules="all-linear"),
        tools=[parts.double],
        environment_factory=parts.Counter,
    )
    tokens = list(range(40, 60))
    seen = {}

    def look():
        client = trainer.rollout_client
        scores = client.score_top_k(tokens, adapter=trainer.rollout_adapter)
        seen["logprobs"] = [position.logprob for position in scores.positions]
        seen["threads"] = torch.get_num_threads()
        seen["info"] = client.info()
        with RolloutClient(client.address) as stranger, pytest.raises(UnauthenticatedError):
            stranger.info()
        trainer.save_model(str(tmp_path / "saved"))

    trainer.add_callback(parts.AtTrainEnd(look))
    trainer.train()

    logs = parts.steps(trainer)
    assert logs[0]["sampling/sampling_logp_difference/max"] < 1e-3
    for metric in ("rewards/saw_doubling/mean", "rewards/Counter/mean", "tools/count/call_count"):
        assert any(log.get(metric) for log in logs), metric
    assert max(log.get("rollout/turns_max", 0) for log in logs) == 2
    assert args.token_budget == 400

    base = tiny_model("qwen3")
    assert all(
        map(
            torch.equal,
            (p for n, p in trainer.model.named_parameters() if "lora_" not in n),
            base.parameters(),
        )
    )
    trainer.model.set_attn_implementation("eager")
    adapted = oracle_logprobs(trainer.model.eval(), tokens[:1], tokens[1:])
    assert seen["logprobs"] == pytest.approx(adapted, abs=1e-3)
    assert adapted != pytest.approx(oracle_logprobs(base, tokens[:1], tokens[1:]), abs=0.05)

    whole = sum(parameter.nbytes for parameter in base.parameters())
    updates = seen["info"].updates
    if merged:
        assert (updates.count, updates.bytes_received, seen["info"].adapters) == (4, 4 * whole, ())
    else:
        (adapter,) = seen["info"].adapters
        assert (adapter.name, adapter.policy_version) == ("trl-policy", 4)
        assert updates.bytes_received == whole + 4 * adapter.size_bytes

    server = own_servers[-1]
    command = " ".join(server.args)
    assert "--dtype float32 --device cpu --threads 1" in command
    assert (seen["threads"], torch.get_num_threads()) == (1, 2)
    assert server.poll() is not None
    assert sorted(path.name for path in tmp_path.iterdir()) == ["rollout_server.log", "saved"]
    files = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    for token in (server.env["ROLLOUT_TOKEN"], server.env["ROLLOUT_WRITE_TOKEN"]):
        assert len(token) > 40
        assert token.encode() not in files + command.encode()


def test_a_server_that_cannot_start_gives_its_reason(model_folder, tmp_path):
    args = parts.config(tmp_path, rollout_server_flags="--no-such-flag")
    with pytest.raises(StartupError, match=r"(?s)exited with status 2.*--no-such-flag"):
        AsyncGRPOTrainer(model_folder, parts.low_ids, args, parts.prompts()).train()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_killed_trainer_leaves_no_server_or_worker(model_folder, tmp_path):
    """Here the server and the worker are new interpreters, as they are for users."""
    forks = multiprocessing.get_context("forkserver")
    ours, theirs = forks.Pipe()
    trainer = forks.Process(target=parts.train_fork_and_wait, args=(model_folder, tmp_path, theirs))
    trainer.start()
    theirs.close()
    try:
        fork = psutil.Process(ours.recv())
        children = psutil.Process(trainer.pid).children()
        (server,) = (child for child in children if "rollout_grpc.serve" in child.cmdline())
        (worker,) = (child for child in children if "spawn_main" in " ".join(child.cmdline()))
    finally:
        trainer.kill()

    try:
        wait_until(lambda: not is_alive(server) and not is_alive(worker), seconds=60)
        assert is_alive(fork)
    finally:
        for survivor in filter(is_alive, [server, worker, fork]):
            survivor.kill()
