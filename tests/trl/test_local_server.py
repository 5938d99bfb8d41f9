"""Runs in which the trainer starts its own server."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import psutil
import pytest
import torch
from peft import LoraConfig

from rollout_client.trl import AsyncGRPOTrainer
from rollout_grpc.core.errors import StartupError
from tests.support.models import oracle_logprobs, tiny_model
from tests.support.servers import wait_until
from tests.trl import parts


def servers(processes):
    return [p for p in processes if is_alive(p) and "rollout_grpc.serve" in p.cmdline()]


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


def test_lora_trains_with_tools_and_an_environment_on_a_model_in_memory(tmp_path, two_threads):
    args = parts.config(
        tmp_path,
        max_steps=3,
        learning_rate=0.02,
        num_generations=8,
        token_budget=None,
        max_tool_calling_iterations=1,
        score_centering=False,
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
    others = set(psutil.Process().children())
    seen = {}

    def look():
        scores = trainer.rollout_client.score_top_k(tokens, k=0)
        seen["logprobs"] = [position.logprob for position in scores.positions]
        seen["threads"] = torch.get_num_threads()
        (seen["server"],) = servers(set(psutil.Process().children()) - others)
        seen["command"] = " ".join(seen["server"].cmdline())

    trainer.add_callback(parts.AtTrainEnd(look))
    trainer.train()

    logs = parts.steps(trainer)
    assert logs[0]["sampling/sampling_logp_difference/max"] < 1e-3
    for metric in ("rewards/saw_doubling/mean", "rewards/Counter/mean", "tools/count/call_count"):
        assert any(log.get(metric) for log in logs), metric
    assert max(log.get("rollout/turns_max", 0) for log in logs) == 2
    assert args.token_budget == 400

    base = tiny_model("qwen3")
    assert all(map(torch.equal, trainer._base_weights().values(), base.parameters()))
    trainer.model.set_attn_implementation("eager")
    adapted = oracle_logprobs(trainer.model.eval(), tokens[:1], tokens[1:])
    assert seen["logprobs"] == pytest.approx(adapted, abs=1e-3)
    assert adapted != pytest.approx(oracle_logprobs(base, tokens[:1], tokens[1:]), abs=0.05)

    assert "--dtype float32 --device cpu --threads 1" in seen["command"]
    assert (seen["threads"], torch.get_num_threads()) == (1, 2)
    assert not is_alive(seen["server"])
    assert [path.name for path in tmp_path.iterdir()] == ["rollout_server.log"]


def test_a_server_that_cannot_start_gives_its_reason(model_folder, tmp_path):
    args = parts.config(tmp_path, rollout_server_flags="--no-such-flag")
    with pytest.raises(StartupError, match=r"(?s)exited with status 2.*--no-such-flag"):
        AsyncGRPOTrainer(model_folder, parts.low_ids, args, parts.prompts()).train()


KILLED_TRAINER = """
    import os, sys
    from transformers import TrainerCallback
    from rollout_client.trl import AsyncGRPOTrainer
    from tests.trl import parts

    class ForkAndWait(TrainerCallback):
        def on_step_end(self, *_, **__):
            if fork := os.fork():
                print("forked", fork, flush=True)
            os.read(0, 1)
            os._exit(0)

    model, folder = sys.argv[1:]
    args = parts.config(folder)
    AsyncGRPOTrainer(model, parts.low_ids, args, parts.prompts(), callbacks=[ForkAndWait]).train()
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_killed_trainer_leaves_no_server_or_worker(model_folder, tmp_path):
    command = [sys.executable, "-c", textwrap.dedent(KILLED_TRAINER), model_folder, str(tmp_path)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], **pipes) as trainer:
        try:
            line = next(line for line in trainer.stdout if line.startswith("forked"))
            children = psutil.Process(trainer.pid).children()
            (server,) = servers(children)
            (worker,) = (child for child in children if "spawn_main" in " ".join(child.cmdline()))
        finally:
            trainer.kill()
        fork = psutil.Process(int(line.split()[1]))

        try:
            wait_until(lambda: not is_alive(server) and not is_alive(worker), seconds=60)
        finally:
            for survivor in filter(is_alive, [server, worker]):
                survivor.kill()
        assert is_alive(fork)
