"""RLOO, distillation, and the trainers that `with_rollout_server` adapts."""

import copy
import inspect
import pickle
from dataclasses import dataclass, replace

import pytest
import torch
import trl
from datasets import Dataset
from peft import LoraConfig
from trl.experimental import gmpo, gold, sdft

from rollout_client.trl import (
    DistillationConfig,
    DistillationTrainer,
    GRPOTrainer,
    RLOOConfig,
    RLOOTrainer,
    with_rollout_server,
)
from tests.support.models import tiny_model, tiny_tokenizer
from tests.trl import parts
from tests.trl.parts import low_ids, prompts, steps

GOLDTrainer, GOLDConfig = with_rollout_server(gold.GOLDTrainer, gold.GOLDConfig)
SDFTTrainer, SDFTConfig = with_rollout_server(sdft.SDFTTrainer, sdft.SDFTConfig)
GMPOTrainer, GMPOConfig = with_rollout_server(gmpo.GMPOTrainer, gmpo.GMPOConfig)

STALENESS = "sample/true_staleness_mean"


@dataclass
class UsersConfig(GOLDConfig):
    vllm_max_model_length: int = 64


@pytest.fixture
def build(model_folder, address, tmp_path):
    def build(kind, lora=False, **changes):
        settings = parts.SETTINGS | {"max_steps": 3, "learning_rate": 0.01, "use_cpu": True}
        settings |= {"rollout_server": address, "per_device_train_batch_size": 4} | changes
        settings |= {"output_dir": str(tmp_path), "gradient_checkpointing": False}
        peft = LoraConfig(r=4, target_modules="all-linear") if lora else None
        tokenizer = tiny_tokenizer()
        tokenizer.pad_token = tokenizer.eos_token
        given = {"peft_config": peft, "processing_class": tokenizer}
        if kind in ("rloo", "gmpo"):
            trainer, config = (
                (RLOOTrainer, RLOOConfig) if kind == "rloo" else (GMPOTrainer, GMPOConfig)
            )
            args = config(num_generations=4, **settings)
            return trainer(model_folder, low_ids, args, train_dataset=prompts(), **given)
        if kind == "distillation":
            args = DistillationConfig(**settings)
            return DistillationTrainer(model_folder, tiny_model(seed=1), args, prompts(), **given)
        if kind == "gold":
            reply = {"role": "assistant", "content": "Yes"}
            chats = Dataset.from_list([{"messages": [*r["prompt"], reply]} for r in prompts(16)])
            args = GOLDConfig(lmbda=1.0, max_length=64, **settings)
            return GOLDTrainer(model_folder, tiny_model(seed=1), args, train_dataset=chats, **given)
        hinted = Dataset.from_list([row | {"privileged_context": "Yes"} for row in prompts(16)])
        return SDFTTrainer(model_folder, SDFTConfig(num_generations=2, **settings), hinted, **given)

    return build


@pytest.mark.parametrize(
    ("kind", "lora"),
    [
        ("rloo", False),
        ("rloo", True),
        ("distillation", False),
        ("distillation", True),
        ("gold", True),
        ("sdft", False),
        ("gmpo", False),
    ],
)
def test_the_weights_change_and_the_server_follows(kind, lora, build, client):
    trainer = build(kind, lora)
    before = client.info().counters.generated_tokens
    parts.train_and_compare(trainer)

    assert client.info().counters.generated_tokens >= before + 3 * 4
    assert trainer.rollout_adapter == ("trl-policy" if lora else "")
    assert [step[STALENESS] for step in steps(trainer)] == [0, 0, 0]
    assert steps(trainer)[0]["sampling/startup_logprob_gap"] < 1e-3
    client.verify_weights(trainer.model, adapter=trainer.rollout_adapter)


@pytest.mark.parametrize(
    ("kind", "changes", "staleness"),
    [
        ("rloo", {"num_iterations": 2}, [0, 1, 0]),
        ("gold", {"vllm_sync_frequency": 2}, [0, 1, 0]),
        # A server that has slept needs weights, whether or not a sync is due.
        ("gold", {"vllm_sync_frequency": 2, "vllm_enable_sleep_mode": True}, [0, 0, 0]),
    ],
)
def test_staleness_is_the_age_of_the_weights_that_sampled(kind, changes, staleness, build):
    trainer = build(kind, **changes)
    trainer.train()
    assert [step[STALENESS] for step in steps(trainer)] == staleness


def test_an_adapted_trainer_saves_its_config_and_resumes(build, tmp_path):
    build("gold", max_steps=1, save_strategy="steps", save_steps=1).train()
    saved = torch.load(tmp_path / "checkpoint-1/training_args.bin", weights_only=False)
    assert (type(saved), saved.lmbda) == (GOLDConfig, 1.0)

    resumed = build("gold", max_steps=2)
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-1"))
    assert [step[STALENESS] for step in steps(resumed)] == [0, 0]


def test_an_adapted_config_keeps_its_defaults_and_can_be_derived_from(tmp_path):
    args = GMPOConfig(str(tmp_path), top_p=0.9)
    assert args.epsilon == gmpo.GMPOConfig.epsilon != trl.GRPOConfig.epsilon
    assert not args.vllm_importance_sampling_correction
    assert GOLDConfig(str(tmp_path))._server_flags() == []

    own = copy.deepcopy(replace(UsersConfig(str(tmp_path)), beta=0.25))
    assert (type(own), own._server_flags()) == (UsersConfig, ["--max-model-len=64"])
    assert type(pickle.loads(pickle.dumps(args))) is GMPOConfig


def test_what_cannot_be_adapted_is_refused(model_folder, tmp_path):
    with pytest.raises(TypeError, match=r"SFTTrainer.*builds TRL's VLLMGeneration"):
        with_rollout_server(trl.SFTTrainer, trl.SFTConfig)
    with pytest.raises(TypeError, match=r"SFTConfig.*options for vLLM"):
        with_rollout_server(gold.GOLDTrainer, trl.SFTConfig)
    with pytest.raises(TypeError, match="Use the SDFTConfig that with_rollout_server"):
        SDFTTrainer(model_folder, sdft.SDFTConfig(str(tmp_path), use_cpu=True, bf16=False))
    with pytest.raises(ValueError, match="vLLM's own client"):
        SDFTConfig(str(tmp_path), use_teacher_server=True, teacher_model_kind="live")


@pytest.mark.parametrize("trainer", [GRPOTrainer, RLOOTrainer, DistillationTrainer])
def test_a_trainer_has_trls_signature(trainer):
    assert inspect.signature(trainer) == inspect.signature(getattr(trl, trainer.__name__))
