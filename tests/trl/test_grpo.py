"""Real runs of TRL's synchronous trainer."""

import itertools
import logging
import re
import time
from dataclasses import replace
from unittest.mock import Mock

import pytest
from peft import LoraConfig
from transformers import AutoTokenizer

from rollout_client import RolloutClient
from rollout_client.testing import RolloutServer, tiny_chat_model, tool_call
from rollout_client.training import Server, link, sampler
from rollout_client.training.batches import grouped
from rollout_client.trl import GRPOTrainer
from rollout_grpc.core.control import SleepLevel
from rollout_grpc.core.errors import DeadlineExceededError, InvalidRequestError, PreconditionError
from rollout_grpc.engine.executor import Executor
from tests.support.models import tiny_model, tiny_tokenizer
from tests.trl import parts
from tests.trl.parts import GAP, grpo_config, low_ids, prompts, steps

METHODS = {
    "grpo": {},
    "gspo": {"importance_sampling_level": "sequence", "temperature": 0.6, "top_k": 5, "top_p": 0.8},
}


@pytest.mark.parametrize("method", METHODS)
def test_every_batch_is_sampled_from_the_trainers_weights(method, model_folder, address, tmp_path):
    args = grpo_config(tmp_path, rollout_server=address, max_steps=3, **METHODS[method])
    trainer = GRPOTrainer(model_folder, low_ids, args, prompts())
    trainer.train()

    assert len(steps(trainer)) == 3
    for step in steps(trainer):
        assert step[GAP] < 1e-3
        assert step["sampling/importance_sampling_ratio/mean"] == pytest.approx(1, abs=1e-3)
        assert step["grad_norm"] > 0
    assert steps(trainer)[0]["sampling/startup_logprob_gap"] < 1e-3
    parts.assert_serves_what_was_trained(address, trainer, model_folder)


@pytest.mark.parametrize(
    ("options", "notice"),
    [
        ({"top_p": 0.9}, "has no importance sampling correction, because top_p"),
        ({"min_p": 0.1}, "has no importance sampling correction, because top_p and min_p"),
        ({"repetition_penalty": 1.1, "top_k": 9}, "has no .* because repetition_penalty"),
        ({"loss_type": "vespo"}, "has no .* because the VESPO loss"),
        ({"top_p": 0.9, "top_k": 9}, "gains .* over the top-k candidates"),
        ({"use_vllm": True}, None),
        ({"top_p": 0.9, "vllm_importance_sampling_correction": False}, None),
    ],
    ids=str,
)
def test_a_script_that_never_used_vllm_trains_and_hears_of_a_change_to_its_loss(
    options, notice, model_folder, address, tmp_path, caplog
):
    args = grpo_config(tmp_path, rollout_server=address, max_steps=1, **options)
    trainer = GRPOTrainer(model_folder, low_ids, args, prompts())
    with caplog.at_level(logging.WARNING):
        trainer.train()

    said = [message for message in caplog.messages if message.startswith("The loss")]
    assert [bool(re.search(notice, message)) for message in said] == [True] * bool(notice)
    (step,) = steps(trainer)
    assert step["grad_norm"] > 0
    ratio = step.get("sampling/importance_sampling_ratio/mean")
    is_corrected = "gains" in (notice or "") or "use_vllm" in options
    assert ratio == (pytest.approx(1, abs=1e-3) if is_corrected else None)


def test_a_resumed_run_and_a_later_evaluation_send_their_own_weights(
    model_folder, address, client, tmp_path
):
    def trainer(**changes):
        args = grpo_config(tmp_path, rollout_server=address, max_steps=3, **changes)
        return GRPOTrainer(model_folder, low_ids, args, prompts(), prompts(2))

    trainer(save_strategy="steps", save_steps=1).train()
    resumed = trainer()
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-1"))
    assert [step[GAP] < 1e-3 for step in steps(resumed)] == [True] * 3

    client.push_weights(tiny_model(seed=1), policy_version=4)
    resumed.evaluate()
    assert resumed.state.log_history[-1][f"eval_{GAP}"] < 1e-3


