"""Real runs of TRL's trainer and its spawned worker, against a server that is already running."""

import json
import logging
from importlib.util import find_spec
from pathlib import Path

import pytest
import trl
from trl.trainer import async_grpo_trainer as grpo

from rollout_client import RolloutClient
from rollout_client.testing import RolloutServer, tiny_chat_model, tool_call
from rollout_client.trl import AsyncGRPOTrainer
from rollout_grpc.core.errors import PreconditionError, RolloutError
from tests.support.models import tiny_model, tiny_tokenizer
from tests.trl import parts
from tests.trl.parts import GAP, UsersLoop, config, low_ids, prompts, steps

pytestmark = pytest.mark.usefixtures("forked_workers")


@pytest.fixture(scope="module")
def trained(model_folder, address, tmp_path_factory):
    """Five steps with a sync after every second, and what the server then holds."""
    args = config(
        tmp_path_factory.mktemp("run"),
        rollout_server=address,
        max_steps=5,
        weight_sync_steps=2,
        temperature=0.7,
        save_strategy="steps",
        save_steps=2,
    )
    trainer = AsyncGRPOTrainer(model_folder, low_ids, args, prompts())
    trainer.train()
    with RolloutClient(address) as client:
        client.verify_weights(trainer.model)
        with pytest.raises(RolloutError, match="differ"):
            client.verify_weights(model_folder)
        trainer.served_version = client.info().policy_version
    return trainer


def test_the_first_steps_logprobs_are_the_trainers(trained):
    first = steps(trained)[0]
    assert first[GAP] < 1e-3
    assert first["sampling/startup_logprob_gap"] < 1e-3
    assert first["grad_norm"] > 0
    assert first["rewards/low_ids/mean"] < 0


def test_the_server_is_left_with_the_last_steps_weights(trained):
    assert trained.served_version == trained.model_version == 4


def test_score_centering_gets_the_samplers_top_logprobs(trained):
    assert 0.1 < steps(trained)[0]["sampling/sampler_mass"] < 1


def test_staleness_is_that_of_the_step_which_trains_on_a_sample(trained):
    first, second, third, *_ = steps(trained)
    assert first["sample/true_staleness_max"] == second["sample/true_staleness_max"] == 0
    # TRL takes a batch one step early, so the third was sampled wholly before the first sync.
    assert third["sample/true_staleness_mean"] == third["sample/true_staleness_max"] == 1
    assert third["sample/mixed_versions_frac"] == 0
    assert not any("policy_version" in metric for metric in third)
    assert 0 <= first["server/kv_cache_usage_frac"] <= 1


def test_a_finished_trainer_says_how_to_go_on(trained):
    with pytest.raises(RuntimeError, match="resume_from_checkpoint"):
        trained.train()
    with pytest.raises(RuntimeError, match="only during train"):
        trained.rollout_client.info()


def test_trls_own_module_is_unchanged(trained):
    for name in ("AsyncRolloutWorker", "WeightTransferClient", "DataCollatorForRollout"):
        assert getattr(grpo, name).__module__.startswith("trl.")


def test_a_users_loop_resumes_from_a_checkpoint_with_top_k_and_top_p(
    trained, model_folder, address, tmp_path
):
    class UsersTrainer(AsyncGRPOTrainer):
        loop_cls = UsersLoop

    saved = Path(trained.args.output_dir, "checkpoint-2")
    position = json.loads((saved / "rollout_state.json").read_text())
    sampling = {"temperature": 0.6, "top_k": 5, "top_p": 0.8}
    args = config(tmp_path, rollout_server=address, max_steps=4, **sampling)
    trainer = UsersTrainer(model_folder, args=args, train_dataset=prompts())

    # The server holds a later version than the checkpoint's, from the run that saved it.
    trainer.train(resume_from_checkpoint=str(saved))

    resumed = steps(trainer)[2]
    assert resumed["step"] == 3
    assert resumed[GAP] < 1e-3
    assert resumed["sampling/importance_sampling_ratio/mean"] == pytest.approx(1, abs=1e-4)
    assert resumed["sample/true_staleness_max"] == 0
    assert resumed["sampling/sampler_mass"] == pytest.approx(1, abs=1e-4)
    assert resumed["rewards/rollout/mean"] < 0
    notes = parts.read_notes(tmp_path)
    assert (notes[0]["event"], notes[-1]["event"]) == ("setup", "close")
    assert "transport='http'" in notes[1]["refusal"]
    assert notes[2]["row"] == position["prompt_index"] > 0
    sizes = {size for note in notes for size in note.get("candidates", [])}
    assert 0 < min(sizes) < max(sizes) <= 5
    with RolloutClient(address) as client:
        client.verify_weights(trainer.model)
        assert client.info().policy_version == position["model_version"] + 3


