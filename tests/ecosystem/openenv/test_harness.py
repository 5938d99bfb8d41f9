"""TRL's harness trainer with OpenEnv's own adapter, and with an agent behind its capture proxy."""

import socket
import threading
from functools import partial
from pathlib import Path

import pytest
import uvicorn
from openenv.core.harness import MCPHarnessAdapter
from openenv.core.harness.capture.server import create_app
from openenv.core.harness.capture.validate_llm import validate_llm
from peft import LoraConfig

from rollout_client.trl import HarnessAsyncGRPOConfig, HarnessAsyncGRPOTrainer
from tests.ecosystem.openenv import sessions
from tests.support.models import save_checkpoint, tiny_model
from tests.support.pages import blocks
from tests.support.programs import ROOT
from tests.support.servers import running_server
from tests.trl import parts
from tests.trl.parts import GAP, prompts, steps

pytestmark = pytest.mark.usefixtures("forked_workers")

HTTP = r"^HTTP on (\S+)"


@pytest.fixture(scope="module")
def proxy():
    server = uvicorn.Server(uvicorn.Config(create_app(), log_level="error"))
    with socket.create_server(("127.0.0.1", 0)) as port:
        thread = threading.Thread(target=server.run, args=([port],))
        thread.start()
        yield f"http://127.0.0.1:{port.getsockname()[1]}"
        server.should_exit = True
        thread.join()


@pytest.fixture(scope="module")
def engine(model_folder):
    with running_server(model_folder, "--http-port", "0") as server:
        server.url = server.wait_for(HTTP)[1]
        yield server


def trainer_for(model, factory, folder, lora=False, changes=None, **arguments):
    settings = parts.SETTINGS | {"max_steps": 3, "learning_rate": 0.01, "num_generations": 4}
    settings |= {"token_budget": 400, "max_staleness": 2, "max_concurrent_rollouts": 8}
    args = HarnessAsyncGRPOConfig(str(folder), **settings | (changes or {}))
    peft = LoraConfig(r=4, target_modules="all-linear") if lora else None
    factory = partial(sessions.logged, folder / "worker.log", factory)
    return HarnessAsyncGRPOTrainer(model, factory, prompts(), args, peft_config=peft, **arguments)


def train_and_check(trainer):
    parts.train_and_compare(trainer)
    assert steps(trainer)[0][GAP] < 1e-3
    assert steps(trainer)[0]["sample/true_staleness_max"] == 0
    for taken, step in enumerate(steps(trainer)):
        assert 0 <= step["sample/true_staleness_mean"] <= step["sample/true_staleness_max"] <= taken
    assert "Traceback" not in Path(trainer.args.output_dir, "worker.log").read_text()


@pytest.mark.parametrize(("lora", "own_server"), [(True, True), (True, False), (False, True)])
def test_an_outside_agent_samples_from_the_policy(
    lora, own_server, model_folder, proxy, engine, tmp_path
):
    url, address = ("", None) if own_server else (engine.url, engine.address)
    factory = partial(sessions.AgentSessions, proxy, llm_url=url, model=model_folder)
    changes = {"rollout_server": address, "temperature": 0.8}
    trainer = trainer_for(model_folder, factory, tmp_path, lora, changes)
    train_and_check(trainer)
    assert trainer.rollout_adapter == ("trl-policy" if lora else "")
    assert steps(trainer)[0]["rollout/turns_max"] == 2


def test_the_manuals_function_trains(model_folder, proxy, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (example,) = blocks((ROOT / "docs/harness.md").read_text(), "python")
    exec(example, names := {})
    trainer = names["train"](model_folder, partial(sessions.AgentSessions, proxy), prompts())
    assert [step["grad_norm"] > 0 for step in steps(trainer)] == [True] * 3


def test_an_agents_logprobs_are_the_trained_adapters_and_not_the_bases(
    model_folder, proxy, engine, tmp_path
):
    """The LoRA starts away from zero, so the base's samples would show at the first step."""
    factory = partial(sessions.AgentSessions, proxy, llm_url=engine.url, model=model_folder)
    changes = {"max_steps": 1, "rollout_server": engine.address}
    over_http = {"transport": "http", "vllm_server_base_url": engine.url}
    trainer = trainer_for(model_folder, factory, tmp_path, True, changes | over_http)
    for name, parameter in trainer.model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(std=0.1)
    trainer.train()
    (step,) = steps(trainer)
    assert step[GAP] < 1e-3
    assert step["sample/true_staleness_max"] == 0


def test_trl_samples_each_turn_for_an_adapter_with_tools(tmp_path):
    trainer = trainer_for(
        tiny_model("qwen3"),
        sessions.Sessions,
        tmp_path,
        lora=True,
        changes={"max_tool_calling_iterations": 2, "top_k": 20},
        processing_class=parts.tool_tokenizer(),
        harness_adapter=MCPHarnessAdapter(),
    )
    train_and_check(trainer)
    assert any(step.get("tools/double/call_count") for step in steps(trainer))


def test_an_agent_that_asks_for_the_base_ends_the_run(model_folder, proxy, engine, tmp_path):
    factory = partial(sessions.AgentSessions, proxy, llm_url=engine.url, fixed_model=model_folder)
    trainer = trainer_for(model_folder, factory, tmp_path, True, {"rollout_server": engine.address})
    with pytest.raises(RuntimeError, match=r"sampled from the model .* served as 'trl-policy'"):
        trainer.train()


def test_an_agent_on_another_server_ends_the_run(model_folder, proxy, engine, server, tmp_path):
    factory = partial(sessions.AgentSessions, proxy, llm_url=engine.url, model=model_folder)
    trainer = trainer_for(
        model_folder, factory, tmp_path, False, {"rollout_server": server.address}
    )
    with pytest.raises(RuntimeError, match="has sampled, but not from the server at"):
        trainer.train()


def test_an_agent_that_cannot_find_the_trainers_own_server_is_refused(model_folder, tmp_path):
    trainer = trainer_for(model_folder, sessions.sessions_without_an_address, tmp_path)
    with pytest.raises(RuntimeError, match="lacks the attributes llm_url and api_key"):
        trainer.train()


def test_openenv_measures_the_logprobs_as_those_that_were_sampled_from(tmp_path):
    """Its probe needs a clear favourite among the tokens, as any trained model has."""
    model = tiny_model(tie_word_embeddings=False)
    model.lm_head.weight.data *= 80
    folder = save_checkpoint(model, tmp_path / "sharp")
    with running_server(folder, "--http-port", "0") as server:
        report = validate_llm(server.wait_for(HTTP)[1], folder)
    assert (report.capture_level, report.logprobs_mode) == ("tokens", "processed")
    assert [finding for finding in report.findings if "RAW" in finding] == []