def test_an_adapter_trains_on_a_server_that_sleeps_between_batches(tmp_path, monkeypatch):
    args = grpo_config(tmp_path, max_steps=3, learning_rate=0.02, vllm_enable_sleep_mode=True)
    lora = LoraConfig(r=4, target_modules="all-linear")
    trainer = GRPOTrainer(
        tiny_model(), low_ids, args, prompts(), processing_class=tiny_tokenizer(), peft_config=lora
    )
    infos = []

    def look():
        infos.append(trainer.rollout_client.info())

    def verify():
        trainer.rollout_client.verify_weights(trainer.model, adapter=trainer.rollout_adapter)

    for callback in (parts.AfterStep(2, look), parts.AtTrainEnd(look), parts.AtTrainEnd(verify)):
        trainer.add_callback(callback)
    emptied = []
    monkeypatch.setattr(
        "torch.cuda.empty_cache", lambda: emptied.append(trainer._link.client.info().sleep_level)
    )
    trainer.train()

    assert emptied == [SleepLevel.WEIGHTS] * 3  # Each time before the server wakes.
    assert [step[GAP] < 1e-3 for step in steps(trainer)] == [True] * 3
    assert [info.sleep_level for info in infos] == [SleepLevel.WEIGHTS, SleepLevel.AWAKE]
    assert [(a.name, a.policy_version) for a in infos[-1].adapters] == [("trl-policy", 4)]


def test_an_adapter_that_cannot_travel_is_merged_and_that_is_said_once(
    model_folder, address, tmp_path, caplog
):
    args = grpo_config(tmp_path, rollout_server=address, max_steps=3, learning_rate=0.02)
    dora = LoraConfig(r=4, target_modules="all-linear", use_dora=True)
    trainer = GRPOTrainer(model_folder, low_ids, args, prompts(), peft_config=dora)
    with caplog.at_level(logging.WARNING):
        trainer.train()

    (said,) = (message for message in caplog.messages if "merged" in message)
    assert "use_dora" in said
    assert trainer.rollout_adapter == ""
    assert [step[GAP] < 1e-3 for step in steps(trainer)] == [True] * 3


def test_a_rollout_func_finds_the_server_awake_for_each_batch_of_a_step(
    model_folder, address, tmp_path
):
    def sample(prompts, trainer):
        assert trainer.rollout_client.info().sleep_level is SleepLevel.AWAKE
        group = trainer.rollout_client.generate([5, 6], n=len(prompts), max_tokens=4)
        batches.append(group)
        return parts.rollouts(group)

    batches = []
    two_batches = {"gradient_accumulation_steps": 2, "steps_per_generation": 1, "max_steps": 1}
    args = grpo_config(tmp_path, rollout_server=address, vllm_enable_sleep_mode=True, **two_batches)
    GRPOTrainer(model_folder, low_ids, args, prompts(), rollout_func=sample).train()
    assert len(batches) == 2


@pytest.mark.parametrize(("lora", "adapter"), [(False, None), (True, None), (True, "trl-policy")])
def test_weights_from_elsewhere_end_the_run(lora, adapter, model_folder, address, client, tmp_path):
    def meddle():
        source = trainer.model if adapter else tiny_model(seed=1)
        client.push_weights(source, adapter=adapter, policy_version=50)

    trainer = GRPOTrainer(
        model_folder,
        low_ids,
        grpo_config(tmp_path, rollout_server=address),
        prompts(),
        callbacks=[parts.AfterStep(1, meddle)],
        peft_config=LoraConfig(r=4, target_modules="all-linear") if lora else None,
    )
    with pytest.raises(PreconditionError, match=f"version 50 of {adapter or 'the model'}, but"):
        trainer.train()


@pytest.fixture(scope="module")
def chat_folder(tmp_path_factory):
    return tiny_chat_model(tmp_path_factory.mktemp("chat"))


def scripted_config(folder, server, **changes):
    one_group = {"num_generations": 2, "per_device_train_batch_size": 2}
    settings = one_group | {"max_steps": 1, "max_completion_length": 1024}
    return grpo_config(folder, rollout_server=server.address, **settings | changes)


def test_a_tool_runs_between_two_turns(chat_folder, tmp_path):
    script = [tool_call("double", number=21), "It is 42."]
    with RolloutServer(chat_folder, script=script, per_conversation=True) as server:
        args, tools = scripted_config(tmp_path, server), [parts.double]
        trainer = GRPOTrainer(chat_folder, parts.read_the_tool, args, prompts(), tools=tools)
        trainer.train()
    (step,) = steps(trainer)
    assert step["rewards/read_the_tool/mean"] > 10
    assert step[GAP] < 1e-3