def test_a_server_that_computes_another_model_stops_the_run_at_the_start(address, tmp_path, caplog):
    model = tiny_model(rope_parameters={"rope_type": "default", "rope_theta": 100.0})
    args = config(tmp_path, rollout_server=address, bf16=True)
    trainer = AsyncGRPOTrainer(model, low_ids, args, prompts(), tiny_tokenizer())

    with caplog.at_level(logging.WARNING), pytest.raises(PreconditionError, match="same model"):
        trainer.train()

    assert trainer.state.global_step == 0
    assert "--dtype bfloat16" in caplog.text


def test_a_scripted_tool_call_runs_and_its_second_turn_reuses_the_cache(tmp_path):
    class Noting(AsyncGRPOTrainer):
        loop_cls = parts.NotingTurns

    folder = tiny_chat_model(tmp_path / "model")
    script = [tool_call("double", number=21), "It is 42."]
    with RolloutServer(folder, script=script, per_conversation=True) as server:
        args = config(
            tmp_path,
            rollout_server=server.address,
            max_steps=1,
            num_generations=2,
            max_completion_length=128,
            token_budget=512,
            max_staleness=1,
        )
        trainer = Noting(folder, parts.read_the_tool, args, prompts(), tools=[parts.double])
        trainer.train()

    (step,) = steps(trainer)
    assert step["rewards/read_the_tool/mean"] > 10
    assert (step["rollout/turns_mean"], step["tools/failure_frequency"]) == (2, 0)
    assert step[GAP] < 1e-3
    first, second, *_ = parts.read_notes(tmp_path)
    # Only the first turn's last token, which the model never read, and what follows it are new.
    assert second["cached"] == first["prompt"] + first["sampled"] - 1 < second["prompt"]


def test_a_collapsed_policy_ends_the_run_with_the_reason(model_folder, address, tmp_path):
    """The dataset is streamed, so TRL by itself would wait for ever."""
    args = config(
        tmp_path, rollout_server=address, learning_rate=1e-6, max_steps=500, max_dropped_groups=8
    )
    trainer = AsyncGRPOTrainer(
        model_folder, parts.fingerprint, args, prompts().to_iterable_dataset()
    )
    # With logits this large, every sample is the greedy one.
    trainer.add_callback(parts.AfterStep(1, lambda: trainer.model.model.norm.weight.data.mul_(1e4)))
    with pytest.raises(RuntimeError, match="last 8 generated groups were all dropped"):
        trainer.train()
    assert trainer.state.global_step > 0


def test_samples_that_never_fit_the_budget_end_the_run(model_folder, address, tmp_path):
    args = config(tmp_path, rollout_server=address, token_budget=16, num_generations=64)
    with pytest.raises(RuntimeError, match=r"all dropped.*token_budget is 16"):
        AsyncGRPOTrainer(model_folder, low_ids, args, prompts()).train()


def test_trls_own_config_is_refused(model_folder, tmp_path):
    args = trl.AsyncGRPOConfig(str(tmp_path), use_cpu=True)
    with pytest.raises(TypeError, match=r"AsyncGRPOConfig from rollout_client\.trl"):
        AsyncGRPOTrainer(model_folder, low_ids, args, prompts())


@pytest.mark.skipif(find_spec("vllm") is not None, reason="TRL's own path would go on to vLLM")
def test_vllm_is_trls_own_path_and_so_needs_vllm(model_folder, tmp_path):
    args = config(tmp_path, transport="vllm", vllm_server_base_url="http://127.0.0.1:1")
    with pytest.raises(ImportError, match="vLLM is required"):
        AsyncGRPOTrainer(model_folder, low_ids, args, prompts())