def test_a_tools_result_that_overflows_the_servers_context_is_dropped(chat_folder, tmp_path):
    def ramble() -> str:
        """Says a lot."""
        return "a" * 512

    def reward(completions, **_):
        roles.extend([message["role"] for message in turns] for turns in completions)
        return [0, 1]

    roles, script = [], [tool_call("ramble")] * 2
    with RolloutServer(chat_folder, script=script, max_model_len=512) as server:
        args = scripted_config(tmp_path, server)
        trainer = GRPOTrainer(chat_folder, reward, args, prompts(), tools=[ramble])
        trainer.train()
    assert roles == [["assistant"]] * 2
    assert steps(trainer)[0]["tools/call_frequency"] == 1


def test_stop_tokens_of_ones_own_leave_the_end_of_sequence_in_force(chat_folder, tmp_path):
    def reward(completion_ids, **_):
        drawn.extend(completion_ids)
        return [0, 1]

    drawn, end = [], AutoTokenizer.from_pretrained(chat_folder).eos_token_id
    with RolloutServer(chat_folder, script=[[5, 9, 6], [5, end, 6]]) as server:
        args = scripted_config(tmp_path, server, generation_kwargs={"stop_token_ids": [9]})
        GRPOTrainer(chat_folder, reward, args, prompts()).train()
    assert drawn == [[5, 9], [5, end]]


def test_the_timeout_limits_a_standstill_and_not_a_batch(chat_folder, tmp_path, monkeypatch):
    """On the watchdog's clock a token takes a minute, and so does a look at the paused server."""

    def slowly(*arguments, step=Executor.step):
        time.sleep(0.05)
        return step(*arguments)

    def look(server, wait=Server.wait):
        info = wait(server)
        clock.return_value = 60 * (info.counters.generated_tokens + (info.paused and next(looks)))
        return info

    def hurried(server, *arguments, target=Server.target):
        """No batch would end in time, if its calls had this for a deadline."""
        return replace(target(server, *arguments), timeout=0.01)

    clock, looks = Mock(), itertools.count()
    monkeypatch.setattr(Executor, "step", slowly)
    monkeypatch.setattr(Server, "wait", look)
    monkeypatch.setattr(Server, "target", hurried)
    monkeypatch.setattr(link, "time", Mock(monotonic=clock))
    monkeypatch.setattr(sampler, "_POLL_SECONDS", 0.01)
    with RolloutServer(chat_folder, script=[[5] * 20], per_conversation=True) as server:
        args = scripted_config(tmp_path, server, max_steps=2, vllm_server_timeout=90)
        callbacks = [parts.AfterStep(1, server.client.pause)]
        trainer = GRPOTrainer(chat_folder, low_ids, args, prompts(), callbacks=callbacks)
        with pytest.raises(DeadlineExceededError, match="paused, and has sampled no token for 90"):
            trainer.train()
    assert trainer.state.global_step == 1


def test_weights_that_are_no_numbers_end_the_run_with_the_reason(model_folder, address, tmp_path):
    args = grpo_config(tmp_path, rollout_server=address, learning_rate=float("inf"))
    with pytest.raises(InvalidRequestError, match=r"weight.*(NaN|finite)"):
        GRPOTrainer(model_folder, low_ids, args, prompts()).train()
    with RolloutClient(address) as client:
        client.verify_weights(model_folder)


def test_a_server_that_computes_another_model_stops_the_run_at_the_start(address, tmp_path):
    model = tiny_model(rope_parameters={"rope_type": "default", "rope_theta": 100.0})
    args = grpo_config(tmp_path, rollout_server=address)
    with pytest.raises(PreconditionError, match="same model"):
        GRPOTrainer(model, low_ids, args, prompts(), processing_class=tiny_tokenizer()).train()


def test_only_equal_neighbours_make_a_group():
    images = [None, None, None, None, ["red"], ["blue"]]
    groups = grouped([[1], [1], [1], [2], [2], [2]], images, size=2)
    assert [(group.prompt, group.images, group.size) for group in groups] == [
        ([1], [], 2),
        ([1], [], 1),
        ([2], [], 1),
        ([2], ["red"], 1),
        ([2], ["blue"], 1),
    ]
